package migrate

import (
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"github.com/cleatnet/cleat/internal/host/firewall"
	"github.com/cleatnet/cleat/internal/host/firewall/iptables"
	"github.com/cleatnet/cleat/internal/host/firewall/model"
	"github.com/cleatnet/cleat/internal/ledger"
)

const (
	hostportChain = "CNI-HOSTPORT-DNAT"
	forwardChain  = "CNI-FORWARD"
	// A container's chain has a prefix, and as much of a hash as iptables has room for.
	chainNameLength = 28
)

var chainKinds = map[string]Kind{"CNI-": Masquerade, "CNI-DN-": Ports, "CNI-SN-": Ports}

// containerChain recognises a chain that a reference plugin has made for one container. kind is empty for any other.
func containerChain(name string) (kind Kind, owner string) {
	cut := strings.LastIndexByte(name, '-') + 1
	kind, digits := chainKinds[name[:cut]], name[cut:]
	if kind == "" || len(name) != chainNameLength || strings.Trim(digits, "0123456789abcdef") != "" {
		return "", ""
	}
	return kind, digits[:ownerDigits]
}

// ReachesPorts reports whether arriving packets still get to the reference portmap plugin's rules in a Leftover's Where.
func ReachesPorts(view firewall.View, where string) bool {
	return !slices.ContainsFunc(view.IPTables, func(place firewall.IPTables) bool {
		return place.String() == where &&
			!slices.ContainsFunc(place.NAT.Rules("PREROUTING"), func(rule model.Rule) bool { return rule.Verdict == hostportChain })
	})
}

func worthListing(place firewall.IPTables, query Query) bool {
	var names []string
	if query.Key != nil {
		names = Names(*query.Key)
	}
	for name := range place.NAT {
		if kind, owner := containerChain(name); kind != "" && query.wants(kind) && (query.Key == nil || slices.Contains(names, owner)) {
			return true
		}
	}
	return query.wants(Forwarding) &&
		slices.ContainsFunc(place.Filter.Rules(forwardChain), func(rule model.Rule) bool { return rule.Verdict == model.Accept })
}

func findInIPTables(view firewall.View, query Query) (found []Leftover, err error) {
	for _, place := range view.IPTables {
		if !worthListing(place, query) {
			continue
		}
		tool, placeErr := iptables.FindTool(place.Driver, place.Family)
		var saved iptables.Saved
		if placeErr == nil {
			saved, placeErr = tool.Save()
		}
		if placeErr != nil {
			err = errors.Join(err, fmt.Errorf("list the reference plugins' rules in %s: %w", place, placeErr))
			continue
		}
		found = slices.Concat(found, chains(place, tool, saved["nat"]), accepts(place, tool, saved["filter"][forwardChain]))
	}
	return found, err
}

// chains returns a leftover for each container's chain, together with the jumps to it.
func chains(place firewall.IPTables, tool iptables.Tool, nat map[string]*iptables.SavedChain) (found []Leftover) {
	type jump struct {
		from string
		iptables.Line
	}
	jumps := map[string][]jump{}
	for name, chain := range nat {
		for _, line := range chain.Rules {
			jumps[line.Target()] = append(jumps[line.Target()], jump{name, line})
		}
	}
	for _, name := range slices.Sorted(maps.Keys(nat)) {
		kind, owner := containerChain(name)
		if kind == "" {
			continue
		}
		leftover, script := Leftover{Kind: kind, Where: place.String(), Name: "chain " + name, Owner: owner}, iptables.Script{}
		for _, jump := range jumps[name] {
			script.Add("nat", "-D", jump.from, jump.Text)
			leftover.Things = append(leftover.Things, "-t nat -A "+jump.from+" "+jump.Text)
			_, _ = fmt.Sscanf(strings.TrimPrefix(jump.Option("--comment"), "dnat "), "name: %q id: %q",
				&leftover.Network, &leftover.ContainerID)
			if kind == Masquerade {
				leftover.addAddress(single(jump.Option("-s")))
			}
		}
		for _, line := range nat[name].Rules {
			leftover.Things = append(leftover.Things, "-t nat -A "+name+" "+line.Text)
			to, err := netip.ParseAddrPort(line.Option("--to-destination"))
			port, portErr := strconv.ParseUint(line.Option("--dport"), 10, 16)
			if err == nil && len(jumps[name]) == 0 {
				leftover.addAddress(to.Addr()) // No packet gets here, so it holds no port.
			} else if err == nil && portErr == nil {
				mapping := ledger.Mapping{
					Protocol: ledger.Protocol(line.Option("-p")), HostIP: place.Family.Any(), HostPort: uint16(port),
				}
				if hostIP := single(line.Option("-d")); hostIP.IsValid() {
					mapping.HostIP = hostIP
				}
				leftover.addMapping(mapping, to)
			}
		}
		script.Add("nat", "-F", name)
		script.Add("nat", "-X", name)
		leftover.removal = removal{tool: tool, script: script}
		found = append(found, leftover)
	}
	return found
}

// accepts returns a leftover for each address that the reference firewall plugin accepts. Those rules name no
// container.
func accepts(place firewall.IPTables, tool iptables.Tool, forward *iptables.SavedChain) (found []Leftover) {
	if forward == nil {
		return nil
	}
	lines := map[netip.Addr][]iptables.Line{}
	for _, line := range forward.Rules {
		if addr := single(line.Option("-s") + line.Option("-d")); addr.IsValid() && line.Target() == model.Accept {
			lines[addr] = append(lines[addr], line)
		}
	}
	for _, addr := range slices.SortedFunc(maps.Keys(lines), netip.Addr.Compare) {
		script := iptables.Script{}
		leftover := Leftover{
			Kind: Forwarding, Where: place.String(), Name: "accepts for " + addr.String(), Addresses: []netip.Addr{addr},
			removal: removal{tool: tool, script: script},
		}
		for _, line := range lines[addr] {
			script.Add("filter", "-D", forwardChain, line.Text)
			leftover.Things = append(leftover.Things, "-t filter -A "+forwardChain+" "+line.Text)
		}
		found = append(found, leftover)
	}
	return found
}

// single returns the address of a prefix that holds just one.
func single(text string) netip.Addr {
	if prefix, err := netip.ParsePrefix(text); err == nil && prefix.IsSingleIP() {
		return prefix.Addr()
	}
	return netip.Addr{}
}
