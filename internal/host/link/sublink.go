package link

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"

	rawlink "github.com/mdlayher/netlink"
	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/ledger"
)

// A sublink is a container's interface that has no end on the host, such as a macvlan, a VLAN link or a moved device.

// NewSublink returns the name under which an attachment's sublink is created, and a new mark for it.
func NewSublink(tag ledger.Tag) ledger.HostLink { return marked("sub", tag) }

// sublinkAlias returns a sublink's alias. It includes the original name, by which the link is
// found if its record is lost.
func sublinkAlias(mark ledger.HostLink) string { return aliasPrefix + mark.Name + " " + mark.MAC }

// isSublinkOf reports whether any ADD of the mark's attachment made the link.
func isSublinkOf(found netlink.Link, mark ledger.HostLink) bool {
	return found.Attrs().Name == mark.Name || strings.HasPrefix(found.Attrs().Alias, sublinkAlias(ledger.HostLink{Name: mark.Name}))
}

// HasSublink reports whether a namespace has the sublink with this mark, or may have it.
func HasSublink(ns *kernel.Namespace, mark ledger.HostLink) (has bool) {
	err := ns.Do(func() error {
		links, err := kernel.Dump(netlink.LinkList)
		has = slices.Contains(ownAliases(links), sublinkAlias(mark))
		return err
	})
	return has || err != nil
}

// MakeSublink gives a container its interface. It also finishes setting up a sublink that was made with Down set.
func MakeSublink(sub ledger.Sublink, ns *kernel.Namespace, ifName string) error {
	var inner netlink.Link
	err := ns.Do(func() (err error) { inner, err = byName(ifName); return err })
	switch {
	case err != nil:
	case inner == nil && sub.Device != nil:
		err = moveToContainer(*sub.Device, ns, ifName)
	case inner == nil:
		err = createSublink(sub, ns, ifName)
	case sub.Device != nil && isDevice(inner, *sub.Device):
	case sub.Device != nil || !isSublinkOf(inner, sub.Mark):
		return errNameTaken(ifName)
	case inner.Attrs().Alias != sublinkAlias(sub.Mark): // An earlier ADD made it, and its record is lost.
		if _, err = DeleteSublink(sub, ns, 0); err == nil {
			err = createSublink(sub, ns, ifName)
		}
	}
	if err != nil || sub.Down {
		return err
	}
	return ns.Do(func() error { return bringUpSublink(sub, ifName) })
}

func errNameTaken(ifName string) error {
	return fmt.Errorf("the container already has an interface %s, which is not this attachment's; use another CNI_IFNAME", ifName)
}

func bringUpSublink(sub ledger.Sublink, ifName string) (err error) {
	if sub.Kind != ledger.Dummy && len(sub.Addresses) > 0 {
		// On a shared link it may have an IPv6 address that IPAM did not give.
		err = errors.Join(announceOnLinkUp(ifName, sub.Addresses), ensureIPv6(ifName, "ndisc_notify", "1"))
	}
	if err = cmp.Or(err, configure(sub.Inside, ifName, false)); err != nil {
		return fmt.Errorf("in the container: %w", err)
	} else if len(sub.Addresses) == 0 || sub.Kind == ledger.Tap { // A tap has no carrier until somebody opens it.
		return nil
	}
	// A physical device needs time to negotiate. Any other link has its master's carrier from the start, so if it has
	// none there is nothing to wait for. It will work once the master is back.
	inner, err := requireLink(ifName)
	if err != nil || sub.Device == nil && !isOperational(inner) {
		return err
	}
	inner, err = awaitUsable(sub.Inside, ifName)
	switch late := cni.CodeOf(err) == cni.TryAgainLater; {
	case late && (sub.Device != nil || inner != nil && !isOperational(inner)):
		return nil // A retry would set the device down, and so restart its negotiation.
	case err == nil && sub.Kind == ledger.Macvlan:
		return announce(inner, sub.Addresses)
	}
	return err
}

