package nft

import (
	"encoding/binary"
	"hash/crc32"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/host/firewall/nft/stmt"
	"github.com/cleatnet/cleat/internal/policy"
)

// A separate bridge is a secondary network's, and has no address of the host's. Its addresses can overlap the pod network's, or
// another such bridge's, and br_netfilter passes all their packets through the same hooks.

// separateBridges has each such bridge as both the input and the output link.
var separateBridges = named("separate_bridges")

const firstZone, zones = 0xc000, 0x4000

// ZoneOf returns the conntrack zone in which the host tracks an interface's connections.
func ZoneOf(i policy.Interface) uint16 {
	if !i.Separate {
		return 0
	}
	return uint16(firstZone + crc32.ChecksumIEEE([]byte(i.Bridges[0]))%zones)
}

// IsSeparateZone reports whether a conntrack zone may be a separate bridge's.
func IsSeparateZone(zone uint16) bool { return zone >= firstZone }

// skipSeparateBridges keeps the pod network's policies from the packets that stay on such a bridge.
func (f *fixedRules) skipSeparateBridges() []stmt.Clause {
	if !f.Secondary {
		return nil
	}
	return []stmt.Clause{rule(stmt.MemberOf(separateBridges.Text, stmt.InputLink, stmt.OutputLink), stmt.Accept)}
}

// separate gives an interface's bridge a conntrack zone. It also keeps the bridge's packets from being routed on as the pod network's.
func (r *interfaceRules) separate(i policy.Interface, settings policy.Settings) {
	bridge, name := stmt.LinkName(i.Bridges[0]), "bridge_"+hashed(i.Bridges[0])
	r.add(separateBridges, nil, bridge, bridge)
	r.uses = append(r.uses, fixedObject(name, settings, func(f *fixedRules) {
		f.hooked(named(name+"_zone"), nftables.ChainHookPrerouting, *nftables.ChainPriorityRaw,
			rule(stmt.InputLink.Equals(bridge), stmt.Clause{
				&expr.Immediate{Register: 1, Data: binary.NativeEndian.AppendUint16(nil, ZoneOf(i))},
				&expr.Ct{Key: expr.CtKeyZONE, SourceRegister: true, Register: 1},
			}))
		var rules []stmt.Clause
		for _, family := range kernel.Families {
			rules = append(rules, rule(stmt.InputLink.Equals(bridge), stmt.OutputLink.Compare(expr.CmpOpNeq, bridge),
				stmt.IsFamily(family),
				stmt.MemberOf(podNetworkSet(family).Text, stmt.Source(family)), stmt.Goto(DeniedChain(policy.Forged))))
		}
		f.hooked(named(name+"_routed"), nftables.ChainHookForward, hookPriority-1, rules...)
	}))
}
