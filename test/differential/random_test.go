package differential

import (
	"flag"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"time"
)

var (
	seed        = flag.Uint64("seed", 1, "picks the random chains")
	randomCount = flag.Int("chains", 24, "how many random chains to compare")
	timeout     = flag.Duration("wait", 30*time.Second, "how long the two sides may take to agree")
)

// dice makes a scenario's choices.
type dice struct{ *rand.Rand }

func (d dice) pick(choices ...string) string { return choices[d.IntN(len(choices))] }

// maybe picks nothing half of the time.
func (d dice) maybe(choices ...string) string { return d.pick("", d.pick(choices...)) }

func (d dice) mtu() string { return d.maybe(fmt.Sprintf(`"mtu":%d`, 1280+d.IntN(221))) }

// linkKeys gives each kind of link its random keys, without ipam.
type linkKeys map[string]func(dice) []string

var commonLinks = linkKeys{
	"bridge": func(d dice) []string {
		return []string{d.maybe(`"bridge":"br7"`), d.maybe(isGateway, `"isDefaultGateway":true`), d.maybe(`"forceAddress":true`), d.maybe(ipMasq), d.maybe(hairpin, `"promiscMode":true`), d.mtu()}
	},
	"ptp": func(d dice) []string { return []string{d.maybe(ipMasq), d.mtu()} },
	"macvlan": func(d dice) []string {
		return []string{d.maybe(`"master":"uplink"`), d.maybe(`"mode":"bridge"`, `"mode":"private"`, `"mode":"vepa"`), d.maybe(`"mac":"` + macA + `"`), d.mtu()}
	},
}

// ipam returns the type and the key, with an address or two and routes for them.
func (d dice) ipam() (kind, key string) {
	kind = d.pick("host-local", "host-local", "static")
	var addresses, routes []string
	for family := range strings.FieldsSeq(d.pick("4", "4", "4", "6", "4 6", "6 4")) {
		prefix, bits, far := fmt.Sprintf("10.%d.0.", 1+d.IntN(9)), 16+d.IntN(10), []string{"0.0.0.0/0", "172.16.0.0/12"}
		if family == "6" {
			prefix, bits, far = fmt.Sprintf("fd0%d::", 1+d.IntN(9)), 64+d.IntN(50), []string{"::/0", "fd99::/32"}
		}
		address, gateway := fmt.Sprint(prefix, 10+d.IntN(50)), fmt.Sprintf(`,"gateway":"%s%d"`, prefix, 1+d.IntN(9))
		if kind == "static" {
			addresses = append(addresses, fmt.Sprintf(`{"address":"%s/%d"%s}`, address, bits, gateway))
		} else {
			addresses = append(addresses, fmt.Sprintf(`[{"subnet":"%s0/%d"%s%s}]`, prefix, bits, d.maybe(`,"rangeStart":"`+address+`"`), d.maybe(gateway)))
		}
		for _, dst := range far {
			if route := d.maybe(`{"dst":"` + dst + `"}`); route != "" {
				routes = append(routes, route)
			}
		}
	}
	list := map[string]string{"static": "addresses", "host-local": "ranges"}[kind]
	return kind, fmt.Sprintf(`"ipam":{"type":%q,%q:[%s],"routes":[%s]}`, kind, list, strings.Join(addresses, ","), strings.Join(routes, ","))
}

// randomCases are valid chains. In every other one, some of the reference's plugins stand in on Cleat's side.
func randomCases(seed uint64, count int, links linkKeys) (cases []scenario) {
	var kinds []string
	for kind := range links {
		kinds = append(kinds, kind)
	}
	slices.Sort(kinds)
	for i := range count {
		d := dice{rand.New(rand.NewPCG(seed, uint64(i)))}
		link := d.pick(kinds...)
		ipamKind, ipam := d.ipam()
		s := scenario{name: fmt.Sprintf("seed %d chain %d", seed, i), version: d.pick("0.4.0", "1.0.0"), args: d.maybe("IgnoreUnknown=1;K8S_POD_NAME=p")}
		keys := links[link](d)
		if at := slices.Index(keys, `"isDefaultGateway":true`); at >= 0 && strings.Contains(ipam, `/0"`) {
			keys[at] = isGateway // The reference would add the default route twice, and fail.
		}
		s.plugins = one(link, append(keys, ipam, d.maybe(dns))...)
		types := []string{link, ipamKind}
		followers := [][]string{{"tuning", d.maybe(`"promisc":true`), d.maybe(`"allmulti":true`), d.maybe(`"sysctl":{"net.ipv4.conf.eth0.rp_filter":"2"}`)}, {"loopback"}}
		if link == "bridge" || link == "ptp" {
			followers = append(followers, []string{"portmap", d.maybe(`"snat":false`)}, []string{"firewall"}, []string{"bandwidth", d.maybe(ingressLimit), d.maybe(egressLimit)})
			s.runtime = d.maybe(ports)
		}
		for _, at := range d.Perm(len(followers))[:d.IntN(len(followers)+1)] {
			s.plugins, types = append(s.plugins, plugin(followers[at][0], followers[at][1:]...)), append(types, followers[at][0])
		}
		if i%2 == 1 {
			s.theirs = slices.DeleteFunc(types, func(string) bool { return d.IntN(2) == 0 })
		}
		cases = append(cases, s)
	}
	return cases
}
