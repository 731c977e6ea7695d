package policy

import (
	"maps"
	"net"
	"net/netip"
	"slices"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/host/firewall/nft/stmt"
	"github.com/cleatnet/cleat/internal/host/firewall/ruleset"
)

// linkLocalOf returns the address that the kernel makes from a MAC address.
func linkLocalOf(mac net.HardwareAddr) netip.Addr {
	return netip.AddrFrom16([16]byte{0xfe, 0x80, 8: mac[0] ^ 2, mac[1], mac[2], 0xff, 0xfe, mac[3], mac[4], mac[5]})
}

// sourceFilter is the elements and chains that keep each pod's link to the pod's own addresses.
type sourceFilter struct {
	elements map[ruleset.Element]bool
	// targets has the addresses that each chain lets a pod answer for.
	targets map[ruleset.Name][]netip.Addr
}

func (g sourceFilter) add(set ruleset.Name, fields ...[]byte) {
	key := fields[0]
	if len(fields) > 1 {
		key = stmt.Concat(fields...)
	}
	g.elements[ruleset.Element{Set: set, Key: ruleset.Key(key)}] = true
}

// updateSourceFilter adds to the change what updates the source filter, and the other sets of this node's own addresses.
func (c *Compiler) updateSourceFilter(cluster *Cluster, change *ruleset.Change) {
	now := sourceFilter{make(map[ruleset.Element]bool, len(c.sourceFilter.elements)), map[ruleset.Name][]netip.Addr{}}
	addresses := func(set func(kernel.Family) ruleset.Name, all []netip.Addr) {
		for _, addr := range all {
			if family := kernel.FamilyOf(addr); slices.Contains(c.settings.Families, family) {
				now.add(set(family), addr.AsSlice())
			}
		}
	}
	addresses(attachedSet, slices.Collect(maps.Keys(cluster.attached)))
	for _, d := range directions {
		r := cluster.reused(d)
		addresses(d.reusedSet, r.addresses)
		addresses(d.trustingSet, r.trusting)
	}
	links := cluster.links()
	owners := macOwners(links)
	for _, l := range links {
		if !l.Bridged || c.settings.Bridges {
			now.addLink(cluster, l, owners)
		}
	}

	for element := range c.sourceFilter.elements {
		if !now.elements[element] {
			change.RemoveElements = append(change.RemoveElements, element)
		}
	}
	for element := range now.elements {
		if !c.sourceFilter.elements[element] {
			change.AddElements = append(change.AddElements, element)
		}
	}
	for name := range c.sourceFilter.targets {
		if now.targets[name] == nil {
			change.RemoveChains = append(change.RemoveChains, name)
		}
	}
	for name, own := range now.targets {
		if c.sourceFilter.targets[name] == nil {
			change.AddChains = append(change.AddChains, c.settings.targets(own))
		}
	}
	c.sourceFilter = now
}

func (g sourceFilter) addLink(cluster *Cluster, l *local, macOwners map[string]*local) {
	link := stmt.LinkName(l.Link)
	g.add(linksSet(l.Bridged), link)
	var own []netip.Addr
	isolated := len(cluster.isolating(l.pod, Ingress)) > 0
	for _, addr := range cluster.sourcesOf(l) {
		if g.add(sourcesSet(l.Bridged, kernel.FamilyOf(addr)), link, addr.AsSlice()); addr.Is6() {
			own = append(own, addr)
		}
		isolating, _ := cluster.selecting(cluster.at(addr), Ingress)
		isolated = isolated || len(isolating) > 0
	}
	if !l.Bridged {
		return
	} else if isolated {
		g.add(isolatedPorts, link)
	}
	chain := noTargets
	for _, mac := range l.MACs {
		if macOwners[string(mac)] != l {
			continue
		}
		g.add(podMACs, mac)
		g.add(portMACs, link, mac)
		if len(own) > 0 {
			own = append(own, linkLocalOf(mac))
			g.add(linkLocals, link, linkLocalOf(mac).AsSlice())
		}
	}
	if len(own) > 0 {
		chain = targetsChain(own)
		g.targets[chain] = own
	}
	g.elements[ruleset.Element{Set: portTargets, Key: ruleset.Key(link), Chain: chain.Text}] = true
}

func targetsChain(own []netip.Addr) ruleset.Name { return onBridgeNamed("targets_" + hashed(own)) }
