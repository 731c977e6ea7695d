package migrate

import (
	"encoding/json"
	"errors"
	"os"
	"path/filepath"
	"slices"

	"github.com/google/nftables"

	"github.com/cleatnet/cleat/internal/host/firewall"
	"github.com/cleatnet/cleat/internal/host/firewall/iptables"
	"github.com/cleatnet/cleat/internal/host/firewall/nft"
	"github.com/cleatnet/cleat/internal/ledger"
)

var (
	flannelChains = map[string]string{"nat": "FLANNEL-POSTRTG", "filter": "FLANNEL-FWD"}
	flannelTables = []nft.TableID{
		{Family: nftables.TableFamilyIPv4, Name: "flannel-ipv4"}, {Family: nftables.TableFamilyIPv6, Name: "flannel-ipv6"},
	}
)

func hasFlannelChains(place firewall.IPTables) bool {
	return place.NAT[flannelChains["nat"]] != nil || place.Filter[flannelChains["filter"]] != nil
}

// HasFlannelRules reports whether flanneld has rules here.
func HasFlannelRules(view firewall.View) bool {
	return slices.ContainsFunc(view.IPTables, hasFlannelChains) ||
		slices.ContainsFunc(flannelTables, func(id nft.TableID) bool { return view.NFT.Tables[id] != nil })
}

// RemoveFlannelRules removes the rules that outlive flanneld, and says where they were.
func RemoveFlannelRules(view firewall.View) (places []string, err error) {
	for _, id := range flannelTables {
		if view.NFT.Tables[id] != nil {
			places, err = append(places, "nftables table "+id.String()), errors.Join(err, view.Conn.DeleteTable(id))
		}
	}
	for _, place := range view.IPTables {
		if len(place.NAT.Rules("POSTROUTING"))+len(place.Filter.Rules("FORWARD")) == 0 && !hasFlannelChains(place) {
			continue
		}
		tool, toolErr := iptables.FindTool(place.Driver, place.Family)
		var saved iptables.Saved
		if toolErr == nil {
			saved, toolErr = tool.Save()
		}
		if script := flannelRemoval(saved); len(script) > 0 {
			places, err = append(places, place.String()), errors.Join(err, tool.Restore(script))
		} else if hasFlannelChains(place) {
			err = errors.Join(err, toolErr)
		}
	}
	return places, err
}

// flannelRemoval returns the script that removes flanneld's rules. Releases that had no chains of their own are
// recognised by their rules' comments.
func flannelRemoval(saved iptables.Saved) iptables.Script {
	script := iptables.Script{}
	for table, own := range flannelChains {
		for name, chain := range saved[table] {
			for _, line := range chain.Rules {
				if comment := line.Option("--comment"); name != own &&
					(line.Target() == own || comment == "flanneld masq" || comment == "flanneld forward") {
					script.Add(table, "-D", name, line.Text)
				}
			}
		}
		if saved[table][own] != nil {
			script.Add(table, "-F", own)
			script.Add(table, "-X", own)
		}
	}
	return script
}

// FlannelDataDir is where Flannel's plugin saves each pod's configuration for its DEL.
const FlannelDataDir = "/var/lib/cni/flannel"

// ForgetFlannelPod removes the attachment's file from FlannelDataDir, unless it is that of another network.
func ForgetFlannelPod(key ledger.Key) {
	var saved struct{ Name string }
	path := filepath.Join(FlannelDataDir, filepath.Base(key.ContainerID))
	if text, _ := os.ReadFile(path); json.Unmarshal(text, &saved) == nil && saved.Name == key.Network {
		_ = os.Remove(path) // A file that stays does no harm.
	}
}

// FlanneldRuns reports whether a process of that name is in the caller's network namespace.
func FlanneldRuns() bool { return runsHere(func(p process) bool { return p.name == "flanneld" }) }
