package ledger

import (
	"bytes"
	"encoding/json"
	"errors"
	"io/fs"
	"net/netip"
	"os"
	"path/filepath"

	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/kernel"
)

// Node is the host's place in a cluster, as the agent last found it. It is kept
// in RunDir, so that plugins need no running agent to lease from the node's
// subnets, and keep and restore the cluster's rules along with their own.
type Node struct {
	Host     kernel.Identity `json:"host"`
	Networks []netip.Prefix  `json:"networks"`
	// Subnets is empty after the node has lost them.
	Subnets []netip.Prefix `json:"subnets"`
	MTU     int            `json:"mtu"`
	// MultiNetwork has the native type ask which networks each pod wants.
	MultiNetwork bool `json:"multiNetwork,omitempty"`

	Driver Driver `json:"driver"`
	// Forward lets the networks' traffic through a firewall that drops forwarded packets.
	Forward bool `json:"forward,omitempty"`
	// Masquerade hides pods from all but the networks and Exempt. RandomPorts spares concurrent connections a clash.
	Masquerade  bool           `json:"masquerade,omitempty"`
	RandomPorts bool           `json:"randomPorts,omitempty"`
	Exempt      []netip.Prefix `json:"exempt,omitempty"`
	// Untracked are the tunnel's own ends. What leaves by them is never translated.
	Untracked []netip.AddrPort `json:"untracked,omitempty"`
	// OpenPorts are those of a tunnel that does not check who has sent a packet.
	OpenPorts []uint16 `json:"openPorts,omitempty"`
}

// Equal reports whether the two, either of which may be nil, say the same.
func (n *Node) Equal(other *Node) bool {
	own, _ := json.Marshal(n) // Nothing in it can fail to encode.
	theirs, _ := json.Marshal(other)
	return bytes.Equal(own, theirs)
}

const nodeFile = "node.json"

func (l *Ledger) nodePath() string { return filepath.Join(l.RunDir, nodeFile) }

// Node returns nil unless an agent has joined the caller's namespace to a cluster.
func (l *Ledger) Node() (*Node, error) {
	data, err := os.ReadFile(l.nodePath())
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	} else if err != nil {
		return nil, cni.IOFailure.Errorf("read what the agent has found: %w", err)
	}
	host, err := kernel.OwnIdentity()
	// The agent writes a damaged one again.
	if node := new(Node); json.Unmarshal(data, node) == nil && node.Host.Matches(host) {
		return node, nil
	}
	return nil, err
}

// SetNode replaces it atomically, or with nil removes it. The caller holds the firewall's lock.
func (l *Ledger) SetNode(node *Node) error {
	if node == nil {
		return remove(l.nodePath())
	}
	draft := l.nodePath() + draftSuffix
	data, err := json.Marshal(node)
	if err == nil {
		err = inDirectory(draft, func() error { return os.WriteFile(draft, data, 0o600) })
	}
	if err == nil {
		err = os.Rename(draft, l.nodePath())
	}
	if err != nil {
		return cni.IOFailure.Errorf("write %s: %w", l.nodePath(), err)
	}
	return nil
}
