package link

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"slices"
	"strings"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/kernel"
	"github.com/cleatnet/cleat/internal/ledger"
)

// A sublink rests on a master, and has no end on the host.

// MacvlanModes has the kernel's number for each.
var MacvlanModes = map[string]netlink.MacvlanMode{
	"bridge": netlink.MACVLAN_MODE_BRIDGE, "private": netlink.MACVLAN_MODE_PRIVATE, "vepa": netlink.MACVLAN_MODE_VEPA, "passthru": netlink.MACVLAN_MODE_PASSTHRU,
}

// NewSublink returns the name that an attachment's sublink is born with, and its mark.
func NewSublink(tag ledger.Tag) ledger.HostLink { return marked("sub", tag) }

// sublinkAlias has the name too, which finds the link when its record is lost.
func sublinkAlias(mark ledger.HostLink) string { return aliasPrefix + mark.Name + " " + mark.MAC }

// isSublinkOf reports whether any ADD of the mark's attachment made the link.
func isSublinkOf(found netlink.Link, mark ledger.HostLink) bool {
	return found.Attrs().Name == mark.Name || strings.HasPrefix(found.Attrs().Alias, sublinkAlias(ledger.HostLink{Name: mark.Name}))
}

// Master returns the link of that name, or with none that of the first default route. It looks in the caller's namespace.
func Master(name string) (*netlink.LinkAttrs, error) {
	if name != "" {
		found, err := byName(name)
		if found == nil {
			return nil, cmp.Or(err, cni.InvalidConfig.Errorf("master: there is no link %s; create it, or name another", name))
		}
		return found.Attrs(), nil
	}
	routes, err := kernel.Dump(func() ([]netlink.Route, error) { return netlink.RouteList(nil, netlink.FAMILY_ALL) })
	if i := slices.IndexFunc(routes, func(r netlink.Route) bool { return kernel.Prefix(r.Dst).Bits() <= 0 && r.LinkIndex != 0 }); i >= 0 {
		if found, err := netlink.LinkByIndex(routes[i].LinkIndex); err == nil {
			return found.Attrs(), nil
		}
	}
	return nil, cmp.Or(err, cni.InvalidConfig.Errorf("master: it is not set, and there is no default route to take the link of; name one"))
}

// WhereMaster runs fn in the namespace that has a sublink's master.
func WhereMaster(inContainer bool, ns *kernel.Namespace, fn func() error) error {
	if inContainer {
		return ns.Do(fn)
	}
	return fn()
}

// MakeSublink gives a container its interface. It also completes one that was made with Down set.
func MakeSublink(sub ledger.Sublink, ns *kernel.Namespace, ifName string) error {
	var inner netlink.Link
	err := ns.Do(func() (err error) { inner, err = byName(ifName); return err })
	switch {
	case err != nil:
	case inner == nil:
		err = createSublink(sub, ns, ifName)
	case !isSublinkOf(inner, sub.Mark):
		return fmt.Errorf("the container already has an interface %s, which is not this attachment's; use another CNI_IFNAME", ifName)
	case inner.Attrs().Alias != sublinkAlias(sub.Mark): // It has lost its record.
		if err = DeleteSublink(sub, ns, 0); err == nil {
			err = createSublink(sub, ns, ifName)
		}
	}
	if err != nil || sub.Down {
		return err
	}
	return ns.Do(func() error {
		if err := configure(sub.Inside, ifName, false); err != nil {
			return fmt.Errorf("in the container: %w", err)
		} else if len(sub.Addresses) == 0 {
			return nil
		}
		inner, err := finish(sub.Inside, ifName)
		if cni.CodeOf(err) == cni.TryAgainLater {
			return fmt.Errorf("%w; see that its master, %s, is up and has a carrier", err, sub.Master)
		} else if err != nil {
			return err
		}
		return announce(inner, sub.Addresses)
	})
}

