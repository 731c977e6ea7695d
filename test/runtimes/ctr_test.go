package runtimes

import (
	"fmt"
	"testing"

	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

// ctr has no flag for ports and sends no runtimeConfig, but it passes on one
// that is written in the list.
var publishing = fmt.Sprintf(
	`"runtimeConfig": {"portMappings": [{"protocol": "tcp", "hostPort": %d, "containerPort": 80}]}`, hostPort)

var ctrNetworks = map[string]string{
	"chain": `{"type": "bridge", "isDefaultGateway": true, "ipMasq": true,
		"ipam": {"type": "host-local", "subnet": "10.89.0.0/24"}},
		{"type": "portmap", ` + publishing + `}`,
	"native": `{"type": "cleat", "subnets": ["10.89.0.0/24"], ` + publishing + `}`,
}

func TestCtrRun(t *testing.T) {
	onEachCtrNetwork(t, func(c containerd) {
		stop := c.run("c1", "first")
		c.outside.Reaches("first", nettest.HostV4, hostPort)
		c.holdsOnly(alive("web", "default-c1", "10.89.0.2/24").published())

		stop()
		c.holdsOnly()
		c.outside.CannotReach(nettest.HostV4, hostPort)
	})
}

// ctr sends no DEL for a container that was started with -d.
func TestCtrReplacesDetachedContainer(t *testing.T) {
	for what, name := range map[string]string{"same name": "c1", "other name": "c2"} {
		t.Run(what, func(t *testing.T) {
			onEachCtrNetwork(t, func(c containerd) {
				c.runDetached("c1", "first")
				c.outside.Reaches("first", nettest.HostV4, hostPort)
				c.holdsOnly(alive("web", "default-c1", "10.89.0.2/24").published())
				c.remove("c1")
				c.same("leases after a removal with no DEL", []string{"10.89.0.2"}, c.Leases("web"))

				stop := c.run(name, "second")
				c.outside.Reaches("second", nettest.HostV4, hostPort)
				c.holdsOnly(alive("web", "default-"+name, "10.89.0.3/24").published())

				stop()
				c.holdsOnly()
			})
		})
	}
}

func onEachCtrNetwork(t *testing.T, test func(containerd)) {
	for name, plugins := range ctrNetworks {
		t.Run(name, func(t *testing.T) {
			test(newContainerd(t, `{"cniVersion": "1.0.0", "name": "web", "plugins": [`+plugins+`]}`))
		})
	}
}