// isOperational reports whether a link has a carrier and is not dormant, as it is while it waits for 802.1X.
func isOperational(link netlink.Link) bool {
	return link.Attrs().RawFlags&(unix.IFF_LOWER_UP|unix.IFF_DORMANT) == unix.IFF_LOWER_UP
}

// LacksCarrier reports whether a container's interface passes no packets yet.
func LacksCarrier(ns *kernel.Namespace, ifName string) (lacks bool) {
	_ = ns.Do(func() error {
		inner, err := byName(ifName)
		lacks = inner != nil && !isOperational(inner)
		return err
	})
	return lacks
}

func createSublink(sub ledger.Sublink, ns *kernel.Namespace, ifName string) error {
	// The link is created in the container under a temporary name that neither namespace can have, since old
	// kernels check the name in both.
	attrs := netlink.NewLinkAttrs()
	attrs.Name, attrs.MTU, attrs.Namespace = sub.Mark.Name, sub.MTU, netlink.NsFd(ns.FD())
	attrs.HardwareAddr, _ = net.ParseMAC(sub.MAC)
	err := InMasterNamespace(sub.InContainer, ns, func() error {
		if sub.Master != "" {
			master, err := Master(sub.Master)
			if err != nil {
				return err
			}
			attrs.ParentIndex = master.Index
		}
		return sublinkKinds[sub.Kind].create(sub, attrs)
	})
	unfitMaster := errors.Is(err, unix.EBUSY) || errors.Is(err, unix.EINVAL) || errors.Is(err, unix.EEXIST)
	switch what := "create a link of type " + string(sub.Kind); {
	case errors.Is(err, unix.EOPNOTSUPP), sub.Kind == ledger.Tap && (errors.Is(err, unix.ENODEV) || errors.Is(err, unix.ENOENT)):
		return cni.UnsupportedField.Errorf("%s: %w; load the kernel module %s", what, err, sublinkKinds[sub.Kind].module)
	case sublinkKinds[sub.Kind].needs != "" && unfitMaster:
		return fmt.Errorf("%s on %s: %w; the master must be %s", what, sub.Master, err, sublinkKinds[sub.Kind].needs)
	case err != nil:
		return fmt.Errorf("%s: %w", what, err)
	}
	return ns.Do(func() error {
		created, err := requireLink(sub.Mark.Name)
		if err == nil {
			err = cmp.Or(netlink.LinkSetAlias(created, sublinkAlias(sub.Mark)), netlink.LinkSetName(created, ifName))
		}
		if err != nil {
			return fmt.Errorf("name the container's %s: %w", ifName, err)
		}
		return nil
	})
}

// DeleteSublink deletes a sublink by its mark, even if it was renamed, and reports whether the namespace had it.
// If ns is nil it reaches the namespace by its ID, since the link would otherwise go on using its address.
func DeleteSublink(sub ledger.Sublink, ns *kernel.Namespace, id kernel.NamespaceID) (found bool, err error) {
	if ns != nil {
		err = ns.Do(func() (err error) {
			found, err = deleteSublinkIn(kernel.NoID, sub)
			return err
		})
		return found, err
	}
	// Linux 4.15 can list links by namespace ID, but would then delete the host's link with that index. It cannot look up
	// an ID either, which is how it is detected.
	if !id.CanLookUp() {
		return false, nil
	}
	return deleteSublinkIn(id, sub)
}

