package plugins

import (
	"errors"
	"fmt"
	"strings"
	"sync"
	"testing"

	"github.com/cleatnet/cleat/internal/host/link"
	"github.com/cleatnet/cleat/internal/ledger"
	"github.com/cleatnet/cleat/internal/testkit/expect"
	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

const (
	onBr0     = `"bridge":"br0"`
	uninstall = "uninstall --force --bin-dir /var/lib/none --conf-dir /var/lib/none"
	// nic gives br0 a port that has a carrier and the MTU $mtu.
	nic = "ip link add nic up mtu $mtu address 02:00:00:00:00:01 master br0 type veth peer name wire mtu $mtu; ip link set wire up"
)

// stateOfBr0 lists all that an administrator may have set on the bridge, but not what comes with its carrier.
func stateOfBr0(h *nettest.Host) []string {
	return strings.Split(h.Sh(`ip -o link show br0 | sed -E 's/NO-CARRIER,|,LOWER_UP| qdisc .* qlen//g'
		ip -o addr show br0 scope global | sed -E 's/ tentative//; s/[0-9]+sec/Nsec/g'
		{ ip route show table all; ip -6 route show table all; } | sed -E '/^(local|broadcast|anycast|multicast|fe80)/d; s/ linkdown//'
		ip neigh show nud permanent; tc qdisc show dev br0 | sed /noqueue/d
		cd /proc/sys/net; grep -s . ipv[46]/conf/br0/* | sed /forwarding/d`), "\n")
}

func TestUninstallPutsBackAForeignBridge(t *testing.T) {
	t.Parallel()
	const forced = `"forceAddress":true,` + isGateway + "," + dualStack
	for name, tc := range map[string]struct {
		before, keys string
		during       facts
	}{
		"jumbo frames by its port": {"ip link add br0 up type bridge; mtu=9000; " + nic + "; echo 8000 >/proc/sys/net/ipv6/conf/br0/mtu", `"mtu":1500,` + ipv4,
			facts{"ip link show br0": "mtu 9000", "ip netns exec c1 ip link show eth0": "mtu 1500"}},
		"jumbo frames and no port": {"ip link add br0 up mtu 9000 type bridge", `"mtu":9000`, facts{"ip link show br0": "mtu 9000"}},
		"a smaller mtu":            {"ip link add br0 up type bridge; mtu=1500; " + nic, `"mtu":1400`, facts{"ip link show br0": "mtu 1500"}},
		"an advertised MTU": {"ip link add br0 up type bridge; mtu=1500; " + nic + `
			for try in $(seq 200); do ip addr show br0 | grep -q fe80 && break; sleep 0.05; done
			echo 1492 >/proc/sys/net/ipv6/conf/br0/mtu; ip -6 route add default via fe80::1 dev br0 mtu 1492`, `"mtu":1400`,
			facts{"ip -6 route show default": "mtu 1492"}},
		"an mtu that nobody chose":   {"ip link add br0 up type bridge", `"mtu":1400`, facts{"ip link show br0": "mtu 1400"}},
		"a router may be behind it":  {"ip link add br0 up type bridge; mtu=1500; " + nic, "", facts{"cat /proc/sys/net/ipv6/conf/br0/accept_ra": "^1$"}},
		"a router is expected":       {"ip link add br0 up type bridge; echo 2 >/proc/sys/net/ipv6/conf/br0/accept_ra", "", facts{"cat /proc/sys/net/ipv6/conf/br0/accept_ra": "^2$"}},
		"only containers are on it":  {"ip link add br0 up type bridge", "", facts{"cat /proc/sys/net/ipv6/conf/br0/accept_ra": "^0$"}},
		"promiscMode":                {"ip link add br0 up type bridge; mtu=1500; " + nic, `"promiscMode":true`, facts{"ip link show br0": "PROMISC"}},
		"promiscuous all along":      {"ip link add br0 up promisc on type bridge", `"promiscMode":true`, facts{"ip link show br0": "PROMISC"}},
		"down, with an IPv6 address": {"ip link add br0 type bridge; ip addr add fd09::1/64 dev br0", ipv4, facts{"ip link show br0": ",UP"}},
		"IPv6 is off": {"ip link add br0 up type bridge; cd /proc/sys/net/ipv6/conf/br0; echo 1 >disable_ipv6; echo 0 >accept_dad", isGateway + "," + ipv6,
			facts{"ip addr show br0": "fd01::1/64"}},
		"a gateway beside its port": {"ip link add br0 up type bridge; mtu=1500; " + nic, isGateway + "," + ipv4, facts{"ip addr show br0": "10.1.0.1/24"}},
		"static neighbours": {"ip link add br0 up type bridge; ip neigh add 10.9.0.7 lladdr 02:00:00:00:00:07 dev br0", "",
			facts{"ip neigh show nud permanent": "10.9.0.7"}},
		"forceAddress": {`ip link add br0 up type bridge; echo 0 >/proc/sys/net/ipv6/conf/br0/accept_dad
			ip addr add 10.1.0.200/24 brd + dev br0; ip addr add 10.9.0.1/24 dev br0 label br0:old valid_lft 900 preferred_lft 900
			ip addr add 10.1.0.201/24 dev br0; ip addr add fd01::9/48 dev br0 nodad
			ip route add default via 10.1.0.254 proto dhcp metric 7; ip route add 10.8.0.0/16 via 10.9.0.2 src 10.9.0.1 table 9`, forced,
			facts{"ip -o addr show br0 scope global | awk '{print $4}'": "^10.1.0.1/24\nfd01::1/64$"}},
	} {
		t.Run(name, func(t *testing.T) {
			h, c := newHost(t)
			h.Sh("%s", tc.before)
			before, conf := stateOfBr0(h), bridge(onBr0, tc.keys)
			addChecked(t, h, conf, c.Call())
			tc.during.holdIn(t, h.Namespace)
			h.Del(conf, c.Call())
			h.Add(conf, c.Call())
			h.Cleat("repair")
			tc.during.holdIn(t, h.Namespace)
			h.Cleat(uninstall)
			expect.Equal(t, "changes to the bridge", nettest.Diff(before, stateOfBr0(h)), nil)
			facts{"ls /var/lib/cni": "^(networks)?$"}.holdIn(t, h.Namespace)
		})
	}
}

func TestUninstallLeavesWhatIsNoLongerCleats(t *testing.T) {
	t.Parallel()
	const create = "ip link add br0 up type bridge"
	for name, tc := range map[string]struct {
		then  func(*nettest.Host)
		says  string
		after facts
	}{
		"the administrator has changed it": {
			func(h *nettest.Host) { h.Sh("echo 2 >/proc/sys/net/ipv6/conf/br0/accept_ra") }, "put back promisc=0 on br0",
			facts{"cat /proc/sys/net/ipv6/conf/br0/accept_ra": "^2$"}},
		"the bridge was made anew": {
			func(h *nettest.Host) { h.Sh("ip link del br0; %s; ip link set br0 promisc on", create) }, "", facts{"ip link show br0": "PROMISC"}},
		"the host has rebooted": {
			func(h *nettest.Host) { h.Reboot(); h.Sh("%s; ip link set br0 promisc on", create) }, "", facts{"ip link show br0": "PROMISC"}},
		"another plugin's container has come": {
			func(h *nettest.Host) {
				h.Sh("ip link add theirs master br0 type veth peer name eth0 netns %s", h.NewContainer("c2").ID)
			}, "do not put back promisc=0 on br0, since theirs",
			facts{"ip addr show br0": "PROMISC.*10.1.0.1/24"}},
	} {
		t.Run(name, func(t *testing.T) {
			h, c := newHost(t)
			h.Sh(create)
			h.Add(bridge(onBr0, isGateway, ipv4, `"promiscMode":true`), c.Call())
			tc.then(h)
			if out := h.Cleat(uninstall); !strings.Contains(out, tc.says) {
				t.Errorf("uninstall does not say %q:\n%s", tc.says, out)
			}
			tc.after.holdIn(t, h.Namespace)
		})
	}
}

func TestUninstallKeepsAGatewayThatTheLANUses(t *testing.T) {
	h, c := newHost(t)
	lan := h.NewContainer("lan")
	h.Sh("ip link add br0 up type bridge; ip link add nic up master br0 type veth peer name eth0 netns lan")
	lan.Sh("ip addr add 10.1.0.200/24 dev eth0; ip link set eth0 up")
	h.Add(bridge(onBr0, isGateway, ipv4), c.Call())
	h.Serve("host", 80)
	lan.Reaches("host", "10.1.0.1", 80)
	h.Cleat(uninstall)
	lan.Reaches("host", "10.1.0.1", 80)
}

func TestHostKeepsItsRouterOnAForeignBridge(t *testing.T) {
	h, c := newHost(t)
	r := newRouter(h, "br0", 1).plug("nic")
	h.Sh("ip link add br0 up type bridge; ip link set nic master br0")
	r.heard(t, 1)
	addChecked(t, h, bridge(onBr0, isGateway, ipv6), c.Call())
	h.Cleat("repair")
	facts{"ip -6 route show default": "br0"}.holdIn(t, h.Namespace)
	r.heard(t, 2)

	// Forwarding stays on, and so accept_ra must stay 2.
	if out := h.Cleat(uninstall + " --dry-run"); !strings.Contains(out, "keep accept_ra=2 on br0") {
		t.Errorf("uninstall does not tell of accept_ra:\n%s", out)
	}
	h.Sh("echo 0 >/proc/sys/net/ipv6/conf/all/forwarding")
	h.Cleat(uninstall)
	facts{"cd /proc/sys/net/ipv6/conf; cat br0/accept_ra default/accept_ra": "^1\n1$"}.holdIn(t, h.Namespace)
	r.heard(t, 3)
}

// A network manager deletes its bridge and makes it anew, and an agent repairs between any two of its steps.
func TestRepairWaitsForAnAdministratorsBridge(t *testing.T) {
	h, c := newHost(t)
	h.Sh("ip link add br0 up type bridge; mtu=1500; %s", nic)
	conf := bridge(onBr0, isGateway, ipv4)
	h.Add(conf, c.Call())
	for _, step := range []string{"ip link del br0", "ip link add br0 up type bridge"} {
		h.Sh("%s", step)
		if out, err := h.Try(h.BinDir + "/cleat repair 2>&1"); err == nil || !strings.Contains(out, "bring it back") {
			t.Errorf("repair after %q: %v\n%s", step, err, out)
		}
	}
	h.Sh("ip link set nic master br0")
	h.Cleat("repair")
	facts{"ip link show br0": "ether 02:00:00:00:00:01", "cat /proc/sys/net/ipv6/conf/br0/accept_ra": "^1$"}.holdIn(t, h.Namespace)
	h.Serve("host", 80)
	c.Reaches("host", "10.1.0.1", 80)

	// An ADD makes a missing bridge, which is Cleat's to repair from then on.
	h.Sh("ip link del br0")
	h.Add(conf, h.NewContainer("c2").Call())
	h.Sh("ip link del br0")
	h.Cleat("repair")
	c.Reaches("host", "10.1.0.1", 80)
}

func TestRepairRemakesAnotherPluginsBridge(t *testing.T) {
	h, c := newHost(t)
	h.Sh("ip link add cni0 up type bridge; ip link add veth0a1b2c3d master cni0 type veth peer name far")
	h.Add(bridge(isGateway, ipv4), c.Call())
	h.Sh("ip link del cni0")
	h.Cleat("repair")
	h.Serve("host", 80)
	c.Reaches("host", "10.1.0.1", 80)
}

func TestGatewayOutlastsContainers(t *testing.T) {
	t.Parallel()
	const (
		create   = "ip link add br0 up type bridge; echo 0 >/proc/sys/net/ipv6/conf/br0/accept_dad; "
		gateways = "ip addr add 10.1.0.1/24 dev br0; ip addr add fd01::1/64 dev br0; "
		visitor  = "ip link add visitor address 02:00:00:00:00:01 master br0 type veth peer name far; "
	)
	for name, tc := range map[string]struct{ before, keys string }{
		"Cleat's bridge":                    {"", isGateway},
		"an empty bridge":                   {create, isGateway},
		"one whose last port has left":      {create + visitor + "ip link del visitor", isGateway},
		"one with the gateways":             {create + gateways, isGateway},
		"one with gateways of its own":      {create + gateways, ""},
		"one with another plugin's address": {create + gateways + visitor, isGateway},
	} {
		t.Run(name, func(t *testing.T) {
			h, _ := newHost(t)
			h.Sh("%s", tc.before)
			h.Serve("host", 80)
			conf := bridge(onBr0, dualStack, tc.keys)
			containers := []*nettest.Container{h.NewContainer("a"), h.NewContainer("b"), h.NewContainer("c")}
			mac := h.Add(conf, containers[0].Call()).Interfaces[0].Mac
			reach := func(containers ...*nettest.Container) {
				t.Helper()
				facts{"ip link show br0": mac}.holdIn(t, h.Namespace)
				for _, c := range containers {
					c.Reaches("host", "10.1.0.1", 80)
					c.Reaches("host", "fd01::1", 80)
				}
			}
			h.Add(conf, containers[1].Call())
			reach(containers[:2]...)
			h.Sh("ip link del visitor 2>/dev/null || true")
			h.Del(conf, containers[0].Call())
			reach(containers[1])
			h.Del(conf, containers[1].Call()) // The bridge loses its carrier.
			h.Add(conf, containers[2].Call())
			reach(containers[2])
		})
	}
}

func TestForeignBridgeKeepsItsMTUUnderConcurrentAdds(t *testing.T) {
	h, _ := newHost(t)
	h.Sh("ip link add br0 up type bridge; mtu=9000; %s", nic)
	small := bridge(onBr0, `"mtu":1500`)
	following := strings.Replace(chain(plugin("cleat", onBr0, `"subnets":["10.2.0.0/24"]`)), `"net"`, `"other"`, 1)
	var calls sync.WaitGroup
	want := facts{"ip link show br0": "mtu 9000"}
	for i := range 6 {
		c, conf := h.NewContainer(fmt.Sprint("p", i)), []string{small, following}[i%2]
		want["ip -n "+c.ID+" link show eth0"] = []string{"mtu 1500", "mtu 9000"}[i%2]
		calls.Go(func() {
			if _, err := h.Chain("ADD", conf, c.Call()); err != nil {
				t.Error(err)
			}
		})
	}
	calls.Wait()
	want.holdIn(t, h.Namespace)
}

func TestProxyNDPIsPutBack(t *testing.T) {
	h, c := newHost(t)
	h.Sh("ip link add br0 up type bridge; ip addr add fd01::1/64 dev br0 nodad")
	h.Add(chain(plugin("ptp", ipv6)), c.Call())
	const setting = "cat /proc/sys/net/ipv6/conf/br0/proxy_ndp"
	expect.Equal(t, "proxy_ndp", h.Sh(setting), "1")
	h.Cleat(uninstall)
	expect.Equal(t, "proxy_ndp after uninstall", h.Sh(setting), "0")
}

func TestLinkLocalLearningIsPutBack(t *testing.T) {
	h, c := newHost(t)
	h.Add(bridge(), c.Call())
	h.Sh("ip link add br0 type bridge; ip link add earlier type bridge no_linklocal_learn 1; ip link add theirs type bridge no_linklocal_learn 1")
	const options = "for b in cni0 br0 earlier theirs; do ip -d link show $b | sed -n 's/.*no_linklocal_learn \\(.\\).*/\\1/p'; done | xargs"
	book := ledger.FromEnvironment()
	h.Must(func() error {
		book.NoteShared(ledger.Shared{NoLinkLocalLearn: "earlier"}) // As an earlier release recorded it.
		return errors.Join(link.StopLinkLocalLearning("cni0", book), link.StopLinkLocalLearning("br0", book), link.StopLinkLocalLearning("theirs", book))
	})
	expect.Equal(t, "the options", h.Sh("%s", options), "1 1 1 1")
	h.Must(func() error { return link.ResumeLinkLocalLearning(book) })
	expect.Equal(t, "the options afterwards", h.Sh("%s", options), "0 0 0 1")
}

func TestPublishedPortLeavesAForeignBridgeAsItWas(t *testing.T) {
	h, c := newHost(t)
	h.Sh("ip link add br0 up type bridge; mtu=9000; %s", nic)
	before := stateOfBr0(h)
	h.Add(chain(plugin("cleat", onBr0, `"subnets":["10.1.0.0/24"]`)), c.Call().Publish(8080))
	c.Serve("c1", 80)
	h.Reaches("c1", "127.0.0.1", 8080)
	h.Cleat(uninstall)
	expect.Equal(t, "changes to the bridge", nettest.Diff(before, stateOfBr0(h)), nil)
}
