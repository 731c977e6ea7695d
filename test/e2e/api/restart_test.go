//go:build e2e

package api

import (
	"strings"
	"testing"

	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

func TestOverlayAfterARestart(t *testing.T) {
	s := newSite(t)
	n, peer := s.newNode("").startOverlay(), s.newNode("").startOverlay()
	await := func(script string) {
		t.Helper()
		nettest.Eventually(t, script, func() bool { _, err := n.Try(script); return err == nil })
	}
	restart := func() {
		n.agent = n.StartAgent("--kube-subnet-mgr", "--net-config-path=/run/net-conf.json", "--ip-masq", "--kubeconfig-file="+kubeconfig)
	}
	routed := "ip route | grep " + peer.subnet + "0/24"
	await(routed)

	// With the server away, the overlay heals, and the node is not ready.
	n.agent.Stop()
	restore := n.cutOff(closedPort)
	n.Sh("ip link del flannel.1")
	restart()
	await(routed)
	ready, _ := n.agent.Ready()
	s.equal("readiness", ready, false)
	restore()
	n.agent.Await().Stop()

	// The subnet of a deleted node may be another's.
	must(server.Delete("/api/v1/nodes/" + n.name))
	restart()
	await("test ! -e /run/flannel/subnet.env && jq -es '.[0].subnets == null' /run/cleat/node.json")
}

func TestOverlayHealsWhileItsNodesAreMissing(t *testing.T) {
	s := newSite(t)
	n, peer := s.newNode("").startOverlay(), s.newNode("").startOverlay()
	near, address := n.serving(native)
	_, far := peer.serving(native)
	near.awaitSource(far, 80, address)

	must(server.Delete("/api/v1/nodes/" + peer.name))
	must(server.Delete("/api/v1/nodes/" + n.name))
	n.await("test ! -e /run/flannel/subnet.env")
	for range 2 {
		n.Sh("ip link del flannel.1; nft flush ruleset")
		n.await("nft list set inet cleat pod_network4")
		near.awaitSource(far, 80, address)
		n.agent.Stop()
		n.agent = n.StartAgent(append(overlayFlags, "--kubeconfig-file="+kubeconfig)...)
	}

	n.register(n.subnet).awaitPublished(n.V4)
	peer.register(peer.subnet).awaitPublished(peer.V4)
	n.agent.Await()
	late := s.newNode("").startOverlay()
	_, lateAddress := late.serving(native)
	near.awaitSource(lateAddress, 80, address)
	near.awaitSource(far, 80, address)
}

func TestOverlayOnEtcdBesideTheClusters(t *testing.T) {
	s := newSite(t)
	lan.Etcdctl(`put /second/config '{"Network": "10.6.0.0/16", "Backend": {"Type": "vxlan", "VNI": 2}}'`)
	n := s.newPolicedNode(native)
	second := n.StartAgent("--healthz-port=8082", "--ip-masq", "--etcd-endpoints="+nettest.EtcdURL, "--etcd-prefix=/second", "--subnet-file=/run/second.env")
	n.await("test -e /run/second.env")

	// The agent that the plugins need takes the socket, although it comes later.
	n.enforce()
	_, address := n.serving(native)
	s.equal("the subnet of the type cleat", strings.HasPrefix(address, n.subnet), true)
	_, address = n.serving(list("second", `"type": "flannel", "subnetFile": "/run/second.env"`))
	s.equal("the subnet of the flannel plugin", strings.HasPrefix(address, "10.6."), true)
	s.equal("the second agent's exit code", second.Stop(), 0)
	n.Sh("nft list table inet cleat_policy; ip link show flannel.2")
}
