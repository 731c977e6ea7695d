package client

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"github.com/insomniacslk/dhcp/dhcpv4"
	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/ledger"
)

// DefaultLease is the assumed duration of a lease whose duration is not known.
const DefaultLease = time.Hour

var (
	// errUnrelated marks a message that is no answer to the request.
	errUnrelated = errors.New("it is for another exchange")
	errRefused   = errors.New("refused")
)

// request is a message to servers, with what is needed to judge their answers.
type request struct {
	*dhcpv4.DHCPv4
	// server, if set, is the only one that may answer.
	server netip.Addr
	// held is the lease that is to be extended, if any.
	held     *ledger.Grant
	priority int
	// asked is when the request was made. The lease counts from then, since the server's clock
	// cannot have started sooner.
	asked ledger.Uptime
}

// read validates a message, which anybody on the network may have sent, and returns the lease that it grants.
func (q request) read(message []byte) (*ledger.Grant, error) {
	reply, err := decode(message)
	if err != nil || reply.OpCode != dhcpv4.OpcodeBootReply || reply.TransactionID != q.TransactionID ||
		!bytes.Equal(reply.ClientHWAddr, q.ClientHWAddr) {
		return nil, errUnrelated
	}
	id := reply.Options.Get(dhcpv4.OptionClientIdentifier)
	if id != nil && !bytes.Equal(id, q.Options.Get(dhcpv4.OptionClientIdentifier)) {
		return nil, errUnrelated
	}
	server, wanted := kernel.Addr(reply.ServerIdentifier()), dhcpv4.MessageTypeAck
	if q.MessageType() == dhcpv4.MessageTypeDiscover {
		wanted = dhcpv4.MessageTypeOffer
	}
	switch kind := reply.MessageType(); {
	case !isHost(server):
		return nil, errors.New("it names no server")
	case q.server.IsValid() && server != q.server:
		return nil, errUnrelated
	case kind == dhcpv4.MessageTypeNak && wanted == dhcpv4.MessageTypeAck:
		return nil, fmt.Errorf("server %s %w it, saying %.80q", server, errRefused, reply.Message())
	case kind != wanted:
		return nil, errUnrelated
	}
	grant := &ledger.Grant{Server: server, Transaction: binary.BigEndian.Uint32(reply.TransactionID[:])}
	if err := cmp.Or(q.readAddress(reply, grant), q.readTimes(reply, grant), q.readRoutes(reply, grant)); err != nil {
		return nil, fmt.Errorf("from server %s: %w", server, err)
	}
	return grant, nil
}

// decode also reads the options that have overflowed into the fields for a boot file and a server's name.
func decode(message []byte) (*dhcpv4.DHCPv4, error) {
	reply, err := dhcpv4.FromBytes(message)
	if err != nil {
		return nil, err
	}
	if overload := reply.Options.Get(dhcpv4.OptionOptionOverload); len(overload) == 1 {
		for i, field := range [][]byte{message[108:236], message[44:108]} {
			if overload[0]&(1<<i) != 0 {
				err = cmp.Or(err, reply.Options.FromBytes(field))
			}
		}
	}
	return reply, err
}

// isHost reports whether a machine on a network can have the address.
func isHost(addr netip.Addr) bool {
	return addr.Is4() && (addr.IsGlobalUnicast() || addr.IsLinkLocalUnicast()) && addr.As4()[0] != 0
}

func (q request) readAddress(reply *dhcpv4.DHCPv4, grant *ledger.Grant) error {
	addr := kernel.Addr(reply.YourIPAddr)
	bits, size := reply.SubnetMask().Size()
	if !reply.Options.Has(dhcpv4.OptionSubnetMask) && q.extends(addr) {
		bits, size = q.held.Address.Bits(), 32
	}
	grant.Address = netip.PrefixFrom(addr, bits)
	switch {
	case size != 32 || bits == 0:
		return errors.New("it has no valid subnet mask; ask for one under ipam.request")
	case !isHost(addr), bits < 31 && (addr == grant.Address.Masked().Addr() || addr == kernel.LastOf(grant.Address)):
		return fmt.Errorf("%s is not an address for a host", grant.Address)
	}
	return nil
}

