package nft

import (
	"fmt"
	"math/rand/v2"
	"net/netip"
	"slices"
	"testing"

	"github.com/google/nftables"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/host/firewall/model"
	"github.com/cleatnet/cleat/internal/ledger"
)

var (
	addr, prefix = netip.MustParseAddr, netip.MustParsePrefix

	prerouting, forward = nftables.ChainHookPrerouting, nftables.ChainHookForward
	output, postrouting = nftables.ChainHookOutput, nftables.ChainHookPostrouting

	hostAddresses = []netip.Addr{addr("192.0.2.1"), addr("203.0.113.1"), addr("2001:db8::1"), addr("2001:db8:2::1")}
	clients       = []netip.Addr{addr("198.51.100.1"), addr("198.18.0.1"), addr("2001:db8:f::1"), addr("2001:db8:e::1")}
)

func isLocal(a netip.Addr) bool { return a.IsLoopback() || slices.Contains(hostAddresses, a) }

func tcpTo(from, to string) packet {
	return packet{protocol: ledger.TCP, from: addr(from), to: netip.MustParseAddrPort(to)}
}

func ownerOf(number int) ledger.Tag { return ledger.Tag(fmt.Sprintf("%020x", number)) }

// render gives each part an owner of its own.
func render(backend model.Backend, parts ...ledger.Firewall) (items []model.Item) {
	for i, part := range parts {
		if part.Driver == "" {
			part.Driver = ledger.NFT
		}
		items = append(items, backend.Render(model.Rules{Owner: ownerOf(i), Firewall: part})...)
	}
	return items
}

// published leads TCP port 8080 on any IPv4 address to port 80 of a container.
func published(container string, snat ledger.SNAT) ledger.Firewall {
	return ledger.Firewall{Ports: &ledger.Ports{
		Targets:  []ledger.Target{{Address: prefix(container)}},
		Mappings: []ledger.Mapping{{Protocol: ledger.TCP, HostIP: kernel.IPv4.Any(), HostPort: 8080, ContainerPort: 80}},
		SNAT:     snat, MarkBit: 13,
	}}
}

func pick[T any](random *rand.Rand, from ...T) T { return from[random.IntN(len(from))] }

// randomPart publishes ports from 8000+10*number on, so that no two parts claim the same.
func randomPart(random *rand.Rand, number int) ledger.Firewall {
	subnet := random.IntN(2)
	addresses := []netip.Prefix{
		prefix(fmt.Sprintf("10.89.%d.%d/%d", subnet, number+2, pick(random, 24, 32))),
		prefix(fmt.Sprintf("fd89:%d::%d/%d", subnet, number+2, pick(random, 64, 128))),
	}
	part := ledger.Firewall{Ports: &ledger.Ports{SNAT: pick(random, "", ledger.SNATHairpin, ledger.SNATAll), MarkBit: pick(random, 13, 14)}}
	for _, address := range addresses {
		family := kernel.FamilyOf(address.Addr())
		near := func(a netip.Addr) bool { return kernel.FamilyOf(a) != family }
		client := pick(random, slices.DeleteFunc(slices.Clone(clients), near)...)
		part.Ports.Targets = append(part.Ports.Targets, ledger.Target{Address: address})
		if random.IntN(3) > 0 {
			part.Masquerade = append(part.Masquerade, address)
		}
		if random.IntN(2) > 0 {
			part.Exempt = append(part.Exempt, kernel.SingleIP(client))
		}
		for first := uint16(8000 + 10*number); first < uint16(8009+10*number); first += 3 {
			mapping := ledger.Mapping{
				Protocol: pick(random, ledger.TCP, ledger.UDP), HostPort: first, HostPortEnd: pick(random, 0, first+2),
				HostIP:        pick(random, append(slices.DeleteFunc(slices.Clone(hostAddresses), near), family.Any())...),
				ContainerPort: pick(random, 80, first),
			}
			if random.IntN(3) == 0 {
				mapping.Sources = []netip.Prefix{kernel.SingleIP(client)}
			}
			part.Ports.Mappings = append(part.Ports.Mappings, mapping)
		}
	}
	return part
}

func contains(prefixes []netip.Prefix, a netip.Addr) bool {
	return slices.ContainsFunc(prefixes, func(p netip.Prefix) bool { return p.Contains(a) })
}

// expect says in plain terms where a new connection goes, and whether it is masqueraded.
func expect(parts []ledger.Firewall, p packet) (to netip.AddrPort, masqueraded bool) {
	to = p.to
	for _, part := range parts {
		for _, m := range part.Ports.Mappings {
			asked, port := p.to.Addr(), p.to.Port()
			if m.Protocol != p.protocol || port < m.HostPort || port > max(m.HostPort, m.HostPortEnd) || !isLocal(asked) ||
				m.HostIP != asked && m.HostIP != kernel.FamilyOf(asked).Any() || len(m.Sources) > 0 && !contains(m.Sources, p.from) {
				continue
			}
			target := part.Ports.Targets[kernel.Pick(kernel.FamilyOf(asked), 0, 1)].Address
			to = netip.AddrPortFrom(target.Addr(), m.ContainerPort+port-m.HostPort)
			masqueraded = part.Ports.SNAT == ledger.SNATAll || part.Ports.SNAT == ledger.SNATHairpin && target.Contains(p.from)
		}
	}
	for _, part := range parts {
		for _, own := range part.Masquerade {
			local := !own.IsSingleIP() && own.Contains(to.Addr())
			masqueraded = masqueraded || own.Addr() == p.from && !local && !to.Addr().IsMulticast() && !contains(part.Exempt, to.Addr())
		}
	}
	return to, masqueraded
}

