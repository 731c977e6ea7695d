package firewall

import (
	"net/netip"
	"testing"

	"pgregory.net/rapid"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/host/conntrack"
	"github.com/cleatnet/cleat/internal/ledger"
	"github.com/cleatnet/cleat/internal/testkit/proptest"
)

func TestMain(m *testing.M) { proptest.Main(m, 500) }

// The kernel's filter must never hide an entry that is stale.
func TestFiltersPassAllStaleEntries(t *testing.T) {
	host, container := netip.MustParseAddr("192.0.2.1"), netip.MustParseAddr("10.89.0.2")
	protocols, ports := rapid.SampledFrom([]ledger.Protocol{ledger.TCP, ledger.UDP}), rapid.Uint16Range(80, 82)
	rapid.Check(t, func(t *rapid.T) {
		var all portChanges
		for range rapid.IntRange(1, 3).Draw(t, "handovers") {
			first := ports.Draw(t, "port")
			mapping := ledger.Mapping{Protocol: protocols.Draw(t, "protocol"), HostIP: kernel.IPv4.Any()}.Over(first, max(first, ports.Draw(t, "last")))
			all = append(all, portChange{Mapping: mapping, Target: container, Arrived: rapid.Bool().Draw(t, "arrived")})
		}
		port, server := ports.Draw(t, "dialled"), rapid.SampledFrom([]netip.Addr{host, container}).Draw(t, "server")
		entry := conntrack.Entry{Protocol: protocols.Draw(t, "its protocol"), Dialled: netip.AddrPortFrom(host, port), Server: netip.AddrPortFrom(server, port)}
		filter := all.filters()[kernel.IPv4]
		passes := (filter.Protocol == "" || filter.Protocol == entry.Protocol && (filter.Port == 0 || filter.Port == port)) && (!filter.Translated || server != host)
		if all.stale([]netip.Addr{host})(entry) && !passes {
			t.Fatalf("%+v hides %+v", filter, entry)
		}
	})
}

// A cleaner that comes late must not cut the connections of a new container with the same port and address.
func TestEntriesOfAMappingInForceAreSpared(t *testing.T) {
	book := &ledger.Ledger{StateDir: t.TempDir(), RunDir: t.TempDir()}
	host, address := netip.MustParseAddr("192.0.2.1"), netip.MustParsePrefix("10.89.0.2/24")
	part := ledger.Firewall{Driver: ledger.NFT, Ports: &ledger.Ports{
		Targets:  []ledger.Target{{Address: address}},
		Mappings: []ledger.Mapping{{Protocol: ledger.TCP, HostIP: kernel.IPv4.Any(), HostPort: 8080, ContainerPort: 80}},
	}}
	spared := func(port uint16) bool {
		return inForce(book, []netip.Addr{host})(conntrack.Entry{
			Protocol: ledger.TCP, Dialled: netip.AddrPortFrom(host, port), Server: netip.AddrPortFrom(address.Addr(), 80),
		})
	}
	record := &ledger.Record{Key: ledger.Key{Network: "web", ContainerID: "heir", IfName: "eth0"}, Steps: []ledger.Step{{Parts: ledger.Parts{Firewall: &part}}}}
	if err := book.Save(record); err != nil {
		t.Fatal(err)
	}
	if spared(8080) {
		t.Error("an entry is spared for a record that holds no claim")
	}
	for _, claim := range claimsOf(record.Tag(), part) {
		if err := book.SetHolders(claim, []ledger.Tag{record.Tag()}); err != nil {
			t.Fatal(err)
		}
	}
	if !spared(8080) || spared(8081) {
		t.Errorf("spared: %t for the heir's port, and %t for another", spared(8080), spared(8081))
	}
}