// deleteSublinkIn deletes a sublink in the namespace with that ID, or in the caller's if it is NoID.
func deleteSublinkIn(id kernel.NamespaceID, sub ledger.Sublink) (found bool, _ error) {
	// vishvananda/netlink panics on a dump that ends in an error with a message, as this one does if the namespace ends.
	conn, err := rawlink.Dial(unix.NETLINK_ROUTE, nil)
	if err != nil {
		return false, fmt.Errorf("open a netlink socket: %w", err)
	}
	defer conn.Close()
	request := func(kind rawlink.HeaderType, flags rawlink.HeaderFlags, index int) ([]rawlink.Message, error) {
		header := nl.NewIfInfomsg(unix.AF_UNSPEC)
		header.Index = int32(index)
		data := slices.Clone(header.Serialize())
		if id != kernel.NoID {
			data = append(data, nl.NewRtAttr(unix.IFLA_TARGET_NETNSID, nl.Uint32Attr(uint32(id))).Serialize()...)
		}
		return execute(conn, kind, flags, data)
	}
	messages, err := kernel.Dump(func() ([]rawlink.Message, error) { return request(unix.RTM_GETLINK, rawlink.Dump, 0) })
	for _, message := range messages {
		if message.Header.Type != unix.RTM_NEWLINK {
			continue
		}
		listed, _ := netlink.LinkDeserialize(nil, message.Data)
		if listed != nil && isSublinkOf(listed, sub.Mark) {
			found = true
			_, err = request(unix.RTM_DELLINK, rawlink.Acknowledge, listed.Attrs().Index)
		}
	}
	// EINVAL: the namespace has ended.
	if err != nil && !errors.Is(err, unix.ENODEV) && !errors.Is(err, unix.EINVAL) {
		return found, fmt.Errorf("delete the container's %s: %w", cmp.Or(sub.Kind, "interface"), err)
	}
	return found, nil
}

// CheckSublink returns an error if the interface's mode, VLAN or bridge is not what sub describes.
func CheckSublink(sub ledger.Sublink, ns *kernel.Namespace, ifName string) error {
	return ns.Do(func() error {
		inner, err := byName(ifName)
		var f faults
		switch inner := inner.(type) {
		case *netlink.Macvlan:
			f.unless(sub.Kind != ledger.Macvlan || inner.Mode == macvlanModes[sub.Mode], "%s is not in %s mode", ifName, sub.Mode)
		case *netlink.IPVlan:
			f.unless(sub.Kind != ledger.IPVlan || inner.Mode == ipvlanModes[sub.Mode], "%s is not in %s mode", ifName, sub.Mode)
		case *netlink.Vlan:
			f.unless(sub.Kind != ledger.VLAN || inner.VlanId == sub.VLAN, "%s is in VLAN %d, not %d", ifName, inner.VlanId, sub.VLAN)
		}
		if inner != nil && sub.Kind == ledger.Tap && sub.Master != "" {
			bridge, _ := byName(sub.Master)
			f.unless(bridge != nil && inner.Attrs().MasterIndex == bridge.Attrs().Index,
				"%s is not a port of bridge %s", ifName, sub.Master)
		}
		return errors.Join(append(f, err)...)
	})
}

var (
	macvlanModes = map[string]netlink.MacvlanMode{
		"bridge": netlink.MACVLAN_MODE_BRIDGE, "private": netlink.MACVLAN_MODE_PRIVATE,
		"vepa": netlink.MACVLAN_MODE_VEPA, "passthru": netlink.MACVLAN_MODE_PASSTHRU,
	}
	ipvlanModes = map[string]netlink.IPVlanMode{
		"l2": netlink.IPVLAN_MODE_L2, "l3": netlink.IPVLAN_MODE_L3, "l3s": netlink.IPVLAN_MODE_L3S,
	}
)

