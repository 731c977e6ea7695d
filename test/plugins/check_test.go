package plugins

import (
	"strings"
	"testing"
)

func TestCheckCatchesDrift(t *testing.T) {
	t.Parallel()
	conf := chain(
		plugin("bridge", defaultGateway, dualStack, `"ipMasq":true,"hairpinMode":true,"portIsolation":true,"mtu":1450`),
		plugin("bandwidth", `"ingressRate":8000000,"egressRate":8000000`),
		plugin("tuning", `"mtu":1400,"promisc":true,"allmulti":true,"txQLen":7,"sysctl":{"net.core.somaxconn":"500"}`), plugin("loopback"))
	for name, tc := range map[string]struct{ conf, host, container, want string }{
		"interface gone":  {container: "ip link del eth0", want: "gone"},
		"interface down":  {container: "ip link set eth0 down", want: "eth0 is down"},
		"MAC":             {container: "ip link set eth0 address 02:00:00:00:00:09", want: "MAC"},
		"IPv4 address":    {container: "ip addr del 10.1.0.2/24 dev eth0", want: "10.1.0.2/24"},
		"IPv6 address":    {container: "ip addr del fd01::2/64 dev eth0", want: "fd01::2/64"},
		"IPv4 route":      {container: "ip route replace default via 10.1.0.9", want: "0.0.0.0/0"},
		"IPv6 route":      {container: "ip -6 route del default", want: "::/0"},
		"port released":   {host: "ip link set " + port + " nomaster", want: "not a port"},
		"port down":       {host: "ip link set " + port + " down", want: "is down"},
		"port's MTU":      {host: "ip link set " + port + " mtu 1300", want: "MTU"},
		"hairpin":         {host: "bridge link set dev " + port + " hairpin off", want: "hairpin"},
		"isolation":       {host: "bridge link set dev " + port + " isolated off", want: "isolated"},
		"bridge gone":     {host: "ip link del cni0", want: "cni0"},
		"bridge down":     {host: "ip link set cni0 down", want: "cni0 is down"},
		"bridge promisc":  {conf: bridge(`"promiscMode":true`), host: "ip link set cni0 promisc off", want: "promiscuous"},
		"gateway":         {host: "ip addr del 10.1.0.1/24 dev cni0", want: "10.1.0.1/24"},
		"forwarding":      {host: "echo 0 >/proc/sys/net/ipv4/ip_forward", want: "ip_forward"},
		"masquerade":      {host: "nft flush ruleset", want: "CHECK bridge"},
		"lease gone":      {host: "rm " + store + "/10.1.0.2", want: "lease"},
		"lease passed on": {host: `printf 'c2\r\neth0' >` + store + "/fd01::2", want: "lease"},
		"ingress rate":    {host: "tc qdisc change dev " + port + " root tbf rate 9mbit burst 50000 limit 75000", want: "not limited"},
		"egress bucket":   {host: "tc qdisc del dev " + ifb + " root", want: "not limited"},
		"redirect":        {host: "tc filter del dev " + port + " ingress", want: "no longer sends"},
		"ifb gone":        {host: "ip link del " + ifb, want: "gone"},
		"ifb down":        {host: "ip link set " + ifb + " down", want: "down"},
		"sysctl":          {container: "echo 9 >/proc/sys/net/core/somaxconn", want: "somaxconn"},
		"mtu":             {container: "ip link set eth0 mtu 1300", want: "1300"},
		"promisc":         {container: "ip link set eth0 promisc off", want: `"promisc":false`},
		"allmulti":        {container: "ip link set eth0 allmulticast off", want: `"allmulti":false`},
		"txQLen":          {container: "ip link set eth0 txqueuelen 8", want: `"txQLen":8`},
		"lo":              {container: "ip link set lo down", want: "lo is down"},
		"native's rules":  {conf: wholeNetwork, host: "nft flush ruleset", want: "CHECK cleat"},
		"native's route":  {conf: wholeNetwork, container: "ip route del default", want: "0.0.0.0/0"},
	} {
		t.Run(name, func(t *testing.T) {
			h, c := newHost(t)
			if tc.conf == "" {
				tc.conf = conf
			}
			added := addChecked(t, h, tc.conf, c.Call())
			h.Sh("%s", tc.host)
			c.Sh("%s", tc.container)
			if err := check(h, tc.conf, c.Call(), added); err == nil || !strings.Contains(err.Error(), tc.want) {
				t.Errorf("got %v, want an error with %q", err, tc.want)
			}
		})
	}
}

func TestCheckToleratesWhatItDidNotSet(t *testing.T) {
	h, c := newHost(t)
	added := h.Add(tuned(`"mtu":1400`), c.Call())
	h.Sh("ip link set cni0 address 02:00:00:00:00:09 promisc on; bridge link set dev %s hairpin on", port)
	c.Sh("ip link set eth0 promisc on; ip addr add 10.9.0.1/24 dev eth0")
	equal(t, "CHECK", check(h, tuned(`"mtu":1400`), c.Call(), added), nil)
}

func TestCheckOfAnUnknownContainer(t *testing.T) {
	h, c := newHost(t)
	added := h.Add(bridge(ipv4), c.Call())
	for _, object := range []string{plugin("host-local", ipv4), plugin("bandwidth", `"egressRate":8000`), plugin("cleat", `"subnets":["10.1.0.0/24"]`)} {
		refused(t, check(h, chain(object), as("stranger", c.Call()), added), 3, "stranger")
	}
}
