//go:build e2e

package api

import (
	"testing"

	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

func (n *node) awaitPublished(address string) {
	n.site.Helper()
	nettest.Eventually(n.site, n.name+" to publish "+address, func() bool {
		var found struct{ Metadata metadata }
		return server.Get("/api/v1/nodes/"+n.name, &found) == nil && found.Metadata.Annotations["flannel.alpha.coreos.com/public-ip"] == address
	})
}

func TestCorrectedInternalIPOutranksThePublishedAddress(t *testing.T) {
	s := newSite(t)
	n, peer := s.newNode(""), s.newNode("").startOverlay()
	n.Sh("ip link add nat up type veth peer name other; ip link set other up; ip addr add 10.0.2.15/24 dev nat; ip route replace default via 10.0.2.2")
	n.startOverlay().awaitPublished("10.0.2.15")
	near, address := n.serving(native)
	_, far := peer.serving(native)

	must(server.Patch("/api/v1/nodes/"+n.name+"/status", object{"status": object{"addresses": []object{{"type": "InternalIP", "address": n.V4}}}}))
	n.awaitPublished(n.V4)
	near.awaitSource(far, 80, address)
}
