package policy

import (
	"crypto/sha256"
	"fmt"
	"net/netip"
	"slices"

	"github.com/google/nftables"

	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/firewall/nft/stmt"
	"github.com/cleatnet/cleat/internal/kernel"
)

// Settings is what the fixed rules depend on.
type Settings struct {
	// Networks are the cluster's, Subnets this node's, and Families those that pods have.
	Networks, Subnets []netip.Prefix
	Families          []kernel.Family
	// TunnelPorts are those of a tunnel that would take a pod's word for a packet's source.
	TunnelPorts []uint16
	// Bridges says that the kernel can filter on a bridge's ports.
	Bridges bool
	// Audit drops nothing, and KeepConnections nothing of a connection that has started.
	Audit, KeepConnections bool
}

// Name is that of a chain or a set.
type Name struct {
	// Bridge says which of the two tables has it.
	Bridge bool
	Text   string
}

// Chain is a chain and its rules.
type Chain struct {
	Name
	// Hook is nil for a chain that is only jumped to.
	Hook     *nftables.ChainHook
	Priority nftables.ChainPriority
	Comment  string
	Rules    []stmt.Clause
}

// Set is a set, or a map to verdicts.
type Set struct {
	Name
	Key      []nftables.SetDatatype
	Verdicts bool
}

// Element is a set's.
type Element struct {
	Set Name
	Key string
	// Chain is where a map sends the packet.
	Chain string
}

// Change is one transaction, in the order of its making.
type Change struct {
	// Replace says that it is the whole, and takes the place of whatever the tables have.
	Replace        bool
	AddSets        []Set
	AddChains      []Chain
	EmptySets      []Name
	RemoveElements []Element
	AddElements    []Element
	RemoveChains   []Name
	RemoveSets     []Name
	// Narrows says that something may be denied now that was allowed.
	Narrows bool
}

// replace adds what turns some elements into others.
func (c *Change) replace(old, now []Element) {
	if slices.Equal(old, now) {
		return
	}
	for _, element := range old {
		if !slices.Contains(now, element) {
			c.RemoveElements = append(c.RemoveElements, element)
		}
	}
	for _, element := range now {
		if !slices.Contains(old, element) {
			c.AddElements = append(c.AddElements, element)
		}
	}
}

// Empty reports whether there is nothing to write.
func (c Change) Empty() bool {
	return len(c.AddSets)+len(c.AddChains)+len(c.EmptySets)+len(c.RemoveElements)+len(c.AddElements)+len(c.RemoveChains)+len(c.RemoveSets) == 0
}

// hashed names a thing by its content. The hash is long, since tenants choose the content.
func hashed(content ...any) string {
	sum := sha256.Sum256(cni.JSON(content))
	return fmt.Sprintf("%x", sum[:12])
}

func digit(family kernel.Family) string { return kernel.Pick(family, "4", "6") }

func addressType(family kernel.Family) nftables.SetDatatype {
	return kernel.Pick(family, nftables.TypeIPAddr, nftables.TypeIP6Addr)
}

func rule(clauses ...stmt.Clause) stmt.Clause { return slices.Concat(clauses...) }

// own is the address of the pod that a direction's policies select, and other that of its peer.
func (d Direction) own(family kernel.Family) stmt.Field {
	if d == Egress {
		return stmt.Source(family)
	}
	return stmt.Destination(family)
}

func (d Direction) other(family kernel.Family) stmt.Field { return d.opposite().own(family) }

func (d Direction) opposite() Direction {
	if d == Egress {
		return Ingress
	}
	return Egress
}
