package migrate

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/google/nftables"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/host/firewall"
	"github.com/cleatnet/cleat/internal/host/firewall/nft"
	"github.com/cleatnet/cleat/internal/ledger"
)

// nftForms has the reference plugins' tables. In each, a container's rules share
// a comment. read fills in what a rule says, and leaves Owner empty if it is no container's.
var nftForms = []struct {
	kind  Kind
	table nft.TableID
	read  func(*Leftover, nft.ForeignRule)
}{
	{Ports, nft.TableID{Family: nftables.TableFamilyIPv4, Name: "cni_hostport"}, readHostport},
	{Ports, nft.TableID{Family: nftables.TableFamilyIPv6, Name: "cni_hostport"}, readHostport},
	{Masquerade, nft.TableID{Family: nftables.TableFamilyINet, Name: "cni_plugins_masquerade"}, readMasquerade},
	{SpoofCheck, nft.TableID{Family: nftables.TableFamilyBridge, Name: "nat"}, readSpoofCheck},
}

func readHostport(l *Leftover, rule nft.ForeignRule) {
	if !slices.Contains([]string{"hostports", "hostip_hostports", "masquerading"}, rule.Chain) {
		return
	}
	l.ContainerID, l.Owner = rule.Comment, ContainerName(rule.Comment)
	if to := rule.To.Addr(); to.IsValid() {
		l.addMapping(ledger.Mapping{
			Protocol: rule.Protocol, HostIP: cmp.Or(rule.Destination, kernel.FamilyOf(to).Any()), HostPort: rule.Port,
		}, rule.To)
	} else {
		l.addAddress(rule.Destination)
	}
}

func readMasquerade(l *Leftover, rule nft.ForeignRule) {
	tag, rest, _ := strings.Cut(rule.Comment, ", net: ")
	if rule.Chain != "masq_checks" {
		return
	}
	l.Network, rest, _ = strings.Cut(rest, ", if: ")
	_, l.ContainerID, _ = strings.Cut(rest, ", id: ")
	l.Owner = tag
	l.addAddress(rule.Source)
}

const spoofChainPrefix = "cni-br-iface-"

func readSpoofCheck(l *Leftover, rule nft.ForeignRule) {
	if owner, ok := strings.CutPrefix(rule.Comment, "macspoofchk-"); ok {
		cut := max(strings.LastIndexByte(owner, '-'), 0)
		l.ContainerID, l.Link = owner[:cut], cmp.Or(l.Link, rule.InputLink)
		l.Owner = interfaceName(owner[:cut], strings.TrimPrefix(owner[cut:], "-"))
	}
}

func findInNFT(view firewall.View, query Query) (found []Leftover, err error) {
	for _, form := range nftForms {
		if view.NFT.Tables[form.table] == nil || !query.wants(form.kind) {
			continue
		}
		rules, listErr := view.Conn.Rules(form.table)
		err = errors.Join(err, listErr)
		byComment := map[string][]nft.ForeignRule{}
		for _, rule := range rules {
			byComment[rule.Comment] = append(byComment[rule.Comment], rule)
		}
		delete(byComment, "")
		for _, comment := range slices.Sorted(maps.Keys(byComment)) {
			leftover := Leftover{
				Kind: form.kind, Where: "nftables table " + form.table.String(), Name: fmt.Sprintf("rules commented %q", comment),
			}
			var chains []string
			for _, rule := range byComment[comment] {
				form.read(&leftover, rule)
				leftover.Things = append(leftover.Things, fmt.Sprintf("chain %s, handle %d", rule.Chain, rule.Handle))
				if strings.HasPrefix(rule.Chain, spoofChainPrefix) && !slices.Contains(chains, rule.Chain) {
					chains = append(chains, rule.Chain)
				}
			}
			leftover.removal = removal{table: form.table, rules: byComment[comment], chains: chains}
			if leftover.Owner != "" {
				found = append(found, leftover)
			}
		}
	}
	return found, err
}