func (q request) extends(addr netip.Addr) bool {
	return q.held != nil && q.held.Address.Addr() == addr
}

func (q request) readTimes(reply *dhcpv4.DHCPv4, grant *ledger.Grant) error {
	length := reply.IPAddressLeaseTime(DefaultLease)
	if length <= 0 {
		return errors.New("its lease has no length")
	}
	rebind, renew := reply.IPAddressRebindingTime(0), reply.IPAddressRenewalTime(0)
	if rebind <= 0 || rebind >= length {
		rebind = length / 100 * 85
	}
	if renew <= 0 || renew > rebind {
		renew = min(length/2, rebind)
	}
	grant.Renew, grant.Rebind, grant.Expire = q.asked.Add(renew), q.asked.Add(rebind), q.asked.Add(length)
	return nil
}

func (q request) readRoutes(reply *dhcpv4.DHCPv4, grant *ledger.Grant) (err error) {
	// Some servers write 0.0.0.0 for no router.
	if routers := reply.Router(); len(routers) > 0 && isHost(kernel.Addr(routers[0])) {
		grant.Gateway = kernel.Addr(routers[0])
	}
	if classless := reply.Options.Get(dhcpv4.OptionClasslessStaticRoute); len(classless) > 0 {
		grant.Routes, err = classlessRoutes(classless)
	} else if grant.Routes, err = classfulRoutes(reply.Options.Get(dhcpv4.OptionStaticRoutingTable)); grant.Gateway.IsValid() {
		grant.Routes = append(grant.Routes, cni.Route{Dst: netip.PrefixFrom(netip.IPv4Unspecified(), 0), Gateway: grant.Gateway})
	}
	for i := range grant.Routes {
		route := &grant.Routes[i]
		if route.Priority = q.priority; route.Gateway.IsUnspecified() {
			route.Scope = new(unix.RT_SCOPE_LINK)
		} else if !isHost(route.Gateway) {
			return fmt.Errorf("%s cannot be the gateway to %s", route.Gateway, route.Dst)
		}
	}
	// Routes are added in order, and a gateway may be reached by one that has none.
	slices.SortStableFunc(grant.Routes, func(a, b cni.Route) int { return *cmp.Or(b.Scope, new(0)) - *cmp.Or(a.Scope, new(0)) })
	// Some servers leave unchanged options out of a renewal.
	if len(grant.Routes) == 0 && q.extends(grant.Address.Addr()) {
		grant.Gateway, grant.Routes = q.held.Gateway, q.held.Routes
	}
	return err
}

func classlessRoutes(option []byte) (routes []cni.Route, _ error) {
	var listed dhcpv4.Routes
	if err := listed.FromBytes(option); err != nil {
		return nil, fmt.Errorf("option 121: %w", err)
	}
	for _, route := range listed {
		routes = append(routes, cni.Route{Dst: kernel.Prefix(route.Dest).Masked(), Gateway: kernel.Addr(route.Router)})
	}
	return routes, nil
}

func classfulRoutes(option []byte) (routes []cni.Route, _ error) {
	if len(option)%8 != 0 {
		return nil, errors.New("option 33 is not pairs of addresses")
	}
	for pair := range slices.Chunk(option, 8) {
		bits := 24
		if pair[0] < 128 {
			bits = 8
		} else if pair[0] < 192 {
			bits = 16
		}
		// The option may not name the default route.
		if dst := kernel.Addr(pair[:4]); !dst.IsUnspecified() {
			routes = append(routes, cni.Route{Dst: netip.PrefixFrom(dst, bits).Masked(), Gateway: kernel.Addr(pair[4:])})
		}
	}
	return routes, nil
}
