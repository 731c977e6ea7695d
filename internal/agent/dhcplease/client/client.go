// Package client speaks DHCP, one exchange at a time. It keeps no state: each
// exchange follows from a recorded lease, and yields the next one to record.
//
// Messages are encoded by insomniacslk/dhcp. Its client, nclient4, does not do the exchange, because in a trial it:
//   - sent a renewal to the Ethernet broadcast address and from 0.0.0.0, where RFC 2131 wants a unicast from the lease;
//   - lost the options that a server had put in the boot file field: it kept 5 of 13 bytes, with no mask or router;
//   - sent a request once in 10 s instead of four times, while an unusable answer came every half second.
//
// Nor does it say which neighbour an answer came from, which DEL needs to send the release without ARP.
package client

import (
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"net"
	"net/netip"
	"os"
	"time"

	"github.com/insomniacslk/dhcp/dhcpv4"
	"github.com/insomniacslk/dhcp/iana"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/host/dhcp"
	"github.com/cleatnet/cleat/internal/host/link"
	"github.com/cleatnet/cleat/internal/ledger"
)

// Client has the flags of `dhcp daemon` that affect the protocol.
type Client struct {
	// Broadcast asks servers to broadcast their answers.
	Broadcast bool
	// Timeout limits one exchange, ResendMax limits the pause between two exchanges, and
	// ResendTimeout limits a whole ADD.
	Timeout, ResendMax, ResendTimeout time.Duration
}

// Default has the reference daemon's values.
var Default = Client{Timeout: 10 * time.Second, ResendMax: 62 * time.Second, ResendTimeout: 208 * time.Second}

// Pause returns the time to wait after a number of failures in a row. Its
// jitter keeps the clients that one outage has hit from coming back together.
func (c Client) Pause(failures int) time.Duration {
	const quick = 4
	pause := 2 * time.Second << min(max(0, failures-quick), 20)
	return max(min(pause, c.ResendMax)-time.Second+rand.N(2*time.Second), time.Second/2)
}

// Wire is a container's interface, open for an exchange.
type Wire struct {
	socket *dhcp.Socket
	mac    string
	// ifLeased wraps each send, and skips it if the lease has been removed.
	ifLeased func(send func() error) error
}

// Connect opens the interface of a lease, which ADD has already set up.
func Connect(ns *kernel.Namespace, iface ledger.DHCPLink, ifLeased func(send func() error) error) (*Wire, error) {
	w := &Wire{ifLeased: ifLeased}
	err := ns.Do(func() (err error) {
		if w.mac, err = link.LeasedMAC(iface); err == nil {
			w.socket, err = dhcp.Open(iface.Index)
		}
		return err
	})
	if err != nil {
		return nil, err
	} else if err := w.socket.Listen(); err != nil {
		w.Close()
		return nil, err
	}
	return w, nil
}

// Close closes the socket, which releases the container's namespace.
func (w *Wire) Close() { w.socket.Close() }

// Advance makes the next exchange that the lease needs. It returns the updated lease, even with an error.
func (c Client) Advance(ctx context.Context, wire *Wire, lease ledger.DHCP) (_ ledger.DHCP, err error) {
	// A unicast answer might not arrive: the server sends it to the recorded MAC address, which may have changed, and
	// ipvlan delivers by an IP address that the interface does not have yet.
	c.Broadcast = c.Broadcast || lease.Link.Shared || wire.mac != lease.Link.MAC
	var grant *ledger.Grant
	switch held, offer := lease.Held(), lease.Offer; {
	case held != nil:
		if grant, err = c.extend(ctx, wire, lease); err == nil {
			lease.Grant = grant
		}
		lease.Lost = errors.Is(err, errRefused)
	case offer != nil:
		q := c.request(lease, dhcpv4.MessageTypeRequest, offer.Transaction)
		q.UpdateOption(dhcpv4.OptRequestedIPAddress(offer.Address.Addr().AsSlice()))
		q.UpdateOption(dhcpv4.OptServerIdentifier(offer.Server.AsSlice()))
		q.server, lease.Offer = offer.Server, nil
		if grant, err = wire.exchange(ctx, q, dhcp.Broadcast(netip.IPv4Unspecified(), q.ToBytes()), c.Timeout); err != nil {
			return lease, fmt.Errorf("request %s: %w", offer.Address, err)
		}
		lease.Grant, lease.Lost = grant, false
	default:
		q := c.request(lease, dhcpv4.MessageTypeDiscover, rand.Uint32())
		if lease.Grant != nil {
			q.UpdateOption(dhcpv4.OptRequestedIPAddress(lease.Grant.Address.Addr().AsSlice()))
		}
		if lease.Offer, err = wire.exchange(ctx, q, dhcp.Broadcast(netip.IPv4Unspecified(), q.ToBytes()), c.Timeout); err != nil {
			err = fmt.Errorf("look for a DHCP server: %w", err)
		}
	}
	return lease, err
}

