package firewall

import (
	"net/netip"
	"testing"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/host/firewall/iptables"
	"github.com/cleatnet/cleat/internal/host/firewall/model"
	"github.com/cleatnet/cleat/internal/host/firewall/nft"
	"github.com/cleatnet/cleat/internal/ledger"
)

// After an upgrade the cache still counts the items that the last release made, and DEL
// removes what this one renders. Whoever changes these sums must raise the constant rendering too.
func TestPartsRenderAsInEarlierReleases(t *testing.T) {
	addresses := []netip.Prefix{netip.MustParsePrefix("10.89.0.2/24"), netip.MustParsePrefix("fd89::2/128")}
	part := ledger.Firewall{
		Masquerade: addresses,
		Ports: &ledger.Ports{
			Targets: []ledger.Target{{Address: addresses[0], Conditions: []string{"-d", "192.0.2.1"}}, {Address: addresses[1]}},
			SNAT:    ledger.SNATHairpin, MarkBit: 13, Localnet: "br0",
		},
		Forward:   &ledger.Forward{Addresses: addresses, AdminChain: model.AdminChain},
		Isolation: &ledger.Isolation{Bridge: "br0", Families: kernel.Families},
	}
	for _, host := range []string{"0.0.0.0", "192.0.2.1", "::", "2001:db8::1"} {
		part.Ports.Mappings = append(part.Ports.Mappings, ledger.Mapping{Protocol: ledger.TCP, HostIP: netip.MustParseAddr(host), HostPort: 8080, ContainerPort: 80})
	}
	for _, row := range []struct {
		driver  ledger.Driver
		backend model.Backend
		want    uint64
	}{
		{ledger.NFT, nft.NewTable(nil), 0x39a32713a599a3e3},
		{ledger.IPTablesLegacy, &iptables.Backend{Driver: ledger.IPTablesLegacy, Family: kernel.IPv4}, 0x1e079bc76eafa7ab},
		{ledger.IPTablesNFT, &iptables.Backend{Driver: ledger.IPTablesNFT, Family: kernel.IPv6}, 0xa6e6032f56036cdf},
	} {
		part.Driver = row.driver
		if got := model.Sum(model.Unique(row.backend.Render(model.Rules{Owner: "0123456789abcdef0123", Firewall: part}))); got != row.want {
			t.Errorf("%s: the items sum to %#x, want %#x", row.driver, got, row.want)
		}
	}
}
