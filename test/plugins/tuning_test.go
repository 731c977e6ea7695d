package plugins

import (
	"testing"

	"github.com/cleatnet/cleat/internal/testkit/expect"
)

func tuned(keys ...string) string { return chain(plugin("bridge", ipv4), plugin("tuning", keys...)) }

func TestTuningKeys(t *testing.T) {
	t.Parallel()
	const (
		link   = "ip link show eth0"
		ownMAC = `"mac":"02:00:00:00:00:0A"`
	)
	for name, tc := range map[string]struct {
		before, keys, args, runtime string
		want                        facts
	}{
		"none": {},
		"link settings": {keys: ownMAC + `,"promisc":true,"mtu":1400,"allmulti":true,"txQLen":77,"dataDir":"/run/backups"`,
			want: facts{link: "ALLMULTI,PROMISC.*mtu 1400.*qlen 77.*02:00:00:00:00:0a"}},
		"false and zero": {before: "ip link set eth0 promisc on allmulticast on", keys: `"promisc":false,"mtu":0,"allmulti":false,"txQLen":0`,
			want: facts{link: "MULTICAST,PROMISC.*mtu 1500.*group default \n"}},
		"sysctl": {keys: `"sysctl":{"net.core.somaxconn":"500","net/ipv4/conf/IFNAME/arp_filter":"1","net.ipv4.ip_local_port_range":"20000   30000"}`,
			want: facts{"cd /proc/sys/net; cat core/somaxconn ipv4/conf/eth0/arp_filter ipv4/ip_local_port_range": "^500\n1\n20000\t30000$"}},
		"args.cni overrides": {keys: `"mtu":1400,"promisc":true,"txQLen":5,"sysctl":{"net.core.somaxconn":"500","net.ipv4.ip_default_ttl":"9"},
			"args":{"cni":{"mtu":1300,"promisc":false,"allmulti":true,"txQLen":6,"sysctl":{"net.core.somaxconn":"600"}}}`,
			want: facts{link: "ALLMULTI,UP.*mtu 1300.*qlen 6", "cd /proc/sys/net; cat core/somaxconn ipv4/ip_default_ttl": "^600\n9$"}},
		"args.cni overrides another spelling": {keys: `"sysctl":{"net.core.somaxconn":"500"},"args":{"cni":{"sysctl":{"net/core/somaxconn":"600"}}}`,
			want: facts{"cat /proc/sys/net/core/somaxconn": "600"}},
		"args.cni.sysctl alone": {keys: `"args":{"cni":{"sysctl":{"net.core.somaxconn":"600"}}}`, want: facts{"cat /proc/sys/net/core/somaxconn": "600"}},
		"MAC of CNI_ARGS":       {keys: ownMAC, args: "MAC=02:00:00:00:00:02", want: facts{link: "02:00:00:00:00:02"}},
		"MAC of the runtime":    {keys: ownMAC, args: "MAC=02:00:00:00:00:02", runtime: `{"mac":"02:00:00:00:00:03"}`, want: facts{link: "02:00:00:00:00:03"}},
		"MAC of args.cni":       {keys: `"args":{"cni":{"mac":"02:00:00:00:00:04"}}`, runtime: `{"mac":"02:00:00:00:00:03"}`, want: facts{link: "02:00:00:00:00:04"}},
	} {
		t.Run(name, func(t *testing.T) {
			h, c := newHost(t)
			conf, call := chain(plugin("tuning", tc.keys)), with(c, tc.args, tc.runtime)
			call.Prev = h.Add(bridge(ipv4), c.Call()).Raw
			const hostSysctls = "cat /proc/sys/net/core/somaxconn /proc/sys/net/ipv4/ip_default_ttl"
			inside, outside := c.Sh("%s\n%s", tc.before, link), h.Sh(hostSysctls)
			// The second ADD must not take the first one's values for the originals.
			h.Add(conf, call)
			added := h.Add(conf, call)
			tc.want.holdIn(t, c.Namespace)
			expect.Equal(t, "CHECK of the chain", check(h, tuned(tc.keys), call, added), nil)
			expect.Equal(t, "the host's sysctls", h.Sh(hostSysctls), outside)
			h.Del(conf, call)
			expect.Equal(t, "the link after DEL", c.Sh(link), inside)
		})
	}
}

func TestTuningAnInterfaceWithADot(t *testing.T) {
	h, c := newHost(t)
	call := c.Call()
	call.IfName = "eth0.7"
	addChecked(t, h, tuned(`"sysctl":{"net.ipv4.conf.IFNAME.arp_filter":"1"}`), call)
	facts{"cat /proc/sys/net/ipv4/conf/eth0.7/arp_filter": "1"}.holdIn(t, c.Namespace)
}

func TestFailedTuningChangesNothing(t *testing.T) {
	h, c := newHost(t)
	call := c.Call()
	call.Prev = h.Add(bridge(ipv4), call).Raw
	const state = "ip link show eth0; cat /proc/sys/net/core/somaxconn"
	before := c.Sh(state)
	for _, sysctl := range []string{`"net.ipv4.no_such":"1"`, `"net.ipv4.ip_default_ttl":"many"`} {
		_, err := h.Chain("ADD", chain(plugin("tuning", `"mtu":1400,"sysctl":{"net.core.somaxconn":"500",`+sysctl+"}")), call)
		expect.Refused(t, err, 7, "net/ipv4/")
		expect.Equal(t, "the container", c.Sh(state), before)
	}
}

func TestTuningAllowlist(t *testing.T) {
	h, c := newHost(t)
	h.PrivateEtc()
	h.Sh(`mkdir -p /etc/cni/tuning; printf '\357\273\277^net\\.core\\.somaxconn$\r\n\r\nIFNAME\r\n' >/etc/cni/tuning/allowlist.conf`)
	h.Add(tuned(`"sysctl":{"net.core.somaxconn":"500","net.ipv4.conf.IFNAME.arp_filter":"1"}`), c.Call())
	for _, keys := range []string{`"sysctl":{"net.ipv4.ip_default_ttl":"9"}`, `"args":{"cni":{"sysctl":{"net.ipv4.ip_default_ttl":"9"}}}`} {
		_, err := h.Chain("ADD", tuned(keys), c.Call())
		expect.Refused(t, err, 7, "allowlist.conf")
	}
}

func TestTuningKeepsNoBackupOfTheGone(t *testing.T) {
	h, c := newHost(t)
	h.Add(tuned(`"mtu":1400`), c.Call())
	c.Destroy()
	h.Del(tuned(`"mtu":1400`), c.Call())
	wantNoAttachments(t, h)
	facts{"find /run -name '*c1*'": "^$"}.holdIn(t, h.Namespace)
}
