package nft

import (
	"crypto/sha256"
	"encoding/hex"
	"slices"

	"github.com/google/nftables"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/host/firewall/nft/stmt"
	"github.com/cleatnet/cleat/internal/host/firewall/ruleset"
	"github.com/cleatnet/cleat/internal/policy"
)

// hashed names a thing by its content. The hash is long, since tenants choose the content.
func hashed(content ...any) string { return hashOf(cni.JSON(content)) }

func hashOf(content []byte) string {
	sum := sha256.Sum256(content)
	return hex.EncodeToString(sum[:12])
}

func named(text string) ruleset.Name { return ruleset.Name{Text: text} }

func digit(family kernel.Family) string { return kernel.Pick(family, "4", "6") }

func addressType(family kernel.Family) nftables.SetDatatype {
	return kernel.Pick(family, nftables.TypeIPAddr, nftables.TypeIP6Addr)
}

func rule(clauses ...stmt.Clause) stmt.Clause { return slices.Concat(clauses...) }

func addressOf(end policy.End, family kernel.Family) stmt.Field {
	if end == policy.Source {
		return stmt.Source(family)
	}
	return stmt.Destination(family)
}

func portOf(end policy.End) stmt.Field {
	if end == policy.Source {
		return stmt.SourcePort
	}
	return stmt.DestinationPort
}

// own is the address of the pod that a direction's policies select, and other that of its peer.
func own(d policy.Direction, family kernel.Family) stmt.Field { return addressOf(d.Own(), family) }

func other(d policy.Direction, family kernel.Family) stmt.Field { return own(d.Opposite(), family) }
