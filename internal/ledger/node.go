package ledger

import (
	"bytes"
	"encoding/json"
	"errors"
	"io/fs"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cni"
)

// Node is the host's place in a cluster, as the agent last found it. It is kept
// in RunDir, so that plugins need no running agent to lease from the node's
// subnets, and keep and restore the cluster's rules along with their own.
type Node struct {
	Host kernel.Identity `json:"host"`
	Slot Slot            `json:"slot,omitempty"`
	// Networks are the ranges of the pod network, in order and with no overlap. Unless they
	// are configured, they are exactly the nodes' subnets, so there can be thousands.
	Networks []netip.Prefix `json:"networks"`
	// Subnets is empty after the node has lost them.
	Subnets []netip.Prefix `json:"subnets"`
	// Former are the subnets that the node has lost, for as long as it has pods in them.
	Former []netip.Prefix `json:"former,omitempty"`
	MTU    int            `json:"mtu"`
	// Calico is set if the pod network is Calico's. The Networks are then its pools, and the Subnets are the addresses that
	// are routed to this node, of which there may be none.
	Calico *CalicoNode `json:"calico,omitempty"`
	// TunnelSenders are the ranges of the addresses of Calico's nodes, in order. There can be thousands.
	TunnelSenders []netip.Prefix `json:"-"`
	// MultiNetwork has the native type ask which networks each pod wants.
	MultiNetwork bool `json:"multiNetwork,omitempty"`

	Driver Driver `json:"driver"`
	// Forward lets the networks' traffic through a firewall that drops forwarded packets.
	Forward bool `json:"forward,omitempty"`
	// Uplink is the link that leads to the other nodes, and Segments are the subnets of those that reach pods with no
	// tunnel. KubeletPort is 0 if there is no kubelet.
	Uplink      string         `json:"uplink,omitempty"`
	Segments    []netip.Prefix `json:"segments,omitempty"`
	KubeletPort uint16         `json:"kubeletPort,omitempty"`
	// Masquerade hides pods from all destinations but the Networks and Exempt. RandomPorts keeps concurrent connections
	// from picking the same source port.
	Masquerade  bool           `json:"masquerade,omitempty"`
	RandomPorts bool           `json:"randomPorts,omitempty"`
	Exempt      []netip.Prefix `json:"exempt,omitempty"`
	// Untranslated are the tunnel's own ends. What leaves by them is kept from NAT.
	Untranslated []netip.AddrPort `json:"untracked,omitempty"`
	// OpenPorts are the ports of a tunnel that does not check who has sent a packet.
	OpenPorts []uint16 `json:"openPorts,omitempty"`
}

// CalicoNode is what a node of Calico's network has beyond any other node.
type CalicoNode struct {
	Name string `json:"name"`
	// NATOutgoing are the pools whose traffic is masqueraded when it leaves all pools.
	NATOutgoing []netip.Prefix `json:"natOutgoing,omitempty"`
	Tunnels     []CalicoTunnel `json:"tunnels,omitempty"`
	// ServiceRanges are advertised by BGP. What would be forwarded to them is dropped, since the routers would send it back.
	ServiceRanges []netip.Prefix `json:"serviceRanges,omitempty"`
	// AcceptsPods lets the node's own pods reach it through a firewall that drops input.
	AcceptsPods bool `json:"acceptsPods,omitempty"`
	// FollowsKubeProxy suspends that while kube-proxy is in its nftables mode.
	FollowsKubeProxy bool `json:"followsKubeProxy,omitempty"`
	// AfterHostRules lets the host's own denials overrule that, and the accepts for the tunnels.
	AfterHostRules bool `json:"afterHostRules,omitempty"`
}

// CalicoTunnel is a tunnel device, which takes packets only from the node's TunnelSenders.
type CalicoTunnel struct {
	Device string        `json:"device"`
	Family kernel.Family `json:"family"`
	// Port is that of VXLAN, and 0 for IPIP.
	Port uint16 `json:"port,omitempty"`
}

