package link

import (
	"errors"
	"fmt"
	"net"
	"slices"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/ledger"
)

const (
	// MaxVLAN is the highest ID that 802.1Q allows.
	MaxVLAN = 4094
	// gatewayAlias marks both ends of a VLAN's gateway.
	gatewayAlias = aliasPrefix + "gateway"
)

func filtersVLANs(bridge netlink.Link) bool {
	found, ok := bridge.(*netlink.Bridge)
	return ok && found.VlanFiltering != nil && *found.VlanFiltering
}

// refuseUnfiltered refuses to turn on VLAN filtering on a foreign bridge, whose other ports would
// lose their tagged frames.
func refuseUnfiltered(bridge netlink.Link, needed bool) error {
	if !needed || filtersVLANs(bridge) || IsOwn(bridge) {
		return nil
	}
	return cni.InvalidConfig.Errorf("vlan: bridge %s does not keep VLANs apart, and is not Cleat's to change; run: ip link set %[1]s type bridge vlan_filtering 1",
		bridge.Attrs().Name)
}

func ensureFiltering(bridge netlink.Link) error {
	if filtersVLANs(bridge) {
		return nil
	}
	attrs := netlink.NewLinkAttrs()
	attrs.Name = bridge.Attrs().Name // With the index too, Linux before 6.2 would take this for a renaming.
	if err := netlink.LinkModify(&netlink.Bridge{LinkAttrs: attrs, VlanFiltering: new(true)}); errors.Is(err, unix.EOPNOTSUPP) {
		return cni.UnsupportedField.Errorf("vlan: this kernel's module bridge was built without CONFIG_BRIDGE_VLAN_FILTERING: %w", err)
	} else if err != nil {
		return fmt.Errorf("turn on VLAN filtering on bridge %s: %w", attrs.Name, err)
	}
	return nil
}

// joinVLANs puts a bridge's port in those VLANs, and takes it out of all others.
func joinVLANs(port netlink.Link, want ledger.VLANs) (err error) {
	all, err := listVLANs()
	for _, have := range all[int32(port.Attrs().Index)] {
		if !want.KeepDefault && !carries(want, int(have.Vid)) {
			err = errors.Join(err, netlink.BridgeVlanDel(port, have.Vid, false, false, false, true))
		}
	}
	for _, tagged := range want.Tagged {
		if first, last := uint16(tagged.First), uint16(tagged.Last); first == last {
			err = errors.Join(err, netlink.BridgeVlanAdd(port, first, false, false, false, true))
		} else {
			err = errors.Join(err, netlink.BridgeVlanAddRange(port, first, last, false, false, false, true))
		}
	}
	if err := errors.Join(err, netlink.BridgeVlanAdd(port, uint16(want.Native), true, true, false, true)); err != nil {
		return fmt.Errorf("set the VLANs of %s: %w", port.Attrs().Name, err)
	}
	return nil
}

func carries(vlans ledger.VLANs, id int) bool {
	return id == vlans.Native || slices.ContainsFunc(vlans.Tagged, func(r ledger.VLANRange) bool {
		return r.First <= id && id <= r.Last
	})
}

func listVLANs() (map[int32][]*nl.BridgeVlanInfo, error) {
	lists, err := kernel.Dump(func() ([]map[int32][]*nl.BridgeVlanInfo, error) {
		list, err := netlink.BridgeVlanList()
		return []map[int32][]*nl.BridgeVlanInfo{list}, err
	})
	return lists[0], err
}

