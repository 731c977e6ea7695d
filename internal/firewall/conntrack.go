package firewall

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/firewall/model"
	"github.com/cleatnet/cleat/internal/kernel"
	"github.com/cleatnet/cleat/internal/ledger"
)

// staleFlows collects the UDP ports that changed hands. A steady sender keeps
// its tracked flow alive for ever, and with it the translation that it first got.
type staleFlows struct {
	byPort   map[uint16][]handover
	ranges   []handover
	families map[kernel.Family]bool
	local    []netip.Addr
}

// handover is a mapping whose target has just arrived, or just left.
type handover struct {
	ledger.Mapping
	target  netip.Addr
	arrived bool
	// anyPort says that the container's port is not known.
	anyPort bool
}

func (f *staleFlows) arriving(rules model.Rules) { f.note(rules.Firewall, true) }

func (f *staleFlows) note(part ledger.Firewall, arrived bool) {
	for _, mapping := range part.Mappings() {
		f.add(handover{Mapping: mapping, target: part.Ports.TargetOf(mapping), arrived: arrived})
	}
}

// noteClaims stands in for the parts of an attachment that is leaving with no record.
func (f *staleFlows) noteClaims(claims []ledger.Claim) {
	for _, published := range claims {
		target, ok := published.Address()
		if !ok || published != ledger.Published.Claim(target) {
			continue
		}
		for _, claim := range claims {
			if span, ok := claim.Span(); ok {
				f.add(handover{Mapping: ledger.Mapping{Protocol: span.Protocol, HostIP: span.HostIP}.Over(span.First, span.Last), target: target, anyPort: true})
			}
		}
	}
}

func (f *staleFlows) add(h handover) {
	if h.Protocol != ledger.UDP {
		return
	}
	if f.byPort == nil {
		f.byPort, f.families = map[uint16][]handover{}, map[kernel.Family]bool{}
	}
	if f.families[kernel.FamilyOf(h.HostIP)] = true; h.IsRange() {
		f.ranges = append(f.ranges, h)
	} else {
		f.byPort[h.HostPort] = append(f.byPort[h.HostPort], h)
	}
}

// MatchConntrackFlow implements netlink.CustomConntrackFilter.
func (f *staleFlows) MatchConntrackFlow(flow *netlink.ConntrackFlow) bool {
	if flow.Forward.Protocol != unix.IPPROTO_UDP {
		return false
	}
	client, asked, port := kernel.Addr(flow.Forward.SrcIP), kernel.Addr(flow.Forward.DstIP), flow.Forward.DstPort
	answering := netip.AddrPortFrom(kernel.Addr(flow.Reverse.SrcIP), flow.Reverse.SrcPort)
	stale := func(h handover) bool {
		mapped := h.HostPort <= port && port <= h.Span().Last && (asked == h.HostIP ||
			h.HostIP == kernel.FamilyOf(asked).Any() && (asked.IsLoopback() || slices.Contains(f.local, asked)))
		reaches := answering.Addr() == h.target && (h.anyPort || answering.Port() == h.PortFor(port))
		return mapped && reaches != (h.arrived && h.Admits(client))
	}
	return slices.ContainsFunc(f.byPort[port], stale) || slices.ContainsFunc(f.ranges, stale)
}

// flush deletes the stale flows, and no others.
func (f *staleFlows) flush() error {
	if len(f.families) == 0 {
		return nil
	}
	defer func() { *f = staleFlows{} }()
	addresses, err := kernel.Dump(func() ([]netlink.Addr, error) { return netlink.AddrList(nil, netlink.FAMILY_ALL) })
	for _, address := range addresses {
		f.local = append(f.local, kernel.Addr(address.IP))
	}
	for family := range f.families {
		_, deleteErr := netlink.ConntrackDeleteFilters(netlink.ConntrackTable, netlink.InetFamily(family), f)
		err = errors.Join(err, deleteErr)
	}
	if err != nil {
		return fmt.Errorf("delete stale UDP flows (this needs the module nf_conntrack_netlink): %w", err)
	}
	return nil
}