// extend renews the lease with its own server until it is time to rebind, and after that asks any server.
func (c Client) extend(ctx context.Context, wire *Wire, lease ledger.DHCP) (*ledger.Grant, error) {
	held := lease.Grant
	c.Broadcast = false // The container has an address to answer to.
	q := c.request(lease, dhcpv4.MessageTypeRequest, rand.Uint32())
	q.ClientIPAddr, q.held = held.Address.Addr().AsSlice(), held
	verb, datagram, left := "rebind", dhcp.Broadcast(held.Address.Addr(), q.ToBytes()), held.Expire.Until()
	if held.Rebind.Until() > 0 {
		verb, datagram, left, q.server = "renew", dhcp.Unicast(*held, q.ToBytes()), held.Rebind.Until(), held.Server
	}
	// A lease that expired while nobody was renewing it gets the full timeout, since the server usually still has it.
	if left > 0 {
		c.Timeout = min(c.Timeout, max(left, time.Second))
	}
	grant, err := wire.exchange(ctx, q, datagram, c.Timeout)
	if err != nil {
		return nil, fmt.Errorf("%s %s: %w", verb, held.Address, err)
	}
	return grant, nil
}

func (c Client) request(lease ledger.DHCP, kind dhcpv4.MessageType, transaction uint32) request {
	mac, _ := net.ParseMAC(lease.Link.MAC)
	message := &dhcpv4.DHCPv4{
		OpCode: dhcpv4.OpcodeBootRequest, HWType: iana.HWTypeEthernet, ClientHWAddr: mac, Options: dhcpv4.Options{},
	}
	binary.BigEndian.PutUint32(message.TransactionID[:], transaction)
	maps.Copy(message.Options, lease.Options)
	if message.UpdateOption(dhcpv4.OptMessageType(kind)); c.Broadcast {
		message.SetBroadcast()
	}
	return request{DHCPv4: message, priority: lease.Priority, asked: ledger.Now()}
}

// release returns the message that ends a grant.
func (q request) release(grant *ledger.Grant) []byte {
	message := *q.DHCPv4
	message.Flags, message.ClientIPAddr = 0, grant.Address.Addr().AsSlice()
	binary.BigEndian.PutUint32(message.TransactionID[:], rand.Uint32())
	message.Options = dhcpv4.OptionsFromList(dhcpv4.OptMessageType(dhcpv4.MessageTypeRelease),
		dhcpv4.OptServerIdentifier(grant.Server.AsSlice()), dhcpv4.OptClientIdentifier(q.Options.Get(dhcpv4.OptionClientIdentifier)))
	return message.ToBytes()
}

// exchange sends a datagram repeatedly until it gets a valid answer. The first retry comes soon, since a
// new link may lose a packet.
func (w *Wire) exchange(ctx context.Context, q request, datagram dhcp.Datagram, timeout time.Duration) (*ledger.Grant, error) {
	defer context.AfterFunc(ctx, w.Close)()
	var unusable error
	for end, wait := time.Now().Add(timeout), time.Second; time.Now().Before(end); wait *= 2 {
		if err := w.ifLeased(func() error { return w.socket.Send(datagram, 0) }); err != nil {
			return nil, cmp.Or(ctx.Err(), err)
		}
		for deadline := time.Now().Add(min(wait, time.Until(end))); ; {
			message, neighbour, err := w.socket.Receive(deadline)
			if errors.Is(err, os.ErrDeadlineExceeded) {
				break
			} else if err != nil {
				return nil, cmp.Or(ctx.Err(), err)
			}
			switch grant, err := q.read(message); {
			case err == nil:
				grant.NextHop, grant.Release = neighbour.String(), q.release(grant)
				return grant, nil
			case errors.Is(err, errRefused):
				return nil, err
			case !errors.Is(err, errUnrelated):
				unusable = err // A valid answer may still follow.
			}
		}
	}
	if unusable != nil {
		return nil, fmt.Errorf("the only answer was unusable: %w", unusable)
	}
	return nil, errors.New("no answer")
}
