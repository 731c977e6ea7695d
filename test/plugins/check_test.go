package plugins

import (
	"errors"
	"strings"
	"testing"

	"github.com/cleatnet/cleat/internal/testkit/expect"
	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

var everyPart = chain(
	plugin("bridge", defaultGateway, dualStack, `"ipMasq":true,"hairpinMode":true,"portIsolation":true,"mtu":1450`),
	plugin("bandwidth", `"ingressRate":8000000,"egressRate":8000000`),
	plugin("tuning", `"mtu":1400,"promisc":true,"allmulti":true,"txQLen":7,"sysctl":{"net.core.somaxconn":"500"}`), plugin("loopback"))

var native = chain(plugin("cleat", `"subnets":["10.1.0.0/24"]`))

const (
	records    = "/var/lib/cni/cleat/attachments"
	copies     = "/run/cleat/attachments"
	lostRecord = "rm " + records + "/* " + copies + "/*; "
)

// damage is scripts for the host and the container, and what CHECK says of them.
type damage struct{ conf, host, container, want string }

// eachDamage gives each a container that serves port 80, and passes on its CHECK.
func eachDamage(t *testing.T, rows map[string]damage, test func(t *testing.T, h *nettest.Host, c *nettest.Container, want string, check func() error)) {
	t.Parallel()
	for name, row := range rows {
		t.Run(name, func(t *testing.T) {
			h, c := newHost(t)
			if row.conf == "" {
				row.conf = everyPart
			}
			c.Serve("c1", 80)
			added := addChecked(t, h, row.conf, c.Call())
			h.Sh("%s", row.host)
			c.Sh("%s", row.container)
			test(t, h, c, row.want, func() error { return check(h, row.conf, c.Call(), added) })
		})
	}
}

func wantFailure(t *testing.T, err error, text string) {
	t.Helper()
	if refusal, ok := errors.AsType[*nettest.Error](err); !ok || !strings.Contains(refusal.Msg, text) {
		t.Errorf("got %v, want CHECK to fail with %q", err, text)
	}
}

func TestCheckFailsForABrokenNetwork(t *testing.T) {
	routed := chain(plugin("ptp", ipv4))
	eachDamage(t, map[string]damage{
		"interface gone":  {container: "ip link del eth0", want: "eth0 does not exist"},
		"interface down":  {container: "ip link set eth0 down", want: "eth0 is down"},
		"IPv4 address":    {container: "ip addr del 10.1.0.2/24 dev eth0", want: "10.1.0.2/24"},
		"IPv6 address":    {container: "ip addr del fd01::2/64 dev eth0", want: "fd01::2/64"},
		"IPv4 route":      {container: "ip route replace default via 10.1.0.9", want: "0.0.0.0/0"},
		"IPv6 route":      {container: "ip -6 route del default", want: "::/0"},
		"lo":              {container: "ip link set lo down", want: "lo is down"},
		"native's route":  {conf: native, container: "ip route del default", want: "0.0.0.0/0"},
		"MAC not allowed": {conf: bridge(ipv4, `"macspoofchk":true`), container: "ip link set eth0 address 02:00:00:00:00:09", want: "MAC"},

		"the bridge's name is taken": {host: "ip link del cni0; ip tuntap add cni0 mode tap", want: "is on no bridge"},
		"no record, and no address":  {host: lostRecord, container: "ip addr flush dev eth0", want: "10.1.0.2/24"},
		"no record, and port down":   {host: lostRecord + "ip link set " + port + " down", want: "no carrier"},
		"no record, and bridge down": {host: lostRecord + "ip link set cni0 down", want: "cni0 is down"},
		"no record, and no route":    {conf: routed, host: lostRecord + "ip route del 10.1.0.2", want: "no route to 10.1.0.2"},
	}, func(t *testing.T, _ *nettest.Host, _ *nettest.Container, want string, check func() error) {
		wantFailure(t, check(), want)
	})
}

func TestCheckRepairsTheHost(t *testing.T) {
	eachDamage(t, map[string]damage{
		"port released":  {host: "ip link set " + port + " nomaster", want: "not a port"},
		"port down":      {host: "ip link set " + port + " down", want: "is down"},
		"port's MTU":     {host: "ip link set " + port + " mtu 1300", want: "MTU"},
		"hairpin":        {host: "bridge link set dev " + port + " hairpin off", want: "hairpin"},
		"isolation":      {host: "bridge link set dev " + port + " isolated off", want: "isolated"},
		"bridge gone":    {host: "ip link del cni0", want: "cni0"},
		"bridge down":    {host: "ip link set cni0 down", want: "cni0 is down"},
		"bridge promisc": {conf: bridge(isGateway, ipv4, `"promiscMode":true`), host: "ip link set cni0 promisc off", want: "promiscuous"},
		"gateway":        {host: "ip addr del 10.1.0.1/24 dev cni0", want: "10.1.0.1/24"},
		"forwarding":     {host: "echo 0 >/proc/sys/net/ipv4/ip_forward", want: "ip_forward"},
		"masquerade":     {host: "nft flush ruleset", want: "lacks"},
		"lease gone":     {host: "rm " + store + "/10.1.0.2", want: "lease"},
		"all leases":     {host: "rm -r /var/lib/cni/networks", want: "lease"},
		"ingress rate":   {host: "tc qdisc change dev " + port + " root tbf rate 9mbit burst 50000 limit 75000", want: "not limited"},
		"egress bucket":  {host: "tc qdisc del dev " + ifb + " root", want: "not limited"},
		"redirect":       {host: "tc filter del dev " + port + " ingress", want: "no longer sends"},
		"ifb gone":       {host: "ip link del " + ifb, want: "gone"},
		"ifb down":       {host: "ip link set " + ifb + " down", want: "down"},
		"native's rules": {conf: native, host: "nft flush ruleset; rm -r /run/cleat", want: "lacks"},
	}, func(t *testing.T, h *nettest.Host, _ *nettest.Container, want string, check func() error) {
		h.Drifted("c1", want)
		nettest.Repaired(t, check(), want)
		expect.Equal(t, "the next CHECK", check(), nil)
		h.Reaches("c1", "10.1.0.2", 80)
	})
}

func TestCheckLogsWhatLeavesTheNetworkWorking(t *testing.T) {
	eachDamage(t, map[string]damage{
		"record gone":     {host: lostRecord, want: "no record"},
		"record corrupt":  {host: "truncate -s 9 " + records + "/* " + copies + "/*", want: "corrupt"},
		"record newer":    {host: `sed -i 's/"format":[0-9]*/"format":99/' ` + records + "/*", want: "newer release"},
		"all files gone":  {host: "rm -r /var/lib/cni /run/cleat", want: "no lease"},
		"native's record": {conf: native, host: lostRecord, want: "no record"},
		"lease passed on": {host: `printf 'c2\r\neth0' >` + store + "/fd01::2", want: "lease"},
		"MAC":             {container: "ip link set eth0 address 02:00:00:00:00:09", want: "MAC"},
		"sysctl":          {container: "echo 9 >/proc/sys/net/core/somaxconn", want: "somaxconn"},
		"mtu":             {container: "ip link set eth0 mtu 1300", want: "1300"},
		"promisc":         {container: "ip link set eth0 promisc off", want: `"promisc":false`},
		"allmulti":        {container: "ip link set eth0 allmulticast off", want: `"allmulti":false`},
		"txQLen":          {container: "ip link set eth0 txqueuelen 8", want: `"txQLen":8`},
	}, func(t *testing.T, h *nettest.Host, _ *nettest.Container, want string, check func() error) {
		nettest.Logged(t, check(), want)
		h.Reaches("c1", "10.1.0.2", 80)
	})
}

func TestCheckPutsBackALostRecord(t *testing.T) {
	eachDamage(t, map[string]damage{
		"deleted": {host: "rm " + records + "/*; ip link set " + port + " down", want: "is down"},
		"corrupt": {host: "truncate -s 9 " + records + "/*; nft flush ruleset", want: "lacks"},
	}, func(t *testing.T, h *nettest.Host, _ *nettest.Container, want string, check func() error) {
		nettest.Repaired(t, check(), want)
		expect.Equal(t, "the next CHECK", check(), nil)
		h.Reaches("c1", "10.1.0.2", 80)
	})
}

func TestCheckWithoutAFileThatTheConfigurationNames(t *testing.T) {
	h, c := newHost(t)
	h.Sh("echo nameserver 10.1.0.53 >/run/resolv.conf")
	conf := bridge(isGateway, `"ipam":{"type":"host-local","subnet":"10.1.0.0/24","resolvConf":"/run/resolv.conf"}`)
	added := addChecked(t, h, conf, c.Call())
	h.Sh("rm /run/resolv.conf; ip link set cni0 down")
	nettest.Logged(t, check(h, conf, c.Call(), added), "resolvConf")
	facts{"ip link show cni0": ",UP"}.holdIn(t, h.Namespace)
	c.Sh("ip addr flush dev eth0")
	wantFailure(t, check(h, conf, c.Call(), added), "10.1.0.2/24")
}

// Of two containers with one address, the one with the lease stays.
func TestCheckFailsForAnAddressThatAnotherContainerHas(t *testing.T) {
	h, first := newHost(t)
	conf, second := bridge(isGateway, ipv4), h.NewContainer("c2")
	addedFirst := h.Add(conf, first.Call())
	// Nothing on the host shows that the address is taken.
	h.Sh("mv %s/* /run; mv %s /run/copies; rm %s/10.1.0.2; cp /dev/null %[3]s/last_reserved_ip.0", records, copies, store)
	first.Sh("ip addr flush dev eth0")
	h.Sh("ip link set %s alias ''", addedFirst.Interfaces[1].Name)
	addedSecond := h.Add(conf, second.Call())
	first.Sh("ip addr add 10.1.0.2/24 dev eth0")
	expect.Equal(t, "the second's address", addedSecond.Addr(0), addedFirst.Addr(0))
	h.Sh("mv /run/*.json %s; mv /run/copies/* %s", records, copies)
	wantFailure(t, check(h, conf, first.Call(), addedFirst), "leased to eth0 of container c2")
	expect.Equal(t, "the second's CHECK", check(h, conf, second.Call(), addedSecond), nil)
}

func TestCheckToleratesWhatItDidNotSet(t *testing.T) {
	h, c := newHost(t)
	conf := chain(plugin("bridge", ipv4), plugin("tuning", `"mtu":1400`), plugin("loopback"))
	added := h.Add(conf, c.Call())
	h.Sh("ip link set cni0 address 02:00:00:00:00:09 promisc on; bridge link set dev %s hairpin on", port)
	c.Sh("ip link set eth0 promisc on; ip addr add 10.9.0.1/24 dev eth0; ip addr add 10.9.1.1/32 dev lo")
	expect.Equal(t, "CHECK", check(h, conf, c.Call(), added), nil)
}

// A virtual machine behind a bridge in the container has the addresses, the routes and the MAC address.
func TestCheckOfAContainerThatBridgesItsInterface(t *testing.T) {
	h, c := newHost(t)
	conf := bridge(defaultGateway, ipv4, `"macspoofchk":true`)
	added := h.Add(conf, c.Call())
	c.Sh("ip addr flush dev eth0; ip link add guest up type bridge; ip link set eth0 address 02:00:00:00:00:09 master guest")
	nettest.Logged(t, check(h, conf, c.Call(), added), "MAC")
	c.Sh("ip link set eth0 down")
	wantFailure(t, check(h, conf, c.Call(), added), "eth0 is down")
}

func TestCheckOfAnUnknownContainer(t *testing.T) {
	h, c := newHost(t)
	added, stranger := h.Add(bridge(ipv4), c.Call()), h.NewContainer("stranger")
	for _, object := range []string{plugin("host-local", ipv4), plugin("bandwidth", `"egressRate":8000`), plugin("cleat", `"subnets":["10.1.0.0/24"]`)} {
		expect.Refused(t, check(h, chain(object), stranger.Call(), added), 3, "stranger")
	}
}
