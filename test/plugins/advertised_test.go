package plugins

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

// router is the far end of a link of the host's, and has an address beyond that link.
type router struct {
	*nettest.Container
	host *nettest.Host
	// link is the one on which the host hears it.
	link   string
	number int
}

func newRouter(h *nettest.Host, link string, number int) router {
	r := router{h.NewContainer(fmt.Sprint("router", number)), h, link, number}
	for _, ns := range []*nettest.Namespace{h.Namespace, r.Namespace} {
		ns.Sh("echo 0 >/proc/sys/net/ipv6/conf/default/accept_dad")
	}
	r.Sh("echo 1 >/proc/sys/net/ipv6/conf/all/forwarding; ip addr add 2001:db8:ff::1/128 dev lo")
	r.Serve("router", 80)
	return r
}

// plug makes the host's end under a name.
func (r router) plug(name string) router {
	r.host.Sh("ip link add %s up type veth peer name eth0 netns %s", name, r.ID)
	r.Sh("ip link set eth0 up; ip addr add 2001:db8:%d::1/64 dev eth0", r.number)
	return r
}

func (r router) route() string { return r.host.Sh("ip -6 route show default dev %s", r.link) }

// heard advertises until the host's default route has that lifetime.
func (r router) heard(t *testing.T, thousandsOfSeconds int) {
	t.Helper()
	offer := nettest.Advertisement{
		Lifetime: time.Duration(thousandsOfSeconds*1000+900) * time.Second,
		Prefix:   netip.MustParsePrefix(fmt.Sprintf("2001:db8:%d::/64", r.number)),
	}
	nettest.Eventually(t, "the advertised route on "+r.link, func() bool {
		r.Advertise("eth0", offer)
		return strings.Contains(r.route(), fmt.Sprint("expires ", thousandsOfSeconds))
	})
}

func TestForwardingKeepsAdvertisedRoutes(t *testing.T) {
	t.Parallel()
	for name, conf := range map[string]string{
		"bridge": bridge(isGateway, ipv6),
		"ptp":    chain(plugin("ptp", ipv6)),
		"cleat":  chain(plugin("cleat", `"subnets":["fd01::/64"]`)),
	} {
		t.Run(name, func(t *testing.T) {
			h, c := newHost(t)
			first, second, late := newRouter(h, "up1", 1).plug("up1"), newRouter(h, "up2", 2).plug("up2"), newRouter(h, "up3", 3).plug("up3")
			h.Sh(`ip link set up3 down; ip link add deaf type veth peer name routing
				cd /proc/sys/net/ipv6/conf; echo 0 >deaf/accept_ra; echo 1 >routing/forwarding`)
			first.heard(t, 1)
			second.heard(t, 1)

			added := addChecked(t, h, conf, c.Call())
			facts{
				"ip -6 route show default | grep -o 'up[0-9]' | sort":                             "^up1\nup2$",
				"cd /proc/sys/net/ipv6/conf; cat all/forwarding deaf/accept_ra routing/accept_ra": "^1\n0\n1$",
				"cat /proc/sys/net/ipv6/conf/" + added.Interfaces[0].Name + "/accept_ra":          "^0$",
			}.holdIn(t, h.Namespace)
			first.heard(t, 2)
			second.heard(t, 2)

			// One flaps, one is made anew, and one was down all along.
			h.Sh("ip link set up1 down; ip link del up2; ip link set up1 up")
			first.heard(t, 3)
			h.Reaches("router", "2001:db8:ff::1", 80)
			second.plug("up2").heard(t, 3)
			h.Sh("ip link set up3 up")
			late.heard(t, 3)
		})
	}
}

func TestRepairOfForwardingKeepsAdvertisedRoutes(t *testing.T) {
	h, c := newHost(t)
	h.Add(bridge(isGateway, ipv6), c.Call())
	facts{"cat /proc/sys/net/ipv6/conf/default/accept_ra": "^1$"}.holdIn(t, h.Namespace)
	h.Sh("echo 0 >/proc/sys/net/ipv6/conf/all/forwarding")
	r := newRouter(h, "up1", 1).plug("up1")
	r.heard(t, 1)
	h.Cleat("repair")
	facts{"cat /proc/sys/net/ipv6/conf/all/forwarding": "^1$", "ip -6 route show default": "up1"}.holdIn(t, h.Namespace)
	r.heard(t, 2)
}