// sublinkKinds has everything that differs between the kinds of sublink that Cleat creates.
var sublinkKinds = map[ledger.SublinkKind]struct {
	create func(ledger.Sublink, netlink.LinkAttrs) error
	module string
	// needs says what the kernel requires of the master, for error messages.
	needs string
}{
	ledger.Macvlan: {func(sub ledger.Sublink, attrs netlink.LinkAttrs) error {
		return netlink.LinkAdd(&netlink.Macvlan{LinkAttrs: attrs, Mode: macvlanModes[sub.Mode], BCQueueLen: sub.BroadcastQueue})
	}, "macvlan", "an Ethernet link that is in no bridge or bond and has no ipvlan, and in passthru mode no other macvlan"},
	ledger.IPVlan: {func(sub ledger.Sublink, attrs netlink.LinkAttrs) error {
		return netlink.LinkAdd(&netlink.IPVlan{LinkAttrs: attrs, Mode: ipvlanModes[sub.Mode]})
	}, "ipvlan", "an Ethernet link that is in no bridge or bond and has no macvlan"},
	ledger.VLAN: {func(sub ledger.Sublink, attrs netlink.LinkAttrs) error {
		return netlink.LinkAdd(&netlink.Vlan{LinkAttrs: attrs, VlanId: sub.VLAN})
	}, "8021q", "an Ethernet link that has no other interface in that VLAN"},
	ledger.Dummy: {func(_ ledger.Sublink, attrs netlink.LinkAttrs) error {
		return netlink.LinkAdd(&netlink.Dummy{LinkAttrs: attrs})
	}, "dummy", ""},
	ledger.Tap: {createTap, "tun", ""},
}

// TypeOf returns the link type that the kernel reports for a kind of sublink, or "" if it can be any type.
func TypeOf(kind ledger.SublinkKind) string {
	switch kind {
	case ledger.Tap:
		return "tuntap"
	case ledger.HostDevice:
		return ""
	default:
		return string(kind)
	}
}

// Master returns the named link in the caller's namespace. If name is empty, it returns the link
// of the first default route.
func Master(name string) (*netlink.LinkAttrs, error) {
	if name != "" {
		found, err := byName(name)
		if found == nil {
			return nil, cmp.Or(err, cni.InvalidConfig.Errorf("master: there is no link %s; create it, or name another", name))
		}
		return found.Attrs(), nil
	}
	routes, err := listMainRoutes(netlink.FAMILY_ALL)
	isDefault := func(r netlink.Route) bool { return kernel.Prefix(r.Dst).Bits() <= 0 && r.LinkIndex != 0 }
	if i := slices.IndexFunc(routes, isDefault); i >= 0 {
		if found, err := netlink.LinkByIndex(routes[i].LinkIndex); err == nil {
			return found.Attrs(), nil
		}
	}
	return nil, cmp.Or(err, cni.InvalidConfig.Errorf("master: it is not set, and there is no default route to take the link of; name one"))
}

// MasterIn returns the name of the only link that has an address in a subnet. If that is a macvlan or an ipvlan, which
// hosts often use to reach their own containers, it returns that link's master instead.
func MasterIn(subnet netip.Prefix) (string, error) {
	addresses, addressesErr := allAddresses()
	links, err := kernel.Dump(netlink.LinkList)
	if err := errors.Join(addressesErr, err); err != nil {
		return "", fmt.Errorf("list links and addresses: %w", err)
	}
	byIndex := map[int]netlink.Link{}
	for _, found := range links {
		byIndex[found.Attrs().Index] = found
	}
	var names []string
	for _, address := range addresses {
		holder := byIndex[address.LinkIndex]
		if holder == nil || !subnet.Contains(kernel.Addr(address.IP)) ||
			holder.Attrs().EncapType != "ether" || holder.Type() == "dummy" {
			continue
		}
		stacked := (holder.Type() == "macvlan" || holder.Type() == "ipvlan") && holder.Attrs().NetNsID < 0
		if parent := byIndex[holder.Attrs().ParentIndex]; stacked && parent != nil {
			holder = parent
		}
		names = append(names, holder.Attrs().Name)
	}
	slices.Sort(names)
	switch names = slices.Compact(names); len(names) {
	case 0:
		return "", cni.InvalidConfig.Errorf("masterSubnet: no Ethernet link has an address in %s; give one an address there, or set master", subnet)
	case 1:
		return names[0], nil
	}
	return "", cni.InvalidConfig.Errorf("masterSubnet: %s each have an address in %s; narrow it, or set master",
		strings.Join(names, " and "), subnet)
}

// InMasterNamespace runs fn in the namespace that has a sublink's master.
func InMasterNamespace(inContainer bool, ns *kernel.Namespace, fn func() error) error {
	if inContainer {
		return ns.Do(fn)
	}
	return fn()
}
