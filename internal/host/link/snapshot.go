package link

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"
	"sync"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/ledger"
)

// Snapshot is the state of the host's links, addresses and routes, against which any number of records can be checked. It
// is read from the kernel at the first check.
type Snapshot struct {
	once      sync.Once
	err       error
	links     map[string]netlink.Link
	marked    map[string]netlink.Link
	ports     map[int]netlink.Protinfo
	addresses map[onLink]bool
	// routes has the routes with no gateway.
	routes map[onLink]bool
	// steered has the routes in SteeringTable.
	steered map[onLink]bool
	rules   kernel.PerFamily[Rules]
	// gateways has the bridges' addresses, and proxies has the proxy neighbour entries.
	gateways []onBridge
	proxies  map[onLink]bool
	// vlans lists the ports' VLANs on first use, since few networks have any.
	vlans func() (map[int32][]*nl.BridgeVlanInfo, error)
}

type onBridge struct {
	bridge netlink.Link
	prefix netip.Prefix
}

type onLink struct {
	index  int
	prefix netip.Prefix
}

func (s *Snapshot) take() {
	s.links, s.ports = map[string]netlink.Link{}, map[int]netlink.Protinfo{}
	s.addresses, s.routes = map[onLink]bool{}, map[onLink]bool{}
	s.marked = map[string]netlink.Link{}
	s.vlans = sync.OnceValues(listVLANs)
	links, linksErr := kernel.Dump(netlink.LinkList)
	bridges := map[int]netlink.Link{}
	for _, found := range links {
		if s.links[found.Attrs().Name] = found; found.Type() == "bridge" {
			bridges[found.Attrs().Index] = found
		} else if mark := markOf(found); strings.HasPrefix(mark, markText) {
			s.marked[mark] = found
		}
	}
	ports, portsErr := kernel.Dump(bridgePorts)
	for _, port := range ports {
		s.ports[port.Attrs().Index] = *port.Attrs().Protinfo
	}
	addresses, addressesErr := allAddresses()
	for _, address := range addresses {
		s.addresses[onLink{address.LinkIndex, kernel.Prefix(address.IPNet)}] = true
		if bridge := bridges[address.LinkIndex]; bridge != nil {
			s.gateways = append(s.gateways, onBridge{bridge, kernel.Prefix(address.IPNet)})
		}
	}
	proxies, proxiesErr := kernel.Dump(func() ([]netlink.Neigh, error) { return netlink.NeighProxyList(0, netlink.FAMILY_ALL) })
	s.proxies = map[onLink]bool{}
	for _, proxy := range proxies {
		s.proxies[onLink{proxy.LinkIndex, kernel.SingleIP(kernel.Addr(proxy.IP))}] = true
	}
	s.steered = map[onLink]bool{}
	noteRoute := func(route netlink.Route) bool {
		if isSteering(route) {
			s.steered[onLink{route.LinkIndex, kernel.Prefix(route.Dst)}] = true
		} else if route.Gw == nil {
			s.routes[onLink{route.LinkIndex, kernel.Prefix(route.Dst)}] = true
		}
		return true
	}
	_, routesErr := kernel.Dump(func() ([]struct{}, error) {
		anyTable := &netlink.Route{Table: unix.RT_TABLE_UNSPEC}
		return nil, netlink.RouteListFilteredIter(netlink.FAMILY_ALL, anyTable, netlink.RT_FILTER_TABLE, noteRoute)
	})
	for _, family := range kernel.Families {
		rules, err := GeneralRules(family)
		*s.rules.Of(family), routesErr = rules, errors.Join(routesErr, err)
	}
	if err := errors.Join(linksErr, portsErr, addressesErr, proxiesErr, routesErr); err != nil {
		s.err = fmt.Errorf("list links, addresses and routes: %w", err)
	}
}

// bridgePorts lists all bridge ports with their flags. vishvananda/netlink would list all ports again for each one.
func bridgePorts() (ports []netlink.Link, _ error) {
	request := nl.NewNetlinkRequest(unix.RTM_GETLINK, unix.NLM_F_DUMP)
	request.AddData(nl.NewIfInfomsg(unix.AF_BRIDGE))
	messages, err := request.Execute(unix.NETLINK_ROUTE, unix.RTM_NEWLINK)
	for _, message := range messages {
		port, err := netlink.LinkDeserialize(&unix.NlMsghdr{Type: unix.RTM_NEWLINK}, message)
		if err == nil && port.Attrs().Protinfo != nil {
			ports = append(ports, port)
		}
	}
	return ports, err
}

func (s *Snapshot) find(host ledger.HostLink) (netlink.Link, error) {
	s.once.Do(s.take)
	if found := s.links[host.Name]; found != nil && isMarked(found, host) {
		return found, s.err
	}
	return s.marked[host.MAC], s.err
}

// faults collects the errors of a check.
type faults []error

func (f *faults) unless(right bool, format string, args ...any) {
	if !right {
		*f = append(*f, fmt.Errorf(format, args...))
	}
}

