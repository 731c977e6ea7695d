package firewall

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/engine/attach"
	"github.com/cleatnet/cleat/internal/host/firewall"
	"github.com/cleatnet/cleat/internal/host/firewall/ipset"
	"github.com/cleatnet/cleat/internal/ledger"
)

// withFirewall does what the agent does, and returns the events of it.
func (h *host) withFirewall(do func(*firewall.Firewall) error) (events []string) {
	h.t.Helper()
	h.Must(func() error {
		engine, err := attach.New(ledger.FromEnvironment(), "test")
		if err != nil {
			return err
		}
		defer engine.Close()
		engine.Observe = func(event ledger.Event) bool {
			events = append(events, event.Detail)
			return false
		}
		return do(engine.Firewall)
	})
	return events
}

func (h *host) setNode(node *ledger.Node) (events []string) {
	h.t.Helper()
	return h.withFirewall(func(f *firewall.Firewall) (err error) {
		node.Host, err = kernel.OwnIdentity()
		return errors.Join(err, f.SetNode(node))
	})
}

func TestPodNetworkOfManyRanges(t *testing.T) {
	onEachDriver(t, func(t *testing.T, h *host) {
		p := h.start("p", network{}, tcp(8080))
		own := []netip.Prefix{netip.MustParsePrefix("172.16.0.0/24"), netip.MustParsePrefix("fd16::/64")}
		pod := h.NewContainer("pod")
		h.Sh("ip link add pod up type veth peer name eth0 netns pod; ip addr add 172.16.0.1/24 dev pod; ip addr add fd16::1/64 dev pod nodad")
		pod.Sh(`ip addr add 172.16.0.2/24 dev eth0; ip addr add fd16::2/64 dev eth0 nodad; ip link set eth0 up
			ip route add default via 172.16.0.1; ip route add default via fd16::1`)
		// The outside stands in for the other nodes, and for what lies between their ranges.
		far := []string{"100.64.3.1", "fd64:0:0:3::1"}
		h.Outside.Sh(`ip addr add %s dev eth0; ip addr add %s dev eth0 nodad; ip route add 172.16.0.0/24 via %s; ip route add fd16::/64 via %s`, far[0], far[1], v4.host, v6.host)
		h.Sh("ip route add %s via %s; ip route add %s via %s", far[0], v4.outside, far[1], v6.outside)
		h.iptables("-P FORWARD DROP")

		joined := map[int]bool{}
		for i := range 5000 {
			joined[2*i] = true
		}
		node := func() *ledger.Node {
			subnets := slices.Clone(own)
			for i, is := range joined {
				if is {
					subnets = append(subnets, netip.MustParsePrefix(fmt.Sprintf("100.%d.%d.0/24", 64+i/256, i%256)), netip.MustParsePrefix(fmt.Sprintf("fd64:0:0:%x::/64", i)))
				}
			}
			return &ledger.Node{Networks: kernel.Aggregate(subnets), Subnets: own, Driver: ledger.Driver(h.driver.name), Forward: true, Masquerade: true}
		}
		check := func() {
			t.Helper()
			for i, f := range dualStack {
				want := map[bool]string{true: own[i].Addr().Next().Next().String(), false: f.host}[joined[3]]
				if got := pod.Reaches("outside", far[i], 80); got != want {
					t.Fatalf("%s sees %s, want %s", far[i], got, want)
				}
			}
		}
		h.setNode(node())
		check()
		const rules = "{ iptables-legacy-save; iptables-nft-save; nft --terse --handle list table inet cleat; } 2>/dev/null | grep -v '^[#:]' || true"
		before := h.Sh(rules)
		if lines := strings.Count(before, "\n"); lines > 400 {
			t.Errorf("the rules have %d lines", lines)
		}

		// Ranges meet, merge and split as nodes come and go, and no rule changes.
		random := rand.New(rand.NewPCG(1, 2))
		for round := range 6 {
			for range 3 {
				joined[random.IntN(8)] = random.IntN(3) > 0
			}
			joined[3] = round%2 == 0
			h.setNode(node())
			check()
		}
		if events := h.setNode(node()); len(events) > 0 || h.Sh(rules) != before {
			t.Errorf("the sets needed more work (%q), or the rules became:\n%s", events, h.Sh(rules))
		}

		if h.driver == nft {
			h.Sh("{ echo flush table inet cleat; nft list table inet cleat; } | nft -f -; nft flush set inet cleat pod_network4")
		} else {
			h.Must(func() error { _, err := ipset.Ensure("CLEAT-POD-NETWORK4", kernel.IPv4, nil); return err })
		}
		if events := fmt.Sprint(h.setNode(node())); !strings.Contains(events, "of the pod network's ranges") {
			t.Errorf("after a flush of the set, the events are %s", events)
		}
		check()
		p.works(8080)

		h.withFirewall(func(f *firewall.Firewall) error { return f.RemoveOverlay(ledger.Overlay{}) })
		h.Must(func() error {
			names, err := ipset.Own()
			if len(names) > 0 {
				t.Errorf("%v are left", names)
			}
			return err
		})
	})
}
