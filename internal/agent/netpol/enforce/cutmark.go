package enforce

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"

	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/host/conntrack"
	"github.com/cleatnet/cleat/internal/policy"
	"github.com/cleatnet/cleat/internal/policy/nft"
)

// Forbids reports whether an interface's policies would not let a connection start.
type Forbids func(policy.Interface, agentapi.Flow, policy.Direction) bool

// allOf reports whether there are interfaces that a connection may have passed, and each forbids it.
func (forbids Forbids) allOf(interfaces []policy.Interface, entry conntrack.Entry, to netip.AddrPort, d policy.Direction) bool {
	flow := agentapi.Flow{From: agentapi.End{Address: entry.Client.Addr()}, To: agentapi.End{Address: to.Addr()},
		Protocol: entry.Protocol, Port: to.Port()}
	return len(interfaces) > 0 && !slices.ContainsFunc(interfaces, func(i policy.Interface) bool { return !forbids(i, flow, d) })
}

// markForbidden gives nft.CutMark to exactly the forbidden entries, and returns how many did not have it.
func markForbidden(forbidden func(conntrack.Entry) bool) (int, error) {
	if conntrack.Empty() {
		return 0, nil
	}
	wrong, err := conntrack.Select(conntrack.Filter{}, func(entry conntrack.Entry) bool {
		exempt := entry.Protocol == "udp" && nft.IsDHCP(entry.Client, entry.Dialled)
		return (!exempt && forbidden(entry)) != (entry.Mark == nft.CutMark)
	})
	toCut := slices.Clone(wrong).Without(func(entry conntrack.Entry) bool { return entry.Mark == nft.CutMark })
	toResume := wrong.Without(func(entry conntrack.Entry) bool { return entry.Mark != nft.CutMark })
	return len(toCut), errors.Join(err, toCut.SetMark(nft.CutMark), toResume.SetMark(0))
}

// CutBesideVeths cuts the forbidden connections that the host tracks for secondary veths. own reports whether an address is the host's.
func CutBesideVeths(interfaces []policy.Interface, own func(netip.Addr) bool, forbids Forbids) error {
	type place struct {
		zone uint16
		addr netip.Addr
	}
	at := map[place][]policy.Interface{}
	for _, i := range interfaces {
		for _, addr := range i.Addresses {
			if key := (place{nft.ZoneOf(i), addr}); i.HostLink != "" {
				at[key] = append(at[key], i)
			}
		}
	}
	_, err := markForbidden(func(entry conntrack.Entry) bool {
		client := entry.Client.Addr()
		return forbids.allOf(at[place{entry.Zone, client}], entry, entry.Server, policy.Egress) ||
			(entry.Zone != 0 || !own(client)) && forbids.allOf(at[place{entry.Zone, entry.Server.Addr()}], entry, entry.Server,
				policy.Ingress)
	})
	return err
}

// CutInPod cuts the forbidden connections of a pod's interfaces, and returns their number. The caller is in the pod's namespace.
func CutInPod(interfaces []policy.Interface, forbids Forbids) (int, error) {
	links, linksErr := kernel.Dump(netlink.LinkList)
	addresses, err := kernel.Dump(func() ([]netlink.Addr, error) { return netlink.AddrList(nil, netlink.FAMILY_ALL) })
	if err := errors.Join(linksErr, err); err != nil {
		return 0, fmt.Errorf("list the pod's links and addresses: %w", err)
	}
	byIndex := map[int][]policy.Interface{}
	for _, found := range links {
		if at := slices.IndexFunc(interfaces, func(i policy.Interface) bool { return i.Name == found.Attrs().Name }); at >= 0 {
			byIndex[found.Attrs().Index] = interfaces[at : at+1]
		}
	}
	// The pod may have set addresses by itself. Those of its other links are here too, with no interface.
	own := map[netip.Addr][]policy.Interface{}
	for _, address := range addresses {
		addr := kernel.Addr(address.IP)
		own[addr] = append(own[addr], byIndex[address.LinkIndex]...)
	}
	towards := map[netip.Addr][]policy.Interface{}
	routeTo := func(addr netip.Addr) []policy.Interface {
		if _, known := towards[addr]; !known {
			towards[addr] = nil
			if routes, _ := netlink.RouteGet(addr.AsSlice()); len(routes) > 0 {
				towards[addr] = byIndex[routes[0].LinkIndex]
			}
		}
		return towards[addr]
	}
	return markForbidden(func(entry conntrack.Entry) bool {
		out, fromPod := own[entry.Client.Addr()]
		in, toPod := own[entry.Dialled.Addr()]
		if fromPod && toPod {
			return false
		} else if !fromPod && !toPod { // The pod routes it.
			out, in = routeTo(entry.Server.Addr()), routeTo(entry.Client.Addr())
		}
		return forbids.allOf(out, entry, entry.Server, policy.Egress) || forbids.allOf(in, entry, entry.Dialled, policy.Ingress)
	})
}
