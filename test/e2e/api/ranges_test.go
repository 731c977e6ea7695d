//go:build e2e

package api

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

// register makes the node's object anew, since its subnet cannot be changed.
func (n *node) register(subnet string) *node {
	n.site.Helper()
	_ = server.Delete("/api/v1/nodes/" + n.name)
	n.subnet = subnet
	must(server.Create("/api/v1/nodes", object{"metadata": object{"name": n.name}, "spec": object{"podCIDR": subnet + "0/24"}}))
	return n
}

// serving starts a pod that answers on port 80, and returns its address too.
func (n *node) serving(network string) (*pod, string) {
	n.site.Helper()
	n.Network = network
	p := n.newPod(nil)
	result, err := p.add()
	must(err)
	p.Serve(p.name, 80)
	return p, result.Addr(0)
}

// awaitSource waits until the server at an address sees the pod as source.
func (p *pod) awaitSource(address string, port int, source string) {
	p.node.site.Helper()
	nettest.Eventually(p.node.site, fmt.Sprintf("%s to see %s as %s", address, p.name, source), func() bool {
		reply, _ := p.Fetch("tcp", address, port, 250*time.Millisecond)
		return reply.Peer == source
	})
}

func (n *node) await(script string) {
	n.site.Helper()
	nettest.Eventually(n.site, script, func() bool { _, err := n.Try(script); return err == nil })
}

func TestPodNetworkIsTheNodesSubnets(t *testing.T) {
	// The company's network lies between the nodes' subnets.
	const company, port = "10.100.0.1", 8100
	lan.Sh("ip addr add %s dev lan", company)
	lan.Serve("company", port)
	const legacy = "iptables-legacy -t mangle -N KUBE-IPTABLES-HINT; iptables-legacy -P FORWARD DROP"
	for name, row := range map[string]struct{ backend, setUp, without string }{
		"vxlan with nftables":     {backend: "vxlan", setUp: "true"},
		"udp with IP sets":        {backend: "udp", setUp: legacy},
		"host-gw with no IP sets": {backend: "host-gw", setUp: legacy, without: "ipset"},
	} {
		t.Run(name, func(t *testing.T) {
			s := newSite(t)
			start := func(n *node) *node {
				n.Sh("%s", row.setUp)
				n.Env = append(n.Env, "CLEAT_WITHOUT="+row.without)
				n.WriteFile("/run/net-conf.json", `{"Backend": {"Type": "`+row.backend+`"}}`)
				return n.startAgent(overlayFlags)
			}
			n := start(s.newNode(""))
			routed, routedAddress := n.serving(native)
			// This one has no default route.
			bare, bareAddress := n.serving(list("cbr0", `"type": "flannel"`))

			late := start(s.newNode("").register("10.50.0."))
			far, farAddress := late.serving(native)
			check := func() {
				t.Helper()
				routed.awaitSource(farAddress, 80, routedAddress)
				bare.awaitSource(farAddress, 80, bareAddress)
				far.awaitSource(bareAddress, 80, farAddress)
				routed.awaitSource(company, port, n.V4)
				far.awaitSource(company, port, late.V4)
				bare.Sh("! ip route get %s", company)
				bare.must("CHECK")
			}
			check()
			n.await("grep -x FLANNEL_NETWORK=10.50.0.0/24," + n.subnet + "0/24 /run/flannel/subnet.env")

			const scattered = 40
			for i := range scattered {
				must(server.Create("/api/v1/nodes", object{"metadata": object{"name": unique("scattered"), "labels": labels{"scattered": "yes"}, "annotations": annotations{
					"flannel.alpha.coreos.com/kube-subnet-manager": "true", "flannel.alpha.coreos.com/public-ip": fmt.Sprint("192.0.2.", 200+i),
					"flannel.alpha.coreos.com/backend-type": strings.TrimPrefix(row.backend, "udp"), "flannel.alpha.coreos.com/backend-data": fmt.Sprintf(`{"VtepMAC":"02:00:00:00:01:%02x"}`, i),
				}}, "spec": object{"podCIDR": fmt.Sprintf("10.%d.1.0/24", 80+i)}}))
			}
			t.Cleanup(func() { _ = server.Delete("/api/v1/nodes?labelSelector=scattered") })
			nettest.Eventually(t, "the pod's routes", func() bool { return bare.Sh("ip route show proto 204 | wc -l") == fmt.Sprint(scattered+1) })
			n.await("grep -x FLANNEL_NETWORK=" + n.subnet + "0/24 /run/flannel/subnet.env")
			s.equal("whether a set is matched", strings.Contains(n.Rules(), "--match-set"), row.backend == "udp")
			check()

			// A node's range leaves with it. Pods keep their way out of a subnet that their own node has lost.
			late.register("10.60.0.")
			nettest.Eventually(t, "the pod's route to go", func() bool { return bare.Sh("ip route show 10.50.0.0/24") == "" })
			late.await("grep FLANNEL_SUBNET=10.60.0.1 /run/flannel/subnet.env")
			far.awaitSource(company, port, late.V4)
			far.must("DEL")
			late.agent.Stop()
			late.startAgent(overlayFlags).await("! grep -F 10.50.0.0 /run/flannel/subnet.env")
		})
	}
}