func createSublink(sub ledger.Sublink, ns *kernel.Namespace, ifName string) error {
	// It is born in the container, under a name that neither side can have, since old kernels look for that on both.
	attrs := netlink.NewLinkAttrs()
	attrs.Name, attrs.MTU, attrs.Namespace = sub.Mark.Name, sub.MTU, netlink.NsFd(ns.FD())
	attrs.HardwareAddr, _ = net.ParseMAC(sub.MAC)
	err := WhereMaster(sub.InContainer, ns, func() error {
		master, err := Master(sub.Master)
		if err != nil {
			return err
		}
		attrs.ParentIndex = master.Index
		return netlink.LinkAdd(&netlink.Macvlan{LinkAttrs: attrs, Mode: MacvlanModes[sub.Mode], BCQueueLen: sub.BroadcastQueue})
	})
	switch {
	case errors.Is(err, unix.EOPNOTSUPP):
		return fmt.Errorf("create a %s: %w; load the kernel module %[1]s", sub.Kind, err)
	case errors.Is(err, unix.EBUSY), errors.Is(err, unix.EINVAL):
		return fmt.Errorf("create a %s on %s: %w; the master must be an Ethernet link that is in no bridge or bond, and in passthru mode have no other", sub.Kind, sub.Master, err)
	case err != nil:
		return fmt.Errorf("create a %s on %s: %w", sub.Kind, sub.Master, err)
	}
	return ns.Do(func() error {
		born, err := need(sub.Mark.Name)
		if err == nil {
			err = cmp.Or(netlink.LinkSetAlias(born, sublinkAlias(sub.Mark)), netlink.LinkSetName(born, ifName))
		}
		if err != nil {
			return fmt.Errorf("name the container's %s: %w", ifName, err)
		}
		return nil
	})
}

// DeleteSublink removes one by its mark, whatever it is called by now. With no
// way into the namespace it goes by the ID, since the link would keep its address.
func DeleteSublink(sub ledger.Sublink, ns *kernel.Namespace, id kernel.NamespaceID) error {
	request := func(kind, flags, index int) ([][]byte, error) {
		r, header := nl.NewNetlinkRequest(kind, flags), nl.NewIfInfomsg(unix.AF_UNSPEC)
		header.Index = int32(index)
		if r.AddData(header); ns == nil {
			r.AddData(nl.NewRtAttr(unix.IFLA_TARGET_NETNSID, nl.Uint32Attr(uint32(id))))
		}
		return r.Execute(unix.NETLINK_ROUTE, 0)
	}
	remove := func() error {
		messages, err := kernel.Dump(func() ([][]byte, error) { return request(unix.RTM_GETLINK, unix.NLM_F_DUMP, 0) })
		for _, message := range messages {
			found, _ := netlink.LinkDeserialize(nil, message)
			if found != nil && isSublinkOf(found, sub.Mark) {
				_, err = request(unix.RTM_DELLINK, unix.NLM_F_ACK, found.Attrs().Index)
			}
		}
		// EINVAL: the namespace has ended.
		if err != nil && !errors.Is(err, unix.ENODEV) && !errors.Is(err, unix.EINVAL) {
			return fmt.Errorf("delete the container's %s: %w", cmp.Or(sub.Kind, "interface"), err)
		}
		return nil
	}
	if ns != nil {
		return ns.Do(remove)
	}
	// Linux 4.15 lists by ID, and would then delete the host's link of that index. It lacks the look-up by ID too.
	if !id.CanLookUp() {
		return nil
	}
	return remove()
}

// CheckSublink reports a macvlan whose mode is not the wanted one.
func CheckSublink(ns *kernel.Namespace, ifName, mode string) error {
	return ns.Do(func() error {
		inner, err := byName(ifName)
		if macvlan, ok := inner.(*netlink.Macvlan); ok && macvlan.Mode != MacvlanModes[mode] {
			return fmt.Errorf("%s is not in %s mode", ifName, mode)
		}
		return err
	})
}

// MACOf returns the address that a container's interface has.
func MACOf(ns *kernel.Namespace, ifName string) (mac string, _ error) {
	err := ns.Do(func() error {
		inner, err := need(ifName)
		if err == nil {
			mac = inner.Attrs().HardwareAddr.String()
		}
		return err
	})
	return mac, err
}
