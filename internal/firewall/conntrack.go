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
	byPort map[uint16][]handover
	local  []netip.Addr
}

// handover is a mapping whose target has just arrived, or just left.
type handover struct {
	hostIP  netip.Addr
	target  netip.AddrPort
	arrived bool
}

func (f *staleFlows) arriving(rules model.Rules) { f.note(rules.Firewall, true) }

func (f *staleFlows) note(part ledger.Firewall, arrived bool) {
	for _, mapping := range part.Mappings() {
		if mapping.Protocol != ledger.UDP {
			continue
		}
		if f.byPort == nil {
			f.byPort = map[uint16][]handover{}
		}
		target := netip.AddrPortFrom(part.Ports.TargetOf(mapping), mapping.ContainerPort)
		f.byPort[mapping.HostPort] = append(f.byPort[mapping.HostPort], handover{mapping.HostIP, target, arrived})
	}
}

// MatchConntrackFlow implements netlink.CustomConntrackFilter.
func (f *staleFlows) MatchConntrackFlow(flow *netlink.ConntrackFlow) bool {
	if flow.Forward.Protocol != unix.IPPROTO_UDP {
		return false
	}
	asked, answering := kernel.Addr(flow.Forward.DstIP), netip.AddrPortFrom(kernel.Addr(flow.Reverse.SrcIP), flow.Reverse.SrcPort)
	return slices.ContainsFunc(f.byPort[flow.Forward.DstPort], func(h handover) bool {
		mapped := asked == h.hostIP ||
			h.hostIP == kernel.FamilyOf(asked).Any() && (asked.IsLoopback() || slices.Contains(f.local, asked))
		return mapped && (answering == h.target) != h.arrived
	})
}

// flush deletes the stale flows, and no others.
func (f *staleFlows) flush() error {
	if len(f.byPort) == 0 {
		return nil
	}
	defer func() { *f = staleFlows{} }()
	addresses, err := kernel.Dump(func() ([]netlink.Addr, error) { return netlink.AddrList(nil, netlink.FAMILY_ALL) })
	for _, address := range addresses {
		f.local = append(f.local, kernel.Addr(address.IP))
	}
	families := map[kernel.Family]bool{}
	for _, handovers := range f.byPort {
		for _, h := range handovers {
			families[kernel.FamilyOf(h.hostIP)] = true
		}
	}
	for family := range families {
		_, deleteErr := netlink.ConntrackDeleteFilters(netlink.ConntrackTable, netlink.InetFamily(family), f)
		err = errors.Join(err, deleteErr)
	}
	if err != nil {
		return fmt.Errorf("delete stale UDP flows (this needs the module nf_conntrack_netlink): %w", err)
	}
	return nil
}