// Equal reports whether the two, either of which may be nil, say the same.
func (n *Node) Equal(other *Node) bool {
	if n == nil || other == nil {
		return n == other
	}
	rest := func(node Node) []byte {
		node.Networks = nil
		data, _ := json.Marshal(node) // Nothing in it can fail to encode.
		return data
	}
	return slices.Equal(n.Networks, other.Networks) && slices.Equal(n.TunnelSenders, other.TunnelSenders) &&
		bytes.Equal(rest(*n), rest(*other))
}

// LocalNetworks returns the ranges that hold the node's own pods.
func (n *Node) LocalNetworks() []netip.Prefix {
	if n.Calico != nil {
		return n.Networks // A pod can get an address from any pool at any time.
	}
	own := slices.Concat(n.Subnets, n.Former)
	return slices.DeleteFunc(slices.Clone(n.Networks), func(network netip.Prefix) bool {
		return !slices.ContainsFunc(own, network.Overlaps)
	})
}

const nodeFile, nodeSuffix = "node", ".json"

func (l *Ledger) nodePath(slot Slot) string {
	return filepath.Join(l.RunDir, slot.Mark(nodeFile, "-")+nodeSuffix)
}

// The file has the node with its local networks alone, and then, if there are
// others, a list of all and a list of the TunnelSenders. So a plugin reads as much in a cluster of any size.

// Node is LocalNode for the overlay that the type cleat attaches to.
func (l *Ledger) Node() (*Node, error) { return l.LocalNode(l.PrimarySlot()) }

// LocalNode returns nil unless an agent has joined the caller's namespace to a cluster.
// Its Networks are cut down to those that hold the node's own pods.
func (l *Ledger) LocalNode(slot Slot) (*Node, error) { return l.readNode(slot, false) }

// WholeNode is LocalNode with all the Networks.
func (l *Ledger) WholeNode(slot Slot) (*Node, error) { return l.readNode(slot, true) }

// WholeNodes returns the WholeNode of each of the host's overlays.
func (l *Ledger) WholeNodes() (nodes []*Node, _ error) {
	for slot := range Slots {
		if node, err := l.WholeNode(slot); err != nil {
			return nil, err
		} else if node != nil {
			nodes = append(nodes, node)
		}
	}
	return nodes, nil
}

func (l *Ledger) hasNode() bool {
	names, _ := list(l.RunDir)
	return slices.ContainsFunc(names, func(name string) bool { return strings.HasPrefix(name, nodeFile) })
}

func (l *Ledger) readNode(slot Slot, whole bool) (*Node, error) {
	file, err := os.Open(l.nodePath(slot))
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	} else if err != nil {
		return nil, cni.IOFailure.Errorf("read what the agent has found: %w", err)
	}
	defer file.Close()
	host, err := kernel.OwnIdentity()
	node, decoder := new(Node), json.NewDecoder(file)
	// The agent writes a corrupt file again.
	if decoder.Decode(node) != nil || !node.Host.Matches(host) {
		return nil, err
	}
	for _, list := range []*[]netip.Prefix{&node.Networks, &node.TunnelSenders} {
		if whole && decoder.More() && decoder.Decode(list) != nil {
			return nil, err
		}
	}
	return node, nil
}

// RemoveNode removes an overlay's Node. The caller holds the firewall's lock.
func (l *Ledger) RemoveNode(slot Slot) error { return remove(l.nodePath(slot)) }

// SetNode replaces an overlay's Node atomically. The caller holds the firewall's lock.
func (l *Ledger) SetNode(node *Node) error {
	var text bytes.Buffer
	local, encoder := *node, json.NewEncoder(&text)
	local.Networks = node.LocalNetworks()
	_ = encoder.Encode(local) // Nothing in it can fail to encode.
	if len(local.Networks) < len(node.Networks) || len(node.TunnelSenders) > 0 {
		_ = encoder.Encode(node.Networks)
	}
	if len(node.TunnelSenders) > 0 {
		_ = encoder.Encode(node.TunnelSenders)
	}
	return writeWhole(l.nodePath(node.Slot), text.Bytes())
}
