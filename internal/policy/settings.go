package policy

import (
	"crypto/sha256"
	"fmt"
	"net/netip"
	"slices"

	"github.com/google/nftables"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/host/firewall/nft/stmt"
)

// Settings is what the fixed rules depend on.
type Settings struct {
	// Subnets are this node's, and Families those that pods have.
	Subnets  []netip.Prefix
	Families []kernel.Family
	// TunnelPorts are those of a tunnel that does not authenticate the source of the packets inside.
	TunnelPorts []uint16
	// Bridges says that the kernel can filter on a bridge's ports.
	Bridges bool
	// With Audit, nothing is dropped. With KeepConnections, a connection that has started is never cut.
	Audit, KeepConnections bool
}

// Cuts reports whether a connection ends once a change forbids it.
func (s Settings) Cuts() bool { return !s.Audit && !s.KeepConnections }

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
