package cluster

import (
	"cmp"
	"net/netip"
	"slices"
	"time"
)

const (
	// Grace is how long living nodes get to publish themselves again after the store has lost them.
	Grace = 5 * time.Minute
	// deletionWindow is how long before the first sign of data loss a node's disappearance still counts as part of that loss.
	deletionWindow = 30 * time.Second
)

// Damage is the last span of time in which a store showed that it has lost data. It is zero if it never has.
type Damage struct{ First, Last time.Time }

// Note records a sign of data loss. It extends the current span, or starts a new one.
func (d *Damage) Note(now time.Time) {
	if !d.recent(now) {
		d.First = now
	}
	d.Last = now
}

func (d Damage) recent(now time.Time) bool { return !d.Last.IsZero() && now.Sub(d.Last) < Grace }

// Retainer keeps the nodes that a damaged store has lost, since their pods still run. Its zero value knows none.
type Retainer struct {
	// known is keyed by the node's first subnet.
	known map[netip.Prefix]*retained
}

type retained struct {
	Node
	// missingSince is zero while the node is listed.
	missingSince time.Time
	listed       bool
}

// Complete returns the listed nodes, and then those that have been missing since the damage began. A missing node is left out
// if a listed node has its name, address, subnet or back end's data.
func (r *Retainer) Complete(listed []Node, damage Damage, now time.Time) []Node {
	if r.known == nil {
		r.known = map[netip.Prefix]*retained{}
	}
	for _, node := range listed {
		subnet := node.Ends.V4.Subnet
		if !subnet.IsValid() {
			subnet = node.Ends.V6.Subnet
		}
		if r.known[subnet] == nil {
			r.known[subnet] = new(retained)
		}
		*r.known[subnet] = retained{Node: node, listed: true}
	}
	var missing []*retained
	for subnet, node := range r.known {
		if node.listed {
			node.listed = false
			continue
		} else if node.missingSince.IsZero() {
			node.missingSince = now
		}
		if subnet.IsValid() && damage.recent(now) && node.missingSince.After(damage.First.Add(-deletionWindow)) {
			missing = append(missing, node)
		} else if now.Sub(node.missingSince) > deletionWindow {
			delete(r.known, subnet)
		}
	}
	if len(missing) == 0 {
		return listed
	}
	taken := map[string]bool{}
	for _, node := range listed {
		node.markTaken(taken)
	}
	// Of two that are missing, the one that was seen later may have replaced the other.
	slices.SortFunc(missing, func(a, b *retained) int {
		return cmp.Or(b.missingSince.Compare(a.missingSince), cmp.Compare(a.Name, b.Name))
	})
	for _, node := range missing {
		if node.markTaken(taken) {
			listed = append(listed, node.Node)
		}
	}
	return listed
}

// markTaken marks the node's name, subnets, addresses and data as taken, and reports whether all of them were free.
func (n Node) markTaken(taken map[string]bool) (free bool) {
	marks := []string{n.Name}
	for _, end := range []End{n.Ends.V4, n.Ends.V6} {
		if end.Subnet.IsValid() {
			marks = append(marks, end.Subnet.String(), end.Address.String(), end.Data)
		}
	}
	free = !slices.ContainsFunc(marks, func(mark string) bool { return mark != "" && taken[mark] })
	for _, mark := range marks {
		taken[mark] = true
	}
	return free
}
