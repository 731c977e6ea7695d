package nettest

import (
	"fmt"
	"strings"
)

// Node is a host that runs pods. NewNode connects one to a single machine outside, and LAN.Join connects one to a LAN.
type Node struct {
	*Host
	// T is the test that the node reports to.
	T TB
	// V4 and V6 are the node's own addresses.
	V4, V6 string
	// Outside is the machine beyond the uplink of a node from NewNode.
	Outside *Container
	// LAN is that of a node from LAN.Join, and Port is the switch's end of the node's eth0.
	LAN  *LAN
	Port string

	// Network is the configuration list that the node's runtime uses, for a test that has only one.
	Network string
	// Clean is the snapshot that the test expects once every pod has gone.
	Clean []string

	legacy bool
}

// NewNode boots a host that runs the plugins in binDir, and gives it an Uplink.
func NewNode(t TB, binDir string) *Node {
	t.Helper()
	n := &Node{Host: NewHost(t, binDir), T: t, V4: HostV4, V6: HostV6}
	n.Outside = n.Uplink()
	return n
}

// Addresses returns the node's own, IPv4 first.
func (n *Node) Addresses() []string { return []string{n.V4, n.V6} }

// UseLegacyIPTables leaves the hint by which a kubelet says that the node's rules are in iptables-legacy.
func (n *Node) UseLegacyIPTables() {
	n.T.Helper()
	n.legacy = true
	n.Sh("exec iptables-legacy -t mangle -N KUBE-IPTABLES-HINT")
}

// Restart reboots a node from NewNode, and brings back its uplink and the kubelet's hint.
func (n *Node) Restart() {
	n.T.Helper()
	n.Reboot()
	if n.Outside = n.Uplink(); n.legacy {
		n.UseLegacyIPTables()
	}
}

// Serves fails the test unless each pod answers the machine outside on each of its host ports.
func (n *Node) Serves(pods ...*Pod) {
	n.T.Helper()
	for _, p := range pods {
		for _, port := range p.Ports {
			n.Outside.Reaches(p.ID, n.V4, port)
		}
	}
}

// Finish deletes the pods from the node's Network, and fails the test unless the node is then as in Clean.
func (n *Node) Finish(pods ...*Pod) {
	n.T.Helper()
	for _, p := range pods {
		n.Del(n.Network, p.Call)
	}
	n.Unchanged(n.Clean)
}

// GC sends GC to a network, and fails the test on an error. valid is the JSON of the attachments to keep,
// as from ValidAttachments. If it is empty, GC gets no list at all.
func (n *Node) GC(network, valid string) {
	n.T.Helper()
	var call Call
	if valid != "" {
		call.Extra = `{"cni.dev/valid-attachments": ` + valid + `}`
	}
	if _, err := n.Chain("GC", network, call); err != nil {
		n.T.Fatalf("%v", err)
	}
}

// ValidAttachments returns GC's list for the eth0 of each of these containers.
func ValidAttachments(ids ...string) string {
	entries := make([]string, len(ids))
	for i, id := range ids {
		entries[i] = fmt.Sprintf(`{"containerID": %q, "ifname": "eth0"}`, id)
	}
	return "[" + strings.Join(entries, ",") + "]"
}