func TestRenderedRulesTranslateAsThePartsSay(t *testing.T) {
	var translated, masqueraded int
	for seed := range uint64(60) {
		random := rand.New(rand.NewPCG(seed, 0))
		var parts []ledger.Firewall
		others := slices.Clone(clients)
		for number := range 1 + random.IntN(3) {
			parts = append(parts, randomPart(random, number))
			for _, target := range parts[number].Ports.Targets {
				others = append(others, target.Address.Addr())
			}
		}
		e := newEvaluator(t, render(NewTable(nil), parts...))
		destinations := slices.Concat(hostAddresses, hostAddresses, others, []netip.Addr{addr("224.0.0.251"), addr("ff02::fb")})
		for range 300 {
			p := packet{protocol: pick(random, ledger.TCP, ledger.UDP), from: pick(random, others...)}
			if p.to = netip.AddrPortFrom(pick(random, destinations...), uint16(7999+random.IntN(31))); p.from.Is4() != p.to.Addr().Is4() {
				continue
			}
			got := e.pass(p, prerouting, forward, postrouting)
			if to, hidden := expect(parts, p); got.to != to || got.masqueraded != hidden || got.dropped {
				t.Fatalf("seed %d: %+v became %+v, want %s and masqueraded: %t", seed, p, got, to, hidden)
			}
			translated, masqueraded = translated+int(when(got.translated, 1)), masqueraded+int(when(got.masqueraded, 1))
		}
	}
	if translated < 200 || masqueraded < 200 {
		t.Errorf("only %d packets were translated and %d masqueraded, which proves little", translated, masqueraded)
	}
}

// DEL removes what a Tally says has lost its last user, and reads no other attachment's record.
func TestRemovingAPartLeavesExactlyWhatTheOthersRender(t *testing.T) {
	for seed := range uint64(30) {
		random := rand.New(rand.NewPCG(seed, 1))
		parts := []ledger.Firewall{randomPart(random, 0), randomPart(random, 1), randomPart(random, 2)}
		var tally model.Tally
		var last []model.Item
		for i, part := range parts {
			part.Driver = ledger.NFT
			last = NewTable(nil).Render(model.Rules{Owner: ownerOf(i), Firewall: part})
			tally.Join(last)
		}
		tally.Leave(last)
		if want := model.Sum(model.Unique(render(NewTable(nil), parts[:2]...))); tally.Sum != want {
			t.Fatalf("seed %d: the items that remain are not those of the other parts", seed)
		}
	}
}

func TestAnotherContainerOfANetworkAddsOnlyItsOwnElements(t *testing.T) {
	first, second := published("10.89.0.2/24", ledger.SNATHairpin), published("10.89.0.3/24", ledger.SNATHairpin)
	first.Masquerade, second.Masquerade = []netip.Prefix{prefix("10.89.0.2/24")}, []netip.Prefix{prefix("10.89.0.3/24")}
	second.Ports.Mappings[0].HostPort = 8081
	change := model.Diff(model.Unique(render(NewTable(nil), first)), render(NewTable(nil), first, second), func(model.Label) bool { return false })
	var claims []ledger.Claim
	for _, added := range change.Add {
		if e, ok := added.(element); !ok || e.owner != ownerOf(1) {
			t.Errorf("it adds %s", model.Describe(added))
		} else {
			claims = append(claims, e.Claims()...)
		}
	}
	// With the ledger lost, these elements are all that tells what the container holds.
	own := addr("10.89.0.3")
	want := []ledger.Claim{ledger.Masqueraded.Claim(own), second.Ports.Mappings[0].Claim(), ledger.Published.Claim(own)}
	if len(change.Remove) > 0 || !slices.Equal(claims, want) {
		t.Errorf("it removes %d items and claims %v, want none and %v", len(change.Remove), claims, want)
	}
}

func TestLoopbackIsOnlyForTheHost(t *testing.T) {
	part := published("10.89.0.2/24", ledger.SNATHairpin)
	part.Ports.Localnet = "br0"
	e := newEvaluator(t, render(NewTable(nil), part))
	if got := e.pass(tcpTo("127.0.0.1", "127.0.0.1:8080"), output, postrouting); got.to.String() != "10.89.0.2:80" || !got.masqueraded {
		t.Errorf("the host's own connection became %+v", got)
	}
	for _, row := range []struct {
		in, from, to string
		dropped      bool
	}{
		{"br0", "10.89.0.2", "127.0.0.53:53", true},
		{"br0", "127.0.0.2", "192.0.2.1:22", true},
		{"br0", "10.89.0.2", "192.0.2.1:22", false},
		{"uplink", "198.51.100.1", "127.0.0.1:8080", false}, // Routing refuses it, unless it is translated.
	} {
		p := tcpTo(row.from, row.to)
		p.in = row.in
		if got := e.pass(p, prerouting); got.dropped != row.dropped || got.translated {
			t.Errorf("%+v became %+v", row, got)
		}
	}
}

