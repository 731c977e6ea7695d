package migrate

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strconv"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/host/firewall"
	"github.com/cleatnet/cleat/internal/host/firewall/iptables"
	"github.com/cleatnet/cleat/internal/host/firewall/model"
	"github.com/cleatnet/cleat/internal/ledger"
)

const ownPortsChain = model.OwnPrefix + "PORTS"

// Shadowed reports whether Cleat has published ports in iptables, which could come before the reference portmap
// plugin's.
func Shadowed(view firewall.View) bool {
	return slices.ContainsFunc(view.IPTables, func(place firewall.IPTables) bool { return place.NAT[ownPortsChain] != nil })
}

// GiveWay puts the reference portmap plugin's chain ahead of Cleat's in iptables, so that no mapping which Cleat
// leaves behind hides one of that plugin's.
func GiveWay(view firewall.View) (err error) {
	for _, place := range view.IPTables {
		if place.NAT[ownPortsChain] == nil {
			continue
		}
		script := iptables.Script{}
		if place.NAT[hostportChain] == nil {
			script.Add("nat", "-N", hostportChain)
		}
		for _, hook := range []string{"PREROUTING", "OUTPUT"} {
			index := func(target string) int {
				return slices.IndexFunc(place.NAT.Rules(hook), func(rule model.Rule) bool { return rule.Verdict == target })
			}
			// The jump is spelt as portmap spells it, so that portmap adds no second one.
			jump := "-m addrtype --dst-type LOCAL -j " + hostportChain
			if index(hostportChain) > index(ownPortsChain) && index(ownPortsChain) >= 0 {
				script.Add("nat", "-D", hook, jump)
			} else if index(hostportChain) >= 0 {
				continue
			}
			script.Add("nat", "-I", hook, strconv.Itoa(max(index(ownPortsChain), 0)+1), jump)
		}
		tool, placeErr := iptables.FindTool(place.Driver, place.Family)
		if placeErr == nil && len(script) > 0 {
			placeErr = tool.Restore(script)
		}
		err = errors.Join(err, placeErr)
	}
	return err
}

// HandOver adds the reference bridge plugin's own masquerade rules for these attachments, since that plugin's DEL
// fails where it does not find their chain.
func HandOver(records []*ledger.Record) (err error) {
	for _, family := range kernel.Families {
		// With no iptables, the reference plugin looks for no chain.
		if tool, toolErr := iptables.PlainTool(family); toolErr == nil {
			err = errors.Join(err, addMasqueradeChains(tool, family, records))
		}
	}
	return err
}

func addMasqueradeChains(tool iptables.Tool, family kernel.Family, records []*ledger.Record) error {
	saved, err := tool.Save()
	if err != nil {
		return err
	}
	script, made := iptables.Script{}, map[string]bool{}
	for _, record := range records {
		name := "CNI-" + hash(record.Network+record.ContainerID, chainNameLength-len("CNI-"))
		comment := fmt.Sprintf("-m comment --comment %q",
			fmt.Sprintf("%.255s", fmt.Sprintf("name: %q id: %q", record.Network, record.ContainerID)))
		for _, address := range Masqueraded(record) {
			if kernel.FamilyOf(address.Addr()) != family || saved["nat"][name] != nil {
				continue
			}
			if !made[name] {
				script.Add("nat", "-N", name)
				script.Add("nat", "-A", name, "! -d", family.Multicast().String(), comment, "-j MASQUERADE")
				made[name] = true
			}
			for _, exempt := range append(kernel.OfFamily(bridgeRules(record).Exempt, family), address.Masked()) {
				script.Add("nat", "-I", name, "-d", exempt.String(), comment, "-j ACCEPT")
			}
			script.Add("nat", "-A POSTROUTING -s", address.Addr().String(), comment, "-j", name)
		}
	}
	if len(script) == 0 {
		return nil
	}
	return tool.Restore(script)
}

// Masqueraded returns the addresses that the bridge plugin masquerades for an attachment.
func Masqueraded(record *ledger.Record) []netip.Prefix { return bridgeRules(record).Masquerade }

func bridgeRules(record *ledger.Record) ledger.Firewall {
	for _, step := range record.Steps {
		if step.Plugin == "bridge" && step.Firewall != nil {
			return *step.Firewall
		}
	}
	return ledger.Firewall{}
}
