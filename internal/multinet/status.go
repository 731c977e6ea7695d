package multinet

import (
	"cmp"
	"encoding/json"
	"net/netip"
	"os"
	"slices"

	spec "github.com/containernetworking/cni/pkg/types"

	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/kernel"
	"github.com/cleatnet/cleat/internal/ledger"
)

// Exit is the way out of a pod for one family.
type Exit struct {
	// Member is an index.
	Member  int
	Gateway netip.Addr
}

func isDefault(route cni.Route, family kernel.Family) bool {
	return route.Dst.Bits() == 0 && kernel.FamilyOf(route.Dst.Addr()) == family && route.Table == nil
}

// gatewayOf returns a result's own, if it has one in the family.
func gatewayOf(result *cni.Result, family kernel.Family) (gateway netip.Addr) {
	if result == nil {
		return gateway
	}
	for _, route := range result.Routes {
		if isDefault(route, family) && !route.Gateway.IsUnspecified() {
			gateway = cmp.Or(gateway, route.Gateway)
		}
	}
	for _, ip := range result.IPs {
		if kernel.FamilyOf(ip.Address.Addr()) == family {
			gateway = cmp.Or(gateway, ip.Gateway)
		}
	}
	return gateway
}

// Exits returns those that default-route asks for. An empty list asks for the member's own gateways.
func Exits(members []ledger.Member) (exits []Exit, _ error) {
	for i, member := range members {
		var wish Wish
		if json.Unmarshal(member.Wish, &wish) != nil || wish.DefaultRoute == nil {
			continue
		}
		gateways, _ := wish.gateways() // It has been validated.
		if len(gateways) == 0 {
			gateways = slices.DeleteFunc([]netip.Addr{gatewayOf(member.Result, kernel.IPv4), gatewayOf(member.Result, kernel.IPv6)}, func(a netip.Addr) bool { return !a.IsValid() })
		}
		if len(gateways) == 0 && member.Result != nil {
			return nil, cni.InvalidConfig.Errorf("annotation %s: default-route: %s has no gateway of its own; name one", NetworksAnnotation, member.Name)
		}
		for _, gateway := range gateways {
			if at := slices.IndexFunc(exits, func(e Exit) bool { return e.Gateway.Is4() == gateway.Is4() }); at >= 0 {
				return nil, cni.InvalidConfig.Errorf("annotation %s: default-route: both %s and %s ask for that of %s; keep one",
					NetworksAnnotation, members[exits[at].Member].Name, member.Name, kernel.FamilyOf(gateway))
			}
			exits = append(exits, Exit{i, gateway})
		}
	}
	return exits, nil
}

// Restored adds to exits the way out that the pod had at first, for each family that has lost its exit.
func Restored(members []ledger.Member, exits, lost []Exit) []Exit {
	for _, old := range lost {
		family := kernel.FamilyOf(old.Gateway)
		first := slices.IndexFunc(members, func(m ledger.Member) bool {
			return m.Result != nil && slices.ContainsFunc(m.Result.Routes, func(r cni.Route) bool { return isDefault(r, family) })
		})
		if first < 0 || slices.ContainsFunc(exits, func(e Exit) bool { return e.Gateway.Is4() == old.Gateway.Is4() }) {
			continue
		} else if gateway := gatewayOf(members[first].Result, family); gateway.IsValid() {
			exits = append(exits, Exit{first, gateway})
		}
	}
	return exits
}

// Results returns each member's result, with the default routes as the exits leave them.
func Results(members []ledger.Member, exits []Exit) []cni.Result {
	results := make([]cni.Result, len(members))
	for i, member := range members {
		results[i] = *cmp.Or(member.Result, new(cni.Result))
		for _, exit := range exits {
			family := kernel.FamilyOf(exit.Gateway)
			results[i].Routes = slices.DeleteFunc(slices.Clone(results[i].Routes), func(r cni.Route) bool { return isDefault(r, family) })
			if exit.Member == i {
				results[i].Routes = append(results[i].Routes, cni.Route{Dst: netip.PrefixFrom(family.Any(), 0), Gateway: exit.Gateway})
			}
		}
	}
	return results
}

type status struct {
	Name       string          `json:"name"`
	Interface  string          `json:"interface,omitempty"`
	IPs        []netip.Addr    `json:"ips,omitempty"`
	MAC        string          `json:"mac,omitempty"`
	MTU        int             `json:"mtu,omitempty"`
	Default    bool            `json:"default,omitempty"`
	DNS        spec.DNS        `json:"dns"`
	DeviceInfo json.RawMessage `json:"device-info,omitempty"`
	Gateway    []netip.Addr    `json:"gateway,omitempty"`
}

// Status returns the text of the pod's status annotation.
func Status(members []ledger.Member, results []cni.Result) string {
	all := []status{}
	for i, member := range members {
		if member.Name != "" {
			all = append(all, statusOf(member, results[i])...)
		}
	}
	// The default interface is the one with the name that the runtime gave.
	if len(all) > 0 {
		all[max(0, slices.IndexFunc(all, func(s status) bool { return s.Interface == members[0].IfName }))].Default = true
	}
	text, _ := json.MarshalIndent(all, "", "    ") // The devices' text has been checked.
	return string(text)
}

func statusOf(member ledger.Member, result cni.Result) (entries []status) {
	common := status{Name: member.Name, DNS: result.DNS}
	if info, _ := os.ReadFile(member.DeviceInfo); json.Valid(info) {
		common.DeviceInfo = info
	}
	for _, family := range kernel.Families {
		if gateway := gatewayOf(&result, family); gateway.IsValid() && slices.ContainsFunc(result.Routes, func(r cni.Route) bool { return isDefault(r, family) }) {
			common.Gateway = append(common.Gateway, gateway)
		}
	}
	entryOf := map[int]int{}
	for i, in := range result.Interfaces {
		if entry := common; in.Sandbox != "" {
			entry.Interface, entry.MAC, entry.MTU = in.Name, in.MAC, in.MTU
			entryOf[i], entries = len(entries), append(entries, entry)
		}
	}
	if len(entries) == 0 {
		common.Interface = member.IfName
		entries = append(entries, common)
	}
	for _, ip := range result.IPs {
		at, known := entryOf[*cmp.Or(ip.Interface, new(-1))]
		if !known {
			at = len(entries) - 1
		}
		entries[at].IPs = append(entries[at].IPs, ip.Address.Addr())
	}
	return entries
}
