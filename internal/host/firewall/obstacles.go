package firewall

import (
	"fmt"
	"slices"
	"strings"

	"github.com/google/nftables"

	"github.com/cleatnet/cleat/internal/host/firewall/nft"
)

// NativeDrops names the nftables chains that end in a drop which Cleat opens for the networks that have the firewall plugin.
// The chains of iptables are in View.IPTables.
func (v View) NativeDrops() (chains []string) {
	for _, found := range v.snapshot.openings() {
		for _, name := range found.chains {
			if _, drops := v.NFT.Tables[found.table].CatchAll(name); drops && !isFilterForward(found.table, name) {
				chains = append(chains, describeChain(found.table, name))
			}
		}
	}
	return chains
}

func describeChain(id nft.TableID, name string) string {
	return fmt.Sprintf("chain %s of nftables table %s", name, id)
}

// staysClosed reports whether a chain's drop is meant for containers too. In iptables, a drop outside the filter table counts
// as such. Besides, iptables could no longer list that table once Cleat had added to it.
func (s snapshot) staysClosed(id nft.TableID, chain string) bool {
	ofIPTables := id.Family != nftables.TableFamilyINet && chain == "FORWARD" && (id.Name == "mangle" || id.Name == "security")
	return ofIPTables || !isFilterForward(id, chain) && (isVPNTable(id) || s.limitsHost(id))
}

// limitsHost reports whether a table ends by dropping what the host itself sends, as a VPN's kill switch does.
// An accept there would let containers go where the host may not.
func (s snapshot) limitsHost(id nft.TableID) bool {
	return slices.ContainsFunc(s.nft.Output[id], func(name string) bool {
		_, drops := s.nft.Tables[id].CatchAll(name)
		return drops
	})
}

// isVPNTable recognises the kill switches that already forward everything which uses their VPN.
func isVPNTable(id nft.TableID) bool {
	return id.Family == nftables.TableFamilyINet && (id.Name == "mullvad" || id.Name == "nym")
}

// Obstacle is a chain that ends in a drop which Cleat does not open.
type Obstacle struct {
	Name string
	// OfVPN says that it lets through all that uses a VPN.
	OfVPN bool
	// LimitsHost says that it may be a kill switch, and has rules that may let containers through.
	LimitsHost bool
}

// obstacles returns all such chains, in a fixed order.
func (s snapshot) obstacles(firewalldAnswers bool) (all []Obstacle) {
	for id, names := range s.nft.Forward {
		if id == firewalldReloadTable || id == firewalldTable && firewalldAnswers || id == nft.Own || id.IsPolicy() {
			continue
		}
		for _, name := range names {
			if index, drops := s.nft.Tables[id].CatchAll(name); drops &&
				(s.owned[id] || id == firewalldTable || s.staysClosed(id, name)) {
				all = append(all, Obstacle{describeChain(id, name), isVPNTable(id), index > 0 && s.limitsHost(id)})
			}
		}
	}
	slices.SortFunc(all, func(a, b Obstacle) int { return strings.Compare(a.Name, b.Name) })
	return all
}
