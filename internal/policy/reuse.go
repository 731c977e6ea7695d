package policy

import (
	"net/netip"
	"slices"
)

// Other nodes learn a pod's address from its status. While an address of this node's is listed
// only by the pod that had it before, they give its new holder that pod's rights. Only this node
// knows better, so it denies those connections until one of the two statuses has caught up.

// reuse is the connections that other nodes would misjudge in one direction.
type reuse struct {
	// addresses are this node's, and trusting those of the pods elsewhere whose policies select an earlier holder of any of them.
	addresses, trusting []netip.Addr
}

func (c *Cluster) reused(d Direction) (r reuse) {
	misled := map[*Policy]bool{}
	for addr, l := range c.attached {
		listed := c.byStatus(addr)
		if !listed.all(func(other candidate) bool { return !other.runs(l.Pod) }) {
			continue
		}
		actual, found := c.at(addr), false
		for _, policies := range c.policies {
			for _, policy := range policies {
				if policy.prefers(d, listed, actual) {
					misled[policy], found = true, true
				}
			}
		}
		if found {
			r.addresses = append(r.addresses, addr)
		}
	}
	if len(misled) == 0 {
		return r
	}
	for _, pod := range c.pods {
		if pod.Node != c.node && !pod.HostNetwork && slices.ContainsFunc(c.policies[pod.Namespace],
			func(p *Policy) bool { return misled[p] && p.PodSelector.Matches(pod.Labels) }) {
			r.trusting = append(r.trusting, pod.Addresses...)
		}
	}
	return r
}

// prefers reports whether a rule has one holder as a peer or knows one of its ports by name, and not the other's.
func (p *Policy) prefers(d Direction, one, other holder) bool {
	return slices.ContainsFunc(p.rules(d), func(r Rule) bool {
		return slices.ContainsFunc(r.peers(d), func(peer Peer) bool {
			return peer.IPBlock == nil && one.isPeer(peer, p.Namespace) && !other.isPeer(peer, p.Namespace)
		}) || d == Egress && slices.ContainsFunc(r.Ports, func(port Port) bool {
			name, protocol := port.Port.Name, ProtocolNamed(port.Protocol)
			return name != "" && slices.ContainsFunc(one.portsNamed(name, protocol), func(number uint16) bool {
				return !other.hasPort(NamedPort{name, protocol, number})
			})
		})
	})
}
