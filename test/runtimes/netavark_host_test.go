package runtimes

import (
	"testing"
	"time"

	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

func TestNetavarkFitsTheUplink(t *testing.T) {
	d := newDriver(t)
	d.Sh("ip link set uplink mtu 1400; ip -6 route del default")
	d.outside.Sh("echo 1 >/proc/sys/net/ipv6/conf/all/forwarding")
	advertised := func() bool { return d.Sh("ip -6 route show default proto ra") != "" }
	nettest.Eventually(t, "an advertised route", func() bool {
		d.outside.Advertise("eth0", nettest.Advertisement{Lifetime: time.Hour})
		return advertised()
	})
	a := d.NewContainer("a")
	network := d.create("web", object{"subnets": subnets("10.5.0.0/24", "fd00:5::/64")})
	d.must(setupOf(a, network, object{}), "setup", a.Path)
	d.same("the MTU", "mtu 1400", a.Sh("ip link show eth0 | grep -o 'mtu [0-9]*'"))
	d.same("the host has its route", true, advertised())
	a.Reaches("outside", nettest.OutsideV6, 80)
}
