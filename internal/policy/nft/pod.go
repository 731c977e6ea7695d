package nft

import (
	"github.com/google/nftables"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/host/firewall/nft/stmt"
	"github.com/cleatnet/cleat/internal/host/firewall/ruleset"
	"github.com/cleatnet/cleat/internal/policy"
)

// PodCompiler makes the table inside one pod, which has the policies of the pod's interfaces on secondary networks. Most such
// interfaces have no end on the host. The table knows an interface only by its name, so it can be there before the interface is.
// A new PodCompiler assumes that there is no table.
type PodCompiler struct {
	settings policy.Settings
	started  bool
	objects  objects
	rules    interfaceRules
}

// NewPodCompiler returns a PodCompiler for a table with these settings.
func NewPodCompiler(settings policy.Settings) *PodCompiler {
	return &PodCompiler{settings: settings, objects: newObjects()}
}

var insidePod = lookup{name: "interface", inside: true}

// Compile returns the change that makes the table match the cluster, for the pod that has these interfaces.
func (c *PodCompiler) Compile(cluster *policy.Cluster, interfaces []policy.Interface) (change ruleset.Change) {
	change.Replace, c.started = !c.started, true
	// These rules also make the kernel track the pod's connections, so a first policy finds out who has opened each.
	now := interfaceRules{uses: []*object{fixedObject("pod", c.settings, (*fixedRules).inPod)}}
	for _, i := range interfaces {
		link := stmt.LinkName(i.Name)
		for _, d := range policy.Directions {
			selection := cluster.Resolved(i, d)
			if s, enforced := (side{direction: d}), selection.Enforced(); enforced.CanDeny(d) {
				now.lead(insidePod, s, chainOf(enforced, s), link)
			}
			if s := (side{direction: d, trial: true}); selection.HasTrial() {
				now.lead(insidePod, s, chainOf(selection, s), link)
			}
		}
		for _, gateway := range i.Gateways {
			now.add(gatewaysSet(kernel.FamilyOf(gateway)), nil, link, gateway.AsSlice())
		}
	}
	c.rules.replace(now, c.objects, &change)()
	return change
}

// inPod filters as packets enter and leave, so it also covers those that the pod routes. Both hooks see the addresses that the
// pod's own NAT has not changed yet.
func (f *fixedRules) inPod() {
	const afterConntrack = -190
	lookups := []lookup{insidePod}
	var fromNode []stmt.Clause
	for _, family := range kernel.Families {
		gateways := f.set(gatewaysSet(family), nftables.TypeIFName, addressType(family))
		fromNode = append(fromNode, rule(stmt.IsFamily(family), stmt.MemberOf(gateways, stmt.InputLink, stmt.Source(family)),
			stmt.Accept))
	}
	var sides []side
	for place, trial := range []bool{false, true} {
		in, out := side{direction: policy.Ingress, trial: trial}, side{direction: policy.Egress, trial: trial}
		later := nftables.ChainPriority(place)
		f.hooked(named(in.reason()), nftables.ChainHookPrerouting, afterConntrack+later,
			f.dispatchByLink(in, lookups, fromNode...)...)
		f.hooked(named(out.reason()), nftables.ChainHookPostrouting, hookPriority+later, f.dispatchByLink(out, lookups)...)
		sides = append(sides, in, out)
	}
	f.declareLookups(lookups, sides...)
	f.denials(sides...)
}
