package link

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/vishvananda/netlink"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cni"
)

// Master returns the link of that name, or with none that of the first default route. It looks in the caller's namespace.
func Master(name string) (*netlink.LinkAttrs, error) {
	if name != "" {
		found, err := byName(name)
		if found == nil {
			return nil, cmp.Or(err, cni.InvalidConfig.Errorf("master: there is no link %s; create it, or name another", name))
		}
		return found.Attrs(), nil
	}
	routes, err := listMainRoutes(netlink.FAMILY_ALL)
	if i := slices.IndexFunc(routes, func(r netlink.Route) bool { return kernel.Prefix(r.Dst).Bits() <= 0 && r.LinkIndex != 0 }); i >= 0 {
		if found, err := netlink.LinkByIndex(routes[i].LinkIndex); err == nil {
			return found.Attrs(), nil
		}
	}
	return nil, cmp.Or(err, cni.InvalidConfig.Errorf("master: it is not set, and there is no default route to take the link of; name one"))
}

// MasterIn names the one link that has an address in a subnet. A macvlan or an
// ipvlan, by which hosts often reach their own containers, stands for its master.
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
		if holder == nil || !subnet.Contains(kernel.Addr(address.IP)) || holder.Attrs().EncapType != "ether" || holder.Type() == "dummy" {
			continue
		}
		if parent := byIndex[holder.Attrs().ParentIndex]; (holder.Type() == "macvlan" || holder.Type() == "ipvlan") && holder.Attrs().NetNsID < 0 && parent != nil {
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
	return "", cni.InvalidConfig.Errorf("masterSubnet: %s each have an address in %s; narrow it, or set master", strings.Join(names, " and "), subnet)
}

// InMasterNamespace runs fn in the namespace that has a sublink's master.
func InMasterNamespace(inContainer bool, ns *kernel.Namespace, fn func() error) error {
	if inContainer {
		return ns.Do(fn)
	}
	return fn()
}
