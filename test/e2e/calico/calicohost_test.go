//go:build e2e

package calico

import (
	"crypto/sha1"
	"fmt"
	"strings"

	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

// calicoHost is a node on which the test plays calico-node. It makes the objects, devices, routes and files that the real one
// was seen to make for a VXLAN pool.
type calicoHost struct {
	*node
	process *nettest.Daemon
}

const (
	calicoBlock, calicoTunnelAddress, calicoPodAddress = "10.48.7.0/26", "10.48.7.0", "10.48.7.1"
	pluginDir                                          = "/opt/cni/bin"

	// Its kubeconfig has a token that has expired.
	calicoConflist = `{"name": "k8s-pod-network", "cniVersion": "1.0.0", "plugins": [
		{"type": "calico", "log_level": "info", "datastore_type": "kubernetes", "mtu": 0, "ipam": {"type": "calico-ipam"},
		 "policy": {"type": "k8s"}, "kubernetes": {"kubeconfig": "/etc/cni/net.d/calico-kubeconfig"}},
		{"type": "portmap", "snat": true, "capabilities": {"portMappings": true}}]}`
)

// newCalicoHost makes a node with Calico's plugins and a running calico-node, and no rules or routes.
func (c *cluster) newCalicoHost() *calicoHost {
	c.Helper()
	h := &calicoHost{node: c.newNode(nil)}
	h.BinDir, h.Network = pluginDir, calicoConflist
	h.WriteFile("/etc/cni/net.d/10-calico.conflist", calicoConflist)
	h.Sh(`sed 's/token: "[^"]*"/token: "expired"/' %s >/etc/cni/net.d/calico-kubeconfig
		cd %s; cp /bin/true calico; cp /bin/true calico-ipam; cp /usr/lib/cni/portmap .; cp /bin/sleep /opt/calico-node`, kubeconfig, pluginDir)
	h.startCalicoNode()
	return h
}

func (h *calicoHost) startCalicoNode() { h.process = h.Start(nil, "/opt/calico-node", "600") }

// stopCalicoNode also does what that pod's stop hook does.
func (h *calicoHost) stopCalicoNode() {
	must(server.Patch(h.path()+"/status", object{"status": object{"conditions": []object{
		{"type": "NetworkUnavailable", "status": "True", "reason": "CalicoIsDown"},
	}}}))
	h.process.Kill()
}

func vxlanMAC(n *node) string {
	sum := sha1.Sum([]byte(n.name))
	return strings.ReplaceAll(fmt.Sprintf("66 % x", sum[:5]), " ", ":")
}

// join gives the node its block, its tunnel and one pod, which has a host port.
func (h *calicoHost) join(podLabels labels, hostPort int) *pod {
	c := h.cluster
	c.Helper()
	p := h.newPod(object{"labels": podLabels})
	handles := []string{"vxlan-tunnel-addr-" + h.name, "k8s-pod-network." + p.ID}
	var free []string
	for ordinal := 2; ordinal < 64; ordinal++ {
		free = append(free, fmt.Sprint(ordinal))
	}
	c.create("IPAMBlock", "10-48-7-0-26", fmt.Sprintf(`{"cidr": %q, "affinity": "host:%[2]s", "strictAffinity": false, "sequenceNumber": 3,
		"allocations": [0, 1%s], "unallocated": [%s], "attributes": [
			{"handle_id": %q, "secondary": {"node": %[2]q, "type": "vxlanTunnelAddress"}},
			{"handle_id": %[6]q, "secondary": {"node": %[2]q, "namespace": %[7]q, "pod": %q}}]}`,
		calicoBlock, h.name, strings.Repeat(", null", len(free)), strings.Join(free, ","), handles[0], handles[1], c.namespace, p.ID))
	c.create("BlockAffinity", h.name+"-10-48-7-0-26", fmt.Sprintf(`{"cidr": %q, "node": %q, "state": "confirmed", "deleted": "false"}`, calicoBlock, h.name))
	for _, handle := range handles {
		c.create("IPAMHandle", handle, fmt.Sprintf(`{"handleID": %q, "block": {%q: 1}}`, handle, calicoBlock))
	}
	must(server.Patch(h.path(), object{"metadata": object{"annotations": labels{
		"projectcalico.org/IPv4Address": h.V4 + "/24", "projectcalico.org/IPv4VXLANTunnelAddr": calicoTunnelAddress,
	}}}))
	h.Sh(`sysctl -qw net.ipv4.ip_forward=1
		ip link add vxlan.calico address %s mtu 1450 up type vxlan id 4096 local %s dev eth0 dstport 4789 nolearning udpcsum
		ip addr add %s/32 dev vxlan.calico; ip route add blackhole %s proto 80`, vxlanMAC(h.node), h.V4, calicoTunnelAddress, calicoBlock)
	h.attach(p, calicoPodAddress)
	call := p.Publish(hostPort).Call
	call.Prev = fmt.Appendf(nil, `{"cniVersion": "1.0.0", "ips": [{"address": "%s/32"}]}`, calicoPodAddress)
	h.Add(`{"name": "k8s-pod-network", "cniVersion": "1.0.0", "plugins": [{"type": "portmap", "capabilities": {"portMappings": true}}]}`, call)
	return p
}

func (p *pod) calicoLink() string {
	return fmt.Sprintf("cali%x", sha1.Sum([]byte(p.node.cluster.namespace+"."+p.ID)))[:15]
}

// attach does what Calico's plugin and the kubelet do for a pod.
func (h *calicoHost) attach(p *pod, address string) {
	h.cluster.Helper()
	h.Sh(`ip link add %s address ee:ee:ee:ee:ee:ee mtu 1450 up type veth peer name eth0 mtu 1450 netns %s
		sysctl -qw net.ipv4.conf.%[1]s.proxy_arp=1 net.ipv4.neigh.%[1]s.proxy_delay=0; ip route add %[3]s dev %[1]s metric 1024`,
		p.calicoLink(), p.ID, address)
	p.Sh("ip addr add %s dev eth0; ip link set eth0 up; ip route add 169.254.1.1 dev eth0; ip route add default via 169.254.1.1", address)
	must(server.Patch(p.path()+"/status", object{"status": object{"phase": "Running", "podIP": address, "podIPs": []object{{"ip": address}}}}))
}

// routeTo does what Felix does for another node's block.
func (h *calicoHost) routeTo(peer *node, block string) {
	h.cluster.Helper()
	h.Sh(`ip neigh replace %s lladdr %s dev vxlan.calico; bridge fdb replace %[2]s dev vxlan.calico dst %s
		ip route replace %s via %[1]s dev vxlan.calico onlink mtu 1450`, peer.annotation("IPv4VXLANTunnelAddr"), vxlanMAC(peer), peer.V4, block)
}

// felix writes Felix's rules in "iptables" or "nftables".
func (h *calicoHost) felix(mode string, protected *pod, friend string) {
	h.cluster.Helper()
	h.Sh("%s %s %s %s", absolute("testdata/felix.sh"), mode, protected.calicoLink(), friend)
}
