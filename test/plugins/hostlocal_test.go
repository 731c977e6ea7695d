package plugins

import (
	"fmt"
	"strings"
	"testing"

	"github.com/cleatnet/cleat/internal/testkit/expect"
	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

func hostLocal(keys string, outer ...string) string {
	return chain(plugin("host-local", append(outer, `"ipam":{"type":"host-local",`+keys+`}`)...))
}

// as returns the call under another container ID.
func as(id string, call nettest.Call) nettest.Call {
	call.ID = id
	return call
}

func leased(added nettest.Result) string {
	var all []string
	for _, ip := range added.IPs {
		all = append(all, fmt.Sprintf("%s via %s", ip.Address, ip.Gateway))
	}
	return strings.Join(all, ", ")
}

func TestHostLocalRanges(t *testing.T) {
	t.Parallel()
	const two = `"ranges":[[{"subnet":"10.1.0.0/24"}],[{"subnet":"fd01::/64"}]]`
	for name, tc := range map[string]struct {
		keys, outer, args, runtime string
		// want has what each ADD in turn gets.
		want []string
		// full is the message that the next one gets, if any.
		full string
	}{
		"smallest IPv4": {keys: `"subnet":"10.1.0.0/30"`, want: []string{"10.1.0.2/30 via 10.1.0.1"},
			full: "failed to allocate for range 0: no IP addresses available in range set: 10.1.0.1-10.1.0.2"},
		"smallest IPv6": {keys: `"subnet":"fd01::/126"`, want: []string{"fd01::2/126 via fd01::1", "fd01::3/126 via fd01::1"}, full: "fd01::1-fd01::3"},
		"bounds and gateway": {keys: `"subnet":"10.1.0.0/24","rangeStart":"10.1.0.10","rangeEnd":"10.1.0.12","gateway":"10.1.0.11"`,
			want: []string{"10.1.0.10/24 via 10.1.0.11", "10.1.0.12/24 via 10.1.0.11"}, full: "10.1.0.10-10.1.0.12"},
		"two ranges in a set": {keys: `"ranges":[[{"subnet":"10.1.0.0/30"},{"subnet":"10.2.0.0/30"}]]`,
			want: []string{"10.1.0.2/30 via 10.1.0.1", "10.2.0.2/30 via 10.2.0.1"}, full: "10.1.0.1-10.1.0.2,10.2.0.1-10.2.0.2"},
		"the second set is full": {keys: `"ranges":[[{"subnet":"fd01::/64"}],[{"subnet":"10.1.0.0/30"}]]`,
			want: []string{"fd01::2/64 via fd01::1, 10.1.0.2/30 via 10.1.0.1"}, full: "range 1"},
		"order of sets": {keys: `"ranges":[[{"subnet":"10.3.0.0/24"}]],"subnet":"10.2.0.0/24"`, runtime: `{"ipRanges":[[{"subnet":"10.1.0.0/24"}]]}`,
			want: []string{"10.1.0.2/24 via 10.1.0.1, 10.2.0.2/24 via 10.2.0.1, 10.3.0.2/24 via 10.3.0.1"}},
		"CNI_ARGS IP": {keys: two, args: "IP=10.1.0.9", want: []string{"10.1.0.9/24 via 10.1.0.1, fd01::2/64 via fd01::1"}, full: "10.1.0.9 is not available"},
		"requests are united": {keys: two, outer: `"args":{"cni":{"ips":["FD01::9/48"]}}`, args: "IP=10.1.0.9", runtime: `{"ips":["10.1.0.9/8"]}`,
			want: []string{"10.1.0.9/24 via 10.1.0.1, fd01::9/64 via fd01::1"}},
	} {
		t.Run(name, func(t *testing.T) {
			h, c := newHost(t)
			conf, call := hostLocal(tc.keys, tc.outer), with(c, tc.args, tc.runtime)
			for i, want := range tc.want {
				expect.Equal(t, "addresses", leased(addChecked(t, h, conf, as(fmt.Sprint("id", i), call))), want)
			}
			if before := h.Leases("net"); tc.full != "" {
				_, err := h.Chain("ADD", conf, call)
				code := 11
				if strings.Contains(tc.full, "is not available") {
					code = 101 // The address that was asked for is taken.
				}
				expect.Refused(t, err, code, tc.full)
				expect.Equal(t, "leases after the refusal", h.Leases("net"), before)
			}
		})
	}
}

func TestHostLocalGoesRound(t *testing.T) {
	h, c := newHost(t)
	conf := hostLocal(`"subnet":"10.1.0.0/24","rangeEnd":"10.1.0.4"`)
	for _, want := range []string{"10.1.0.2", "10.1.0.3", "10.1.0.4", "10.1.0.2"} {
		expect.Equal(t, "the address", h.Add(conf, c.Call()).Addr(0), want)
		h.Del(conf, c.Call())
	}
}

func TestHostLocalRepeatedAdd(t *testing.T) {
	h, c := newHost(t)
	conf := hostLocal(`"subnet":"10.1.0.0/24"`)
	h.Add(conf, c.Call())
	h.Add(conf, c.Call())
	expect.Equal(t, "leases", h.Leases("net"), []string{"10.1.0.2"})
}

func TestHostLocalFiles(t *testing.T) {
	h, c := newHost(t)
	h.Sh(`printf '\357\273\277nameserver 10.0.0.53\r\n# nameserver 10.9.9.9\r\n; note\r\ndomain a.test\r\nsearch b.test\tc.test\r\noptions ndots:2 rotate\r\nnameserver fd00::53' >/run/resolv.conf`)
	added := h.Add(hostLocal(`"subnet":"fd01::/64","dataDir":"/run/leases","resolvConf":"/run/resolv.conf","routes":[{"dst":"::/0"}]`), c.Call())
	expect.Equal(t, "the result", canonical(t, added.Raw), canonical(t, []byte(`{"cniVersion":"1.0.0","ips":[{"address":"fd01::2/64","gateway":"fd01::1"}],"routes":[{"dst":"::/0"}],
		"dns":{"nameservers":["10.0.0.53","fd00::53"],"domain":"a.test","search":["b.test","c.test"],"options":["ndots:2","rotate"]}}`)))
	facts{
		"cd /run/leases/net; stat -c '%n %a %s' *":           "^fd01::2 600 8\nlast_reserved_ip.0 600 7\nlock 750 0$",
		"cd /run/leases/net; cat fd01::2 last_reserved_ip.0": "^c1\r\neth0fd01::2$",
	}.holdIn(t, h.Namespace)
}

func TestBridgeDNS(t *testing.T) {
	h, c := newHost(t)
	h.Sh("echo nameserver 10.0.0.53 >/run/resolv.conf")
	const ipam = `"ipam":{"type":"host-local","subnet":"10.1.0.0/24","resolvConf":"/run/resolv.conf"}`
	expect.Equal(t, "IPAM's", field(t, h.Add(bridge(ipam), c.Call()).Raw, "dns"), `{"nameservers":["10.0.0.53"]}`)
	expect.Equal(t, "the bridge's", field(t, h.Add(bridge(ipam, `"dns":{"search":["a.test"]}`), c.Call()).Raw, "dns"), `{"search":["a.test"]}`)
}

func TestHostLocalDelNeedsNoRanges(t *testing.T) {
	h, c := newHost(t)
	h.Add(hostLocal(`"subnet":"10.1.0.0/24"`), c.Call())
	h.Del(hostLocal(`"subnet":"nonsense"`), with(c, "IP=nonsense;x", ""))
	wantNoAttachments(t, h)
}

func TestHostLocalOldAndCorruptFiles(t *testing.T) {
	h, c := newHost(t)
	conf := hostLocal(`"subnet":"10.1.0.0/24"`)
	h.Sh(`mkdir -p %s; cd %[1]s; echo old >10.1.0.2; printf 'other\r\neth0' >10.1.0.3; printf 10.1. >last_reserved_ip.0`, store)
	expect.Equal(t, "the address", h.Add(conf, c.Call()).Addr(0), "10.1.0.4")
	h.Del(conf, as("old", c.Call()))
	expect.Equal(t, "leases", h.Leases("net"), []string{"10.1.0.3", "10.1.0.4"})
}