func TestIsolationDropsBetweenTheRightLinks(t *testing.T) {
	var parts []ledger.Firewall
	for _, one := range []ledger.Isolation{{Bridge: "a"}, {Bridge: "b"}, {Bridge: "within", Within: true}, {Bridge: "closed", Closed: true}} {
		parts = append(parts, ledger.Firewall{Isolation: &one})
	}
	e := newEvaluator(t, render(NewTable(nil), parts...))
	links := []string{"a", "b", "within", "closed", "uplink"}
	for i, in := range links {
		for j, out := range links {
			p := tcpTo("10.89.0.2", "10.89.1.2:80")
			p.in, p.out = in, out
			want := i < 3 && j < 3 && (i != j || in == "within") || (in == "closed") != (out == "closed")
			if got := e.pass(p, forward).dropped; got != want {
				t.Errorf("from %s to %s: dropped is %t", in, out, got)
			}
		}
	}
}

func TestRepliesHaveTheirUplinksMarkOnlyWhileRouted(t *testing.T) {
	const mark, theirs = 0x1045, 0x40000
	for _, driver := range []ledger.Driver{ledger.NFT, ledger.IPTablesLegacy} {
		backend := NewTable(nil)
		backend.Uplinks = []model.Uplink{{
			Links: []string{"second"}, Family: kernel.IPv4, Addresses: []netip.Addr{addr("203.0.113.1")}, Mark: mark, Yields: model.UplinkMask | 0x20000,
		}}
		backend.MarksFor, backend.CanLabel = []ledger.Driver{ledger.IPTablesLegacy}, func() bool { return true }
		part := published("10.89.0.2/24", ledger.SNATHairpin)
		part.Driver = driver
		e := newEvaluator(t, render(backend, part))
		for _, row := range []struct {
			in           string
			before, want uint32
		}{{"second", 0, mark}, {"second", theirs, theirs | mark}, {"second", 0x20000, 0x20000}, {"uplink", 0, 0}} {
			request := tcpTo("198.51.100.1", "203.0.113.1:8080")
			request.in = row.in
			// Another program has erased the connection's mark by the time of the reply.
			reply := tcpTo("10.89.0.2", "198.51.100.1:40000")
			reply.labels, reply.mark = e.pass(request, prerouting).labels, row.before
			reply.established, reply.reply, reply.translated = true, true, true
			routed := e.pass(reply, prerouting)
			if after := e.pass(routed, forward).mark; routed.mark != row.want || after != row.before {
				t.Errorf("%s, %+v: the reply is routed with the mark %#x and leaves with %#x", driver, row, routed.mark, after)
			}
		}
	}
}

func TestOpeningAcceptsOnlyContainersTraffic(t *testing.T) {
	const container, neighbour, far = "10.89.0.2", "10.89.0.3", "198.51.100.1"
	var parts []ledger.Firewall
	for _, own := range []string{container, neighbour} {
		parts = append(parts, ledger.Firewall{Forward: &ledger.Forward{Addresses: []netip.Prefix{prefix(own + "/24")}, AdminChain: model.AdminChain}})
	}
	for _, confined := range []bool{false, true} {
		shape := model.Shape{Paths: map[string]model.Path{"forward": {Chain: "forward"}}}
		if confined {
			shape.Confinement = model.Confinement{Confined: true, Tunnels: []string{"wg*"}}
		}
		e := newEvaluator(t, render(NewOpening(nil, TableID{nftables.TableFamilyINet, "filter"}, shape), parts...))
		for _, row := range []struct {
			from, to, out string
			state         packet
			want          bool
		}{
			{container, far, "uplink", packet{}, !confined},
			{container, far, "wg0", packet{}, true},
			{container, neighbour, "br0", packet{}, true},
			{container, far, "uplink", packet{established: true, reply: true}, true},
			{far, container, "br0", packet{}, false},
			{far, container, "br0", packet{translated: true}, true},
			{far, container, "br0", packet{established: true, reply: true}, true},
			{"10.89.0.4", far, "wg0", packet{}, false},
		} {
			p := row.state
			p.from, p.to, p.out = addr(row.from), netip.AddrPortFrom(addr(row.to), 80), row.out
			if accepted := e.run(addressesChain, &p); accepted != row.want {
				t.Errorf("behind a kill switch: %t; %+v: accepted is %t", confined, p, accepted)
			}
		}
	}
}

func TestAnotherDriversPartRendersNothing(t *testing.T) {
	part := published("10.89.0.2/24", ledger.SNATAll)
	part.Driver = ledger.IPTablesNFT
	if items := render(NewTable(nil), part, ledger.Firewall{}); len(items) > 0 {
		t.Errorf("got %d items, such as %s", len(items), model.Describe(items[0]))
	}
}
