package firewall

import (
	"fmt"
	"strings"

	"github.com/google/nftables"
)

// NativeDrops names the nftables chains that end in a drop which Cleat opens for those who ask. View.IPTables has the rest.
func (v View) NativeDrops() (chains []string) {
	for _, found := range v.survey.openings() {
		for _, name := range found.chains {
			ofIPTables := found.table.Family != nftables.TableFamilyINet && found.table.Name == "filter" && name == "FORWARD"
			if _, drops := v.NFT.Tables[found.table].CatchAll(name); drops && !ofIPTables {
				chains = append(chains, fmt.Sprintf("chain %s of nftables table %s", name, found.table))
			}
		}
	}
	return chains
}

// IsKillSwitch reports whether one of the Obstacles is a VPN's, which lets through all that uses the VPN.
func IsKillSwitch(obstacle string) bool {
	return strings.HasSuffix(obstacle, " table "+killSwitchTable.String())
}
