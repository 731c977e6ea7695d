package nft

import (
	"slices"

	"github.com/google/nftables"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/host/firewall/nft/stmt"
	"github.com/cleatnet/cleat/internal/host/firewall/ruleset"
	"github.com/cleatnet/cleat/internal/policy"
)

// A pod with NET_ADMIN can remove the table inside it. So where a secondary interface is a veth, the host enforces its policies
// too, and checks its source addresses. Audit mode and trials only report, which the pod's table does already.

// A routed veth is known by its name. The host's hooks see only the bridge of any other, so that is known by its address
// there, or by its MAC address in a family with no IPAM.
var routedVeth = lookup{name: "veth"}

func bridgedVeth(family kernel.Family) lookup {
	return lookup{name: "bridged" + digit(family), family: family}
}

func bridgedMAC(family kernel.Family) lookup {
	return lookup{name: "mac" + digit(family), family: family, byMAC: true}
}

// updateVeths adds to a change what updates the host's rules for secondary interfaces. See interfaceRules.replace for release.
func (c *Compiler) updateVeths(cluster *policy.Cluster, change *ruleset.Change) (release func()) {
	var now interfaceRules
	veths := slices.DeleteFunc(slices.Clone(cluster.Interfaces()), func(i policy.Interface) bool {
		return !c.settings.Secondary || i.HostLink == "" || len(i.Bridges) > 0 && !c.settings.Bridges
	})
	hooks, claims := fixedObject("veths", c.settings, (*fixedRules).besideVeths), claimsOf(veths)
	for _, i := range veths {
		if i.Separate {
			now.separate(i, c.settings)
		}
		if cluster.Guarded(i) {
			now.filterSources(i, claims, c.settings)
		}
		for _, d := range policy.Directions {
			enforced, s := cluster.Resolved(i, d).Enforced(), side{direction: d}
			if c.settings.Audit || !enforced.CanDeny(d) {
				continue
			}
			chain := chainOf(enforced, s)
			if now.uses = append(now.uses, hooks); len(i.Bridges) == 0 {
				now.lead(routedVeth, s, chain, stmt.LinkName(i.HostLink))
			}
			if now.leadBridged(i, claims, s, chain); d == policy.Egress && len(i.Bridges) > 0 {
				now.confine(i, claims, c.settings)
			}
		}
	}
	return c.veths.replace(now, c.objects, change)
}

// leadBridged leads a bridged interface's packets to its policies.
func (r *interfaceRules) leadBridged(i policy.Interface, all claims, s side, chain *object) {
	for _, bridge := range i.Bridges {
		for _, addr := range i.Addresses {
			if all.identifies(i, bridge, addr.AsSlice()) {
				r.lead(bridgedVeth(kernel.FamilyOf(addr)), s, chain, stmt.LinkName(bridge), addr.AsSlice())
			}
		}
		for _, family := range all.knownByMAC(i) {
			for _, mac := range i.MACs {
				if all[claim{bridge, string(mac)}][0].HostLink == i.HostLink {
					r.lead(bridgedMAC(family), s, chain, stmt.LinkName(bridge), mac)
				}
			}
		}
	}
}

// besideVeths leads the packets of secondary veths to their policies. The output hook of IPVS does not say by which link a packet
// has come, so the input hook checks a pod's packets before IPVS can take them.
func (f *fixedRules) besideVeths() {
	lookups := []lookup{routedVeth, bridgedVeth(kernel.IPv4), bridgedVeth(kernel.IPv6), bridgedMAC(kernel.IPv4),
		bridgedMAC(kernel.IPv6)}
	egress, ingress := side{direction: policy.Egress}, side{direction: policy.Ingress}
	f.declareLookups(lookups, egress, ingress)
	f.hooked(named("veths_forward_egress"), nftables.ChainHookForward, hookPriority, f.dispatchByLink(egress, lookups)...)
	f.hooked(named("veths_forward_ingress"), nftables.ChainHookForward, hookPriority+1, f.dispatchByLink(ingress, lookups)...)
	f.hooked(named("veths_input"), nftables.ChainHookInput, hookPriority, f.dispatchByLink(egress, lookups)...)
	f.hooked(named("veths_output"), nftables.ChainHookOutput, hookPriority, f.dispatchByLink(ingress, lookups, f.fromHost()...)...)
}