// Check reports how the host's side of a veth differs from its record.
func (s *Snapshot) Check(veth ledger.Veth) error {
	port, err := s.find(veth.Host)
	if err != nil {
		return err
	} else if port == nil {
		return fmt.Errorf("the host's link %s is gone; restart the container", veth.Host.Name)
	}
	var f faults
	f.unless(port.Attrs().Name == veth.Host.Name, "%s has been renamed to %s", veth.Host.Name, port.Attrs().Name)
	f.unless(veth.MTU == 0 || port.Attrs().MTU == veth.MTU, "%s has the MTU %d, not %d", veth.Host.Name, port.Attrs().MTU, veth.MTU)
	f.checkUp(port)
	if veth.Routed != nil {
		s.checkRouted(&f, port, veth)
	} else {
		s.checkBridged(&f, port, veth)
	}
	s.checkSteering(&f, veth)
	return errors.Join(f...)
}

func (f *faults) checkUp(found netlink.Link) {
	name := found.Attrs().Name
	f.unless(found.Attrs().Flags&net.FlagUp != 0, "link %s is down", name)
	value, err := kernel.LinkSysctl("ipv6", name, "accept_ra").Get()
	// The host may have its routes from a router on somebody else's bridge.
	f.unless(err != nil || value == ignoreRA || found.Type() == "bridge" && !IsOwn(found),
		"%s accepts router advertisements from containers", name)
}

func (f *faults) checkForwarding(addr netip.Addr) {
	sysctl := kernel.Forwarding(kernel.FamilyOf(addr))
	value, _ := sysctl.Get()
	f.unless(value != "0", "%s is off", sysctl)
}

func (s *Snapshot) checkBridged(f *faults, port netlink.Link, veth ledger.Veth) {
	name, bridge := veth.Bridge.Name, s.links[veth.Bridge.Name]
	if f.unless(bridge != nil, "link %s does not exist", name); bridge == nil {
		return
	}
	f.checkUp(bridge)
	f.unless(port.Attrs().MasterIndex == bridge.Attrs().Index, "%s is not a port of bridge %s", veth.Host.Name, name)
	if flags, isPort := s.ports[port.Attrs().Index]; isPort {
		f.unless(!veth.Hairpin || flags.Hairpin, "%s is not in hairpin mode", veth.Host.Name)
		f.unless(!veth.Isolated || flags.Isolated, "%s is not isolated", veth.Host.Name)
	}
	f.unless(!veth.Bridge.Promisc || bridge.Attrs().RawFlags&unix.IFF_PROMISC != 0, "bridge %s is not promiscuous", name)
	if veth.VLANs != nil {
		s.checkVLANs(f, port, bridge, veth)
		if name, bridge = veth.Bridge.GatewayLink(), s.links[veth.Bridge.GatewayLink()]; bridge == nil {
			return
		}
	}
	for _, gateway := range veth.Bridge.Gateways {
		f.unless(s.addresses[onLink{bridge.Attrs().Index, gateway}], "bridge %s lacks the gateway %s", name, gateway)
		f.checkForwarding(gateway.Addr())
	}
	for _, gateway := range s.unrouted(bridge, veth.Bridge.Gateways) {
		f.unless(false, "the host has no route to %s on %s", gateway.Masked(), name)
	}
}

// unrouted returns the gateways whose subnet has lost its route to the bridge.
func (s *Snapshot) unrouted(bridge netlink.Link, gateways []netip.Prefix) []netip.Prefix {
	s.once.Do(s.take)
	return slices.DeleteFunc(slices.Clone(gateways), func(gateway netip.Prefix) bool {
		return s.err != nil || gateway.IsSingleIP() || s.routes[onLink{bridge.Attrs().Index, gateway.Masked()}]
	})
}

func (s *Snapshot) checkRouted(f *faults, port netlink.Link, veth ledger.Veth) {
	f.unless(macOf(port) == veth.HostMAC(), "%s has the MAC address %s, not %s", veth.Host.Name, macOf(port), veth.HostMAC())
	for _, gateway := range assignedGateways(*veth.Routed) {
		f.unless(s.addresses[onLink{port.Attrs().Index, gateway}], "%s lacks the gateway %s", veth.Host.Name, gateway)
	}
	for _, address := range veth.Addresses {
		f.unless(s.routes[onLink{port.Attrs().Index, kernel.SingleIP(address.Addr())}],
			"the host has no route to %s on %s", address.Addr(), veth.Host.Name)
		f.checkForwarding(address.Addr())
		for _, bridge := range s.missingProxyEntries(address.Addr()) {
			f.unless(false, "the host does not answer for %s on bridge %s", address.Addr(), bridge.Attrs().Name)
		}
	}
}

// CheckIsolated reports a port that has lost its isolation.
func (s *Snapshot) CheckIsolated(host ledger.HostLink) error {
	port, err := s.find(host)
	if port != nil && err == nil && !s.ports[port.Attrs().Index].Isolated {
		err = fmt.Errorf("%s is not isolated", host.Name)
	}
	return err
}