// ensureVLANGateway makes a veth whose other end is a port in the gateways' VLAN, and returns the end that is to have the
// gateway addresses. Concurrent calls are safe.
func ensureVLANGateway(bridge netlink.Link, want ledger.Bridge, mtu int) (netlink.Link, error) {
	name := want.GatewayLink()
	gateway, err := byName(name)
	if gateway == nil && err == nil {
		attrs := netlink.NewLinkAttrs()
		attrs.Name, attrs.MTU, attrs.HardwareAddr = name, mtu, RandomMAC()
		if known, err := net.ParseMAC(want.MAC); err == nil {
			attrs.HardwareAddr = known
		}
		pair, port := netlink.NewVeth(attrs), gatewayPort(name)
		pair.PeerName = port.Name
		pair.PeerHardwareAddr, _ = net.ParseMAC(port.MAC)
		if err := netlink.LinkAdd(pair); err != nil && !errors.Is(err, unix.EEXIST) {
			return nil, fmt.Errorf("create %s: %w", name, err)
		}
		gateway, err = requireLink(name)
	}
	if err != nil {
		return nil, err
	}
	port, _ := netlink.LinkByIndex(gateway.Attrs().ParentIndex)
	if port == nil || port.Attrs().Name != gatewayPort(name).Name {
		return gateway, nil // The reference plugin or the administrator has made it.
	}
	ready := func(end netlink.Link) bool { return isVLANGateway(end) && end.Attrs().Flags&net.FlagUp != 0 }
	vlans := ledger.VLANs{Native: want.GatewayVLAN}
	all, err := listVLANs()
	attached := port.Attrs().MasterIndex == bridge.Attrs().Index && inVLANs(all[int32(port.Attrs().Index)], vlans)
	if err == nil && ready(gateway) && ready(port) && attached {
		return gateway, nil
	}
	prepareQdisc(gateway)
	if err := errors.Join(
		netlink.LinkSetAlias(gateway, gatewayAlias), netlink.LinkSetAlias(port, gatewayAlias),
		disablePortIPv6(port.Attrs().Name), ensureIPv6(name, "accept_ra", "0"), ensureIPv6(name, "accept_dad", "0"),
		enslave(port, bridge, ledger.Veth{Host: Identify(port), Bridge: want, VLANs: &vlans}), netlink.LinkSetUp(gateway),
	); err != nil {
		return nil, fmt.Errorf("put %s in VLAN %d: %w", name, want.GatewayVLAN, err)
	}
	return requireLink(name)
}

// gatewayPort returns the name and a new mark for the bridge's end of a VLAN's gateway.
func gatewayPort(gateway string) ledger.HostLink {
	return marked("vgw", ledger.Key{IfName: gateway}.Tag())
}

func isVLANGateway(found netlink.Link) bool { return found.Attrs().Alias == gatewayAlias }

// bridgeOfGateway returns the name of the bridge of a VLAN's gateway, given either end of its veth.
func bridgeOfGateway(end netlink.Link, links []netlink.Link) string {
	for _, port := range links {
		if index := port.Attrs().Index; index == end.Attrs().Index || index == end.Attrs().ParentIndex {
			isMaster := func(l netlink.Link) bool { return l.Attrs().Index == port.Attrs().MasterIndex }
			if i := slices.IndexFunc(links, isMaster); i >= 0 {
				return links[i].Attrs().Name
			}
		}
	}
	return ""
}

// inVLANs reports whether a port has what joinVLANs gave it.
func inVLANs(have []*nl.BridgeVlanInfo, want ledger.VLANs) bool {
	ids, native := map[int]bool{}, 0
	for _, one := range have {
		if ids[int(one.Vid)] = true; one.PortVID() && one.EngressUntag() {
			native = int(one.Vid)
		}
	}
	for id := 1; id <= MaxVLAN; id++ {
		if wanted := carries(want, id); wanted != ids[id] && (wanted || !want.KeepDefault) {
			return false
		}
	}
	return native == want.Native
}

func (s *Snapshot) checkVLANs(f *faults, port, bridge netlink.Link, veth ledger.Veth) {
	all, err := s.vlans()
	f.unless(err == nil, "list VLANs: %w", err)
	f.unless(filtersVLANs(bridge), "bridge %s does not keep VLANs apart", veth.Bridge.Name)
	f.unless(err != nil || inVLANs(all[int32(port.Attrs().Index)], *veth.VLANs),
		"%s is not in the VLANs that it was given", veth.Host.Name)
	if name := veth.Bridge.GatewayLink(); name != veth.Bridge.Name {
		gateway, own := s.links[name], s.links[gatewayPort(name).Name]
		if f.unless(gateway != nil, "link %s does not exist", name); gateway != nil && own != nil {
			f.checkUp(gateway)
			attached := own.Attrs().Flags&net.FlagUp != 0 && own.Attrs().MasterIndex == bridge.Attrs().Index
			inVLAN := err != nil || inVLANs(all[int32(own.Attrs().Index)], ledger.VLANs{Native: veth.Bridge.GatewayVLAN})
			f.unless(attached && inVLAN, "%s does not lead into its VLAN", name)
		}
	}
}
