package policytest

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"strings"
	"sync/atomic"
	"time"

	"golang.org/x/net/dns/dnsmessage"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/policy"
	"github.com/cleatnet/cleat/internal/policy/source"
	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

// AddressRecord returns an A or an AAAA record.
func AddressRecord(name string, addr netip.Addr, ttl uint32) dnsmessage.Resource {
	if addr.Is4() {
		return record(name, ttl, &dnsmessage.AResource{A: addr.As4()})
	}
	return record(name, ttl, &dnsmessage.AAAAResource{AAAA: addr.As16()})
}

// AliasRecord returns a CNAME record.
func AliasRecord(name, target string, ttl uint32) dnsmessage.Resource {
	return record(name, ttl, &dnsmessage.CNAMEResource{CNAME: dnsmessage.MustNewName(target + ".")})
}

func record(name string, ttl uint32, body dnsmessage.ResourceBody) dnsmessage.Resource {
	return dnsmessage.Resource{
		Header: dnsmessage.ResourceHeader{Name: dnsmessage.MustNewName(name + "."), Class: dnsmessage.ClassINET, TTL: ttl}, Body: body,
	}
}

var queries atomic.Uint32

// Query returns a question for a name's addresses of one family, with an ID of its own.
func Query(name string, family kernel.Family) []byte {
	return pack(dnsmessage.Message{
		Header: dnsmessage.Header{ID: uint16(queries.Add(1)), RecursionDesired: true},
		Questions: []dnsmessage.Question{{
			Name: dnsmessage.MustNewName(name + "."), Type: kernel.Pick(family, dnsmessage.TypeA, dnsmessage.TypeAAAA), Class: dnsmessage.ClassINET,
		}},
	})
}

func pack(message dnsmessage.Message) []byte {
	packed, err := message.Pack()
	if err != nil {
		panic(err)
	}
	return packed
}

// Zone returns the answer section for a name, in the letter case in which it was asked.
type Zone func(name string) []dnsmessage.Resource

// Respond answers a query with the zone's aliases, and its addresses of the family that was asked for.
func (z Zone) Respond(query []byte) []byte {
	var message dnsmessage.Message
	if message.Unpack(query) != nil || len(message.Questions) != 1 {
		return nil
	}
	message.Response = true
	for _, r := range z(strings.TrimSuffix(message.Questions[0].Name.String(), ".")) {
		if addr := addressIn(r); !addr.IsValid() || addr.Is4() == (message.Questions[0].Type == dnsmessage.TypeA) {
			message.Answers = append(message.Answers, r)
		}
	}
	return pack(message)
}

func addressIn(r dnsmessage.Resource) netip.Addr {
	switch body := r.Body.(type) {
	case *dnsmessage.AResource:
		return netip.AddrFrom4(body.A)
	case *dnsmessage.AAAAResource:
		return netip.AddrFrom16(body.AAAA)
	}
	return netip.Addr{}
}

// Framed returns a message as TCP carries it.
func Framed(message []byte) []byte {
	return append(binary.BigEndian.AppendUint16(nil, uint16(len(message))), message...)
}

func readFramed(conn io.Reader) ([]byte, error) {
	var size uint16
	err := binary.Read(conn, binary.BigEndian, &size)
	message := make([]byte, size)
	if err == nil {
		_, err = io.ReadFull(conn, message)
	}
	return message, err
}

// Serve is a DNS server on each address of an end, for UDP and TCP. It truncates nothing, so a large answer comes in fragments.
func (z Zone) Serve(t nettest.TB, at End) {
	t.Helper()
	for _, addr := range at.Addresses {
		var socket *net.UDPConn
		var listener net.Listener
		at.Must(func() (err error) {
			address := netip.AddrPortFrom(addr, 53)
			if socket, err = net.ListenUDP("udp", net.UDPAddrFromAddrPort(address)); err == nil {
				listener, err = net.Listen("tcp", address.String())
			}
			return err
		})
		t.Cleanup(func() { _, _ = socket.Close(), listener.Close() })
		_ = socket.SetReadBuffer(4 << 20)
		go func() {
			query := make([]byte, 512)
			for size, peer, err := socket.ReadFrom(query); err == nil; size, peer, err = socket.ReadFrom(query) {
				_, _ = socket.WriteTo(z.Respond(query[:size]), peer)
			}
		}()
		go func() {
			for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
				go func() {
					defer conn.Close()
					for query, err := readFramed(conn); err == nil; query, err = readFramed(conn) {
						_, _ = conn.Write(Framed(z.Respond(query)))
					}
				}()
			}
		}()
	}
}

// LookUp asks a resolver for a name's addresses of both families at once, over "udp" or "tcp". It asks only once.
func (e End) LookUp(protocol string, resolver netip.Addr, name string) ([]netip.Addr, error) {
	return e.LookUpWithin(answerTimeout, protocol, resolver, name)
}

// LookUpWithin is LookUp with a timeout of the caller's, which is scaled.
func (e End) LookUpWithin(timeout time.Duration, protocol string, resolver netip.Addr, name string) (all []netip.Addr, _ error) {
	var conn net.Conn
	if err := e.Do(func() (err error) {
		conn, err = net.DialTimeout(protocol, netip.AddrPortFrom(resolver, 53).String(), nettest.Scaled(timeout))
		return err
	}); err != nil {
		return nil, err
	}
	defer conn.Close()
	err := conn.SetDeadline(time.Now().Add(nettest.Scaled(timeout)))
	for _, family := range kernel.Families {
		query := Query(name, family)
		if protocol == "tcp" {
			query = Framed(query)
		}
		_, writeErr := conn.Write(query)
		err = errors.Join(err, writeErr)
	}
	for i := 0; i < len(kernel.Families) && err == nil; i++ {
		var message dnsmessage.Message
		if message, err = readAnswer(conn); err == nil {
			for _, r := range message.Answers {
				if addr := addressIn(r); addr.IsValid() {
					all = append(all, addr)
				}
			}
		}
	}
	if err != nil {
		return nil, fmt.Errorf("ask %s for %s over %s: %w", resolver, name, protocol, err)
	}
	return all, nil
}

func readAnswer(conn net.Conn) (message dnsmessage.Message, err error) {
	raw := make([]byte, 1<<16)
	if _, stream := conn.(*net.TCPConn); stream {
		raw, err = readFramed(conn)
	} else {
		var size int
		size, err = conn.Read(raw)
		raw = raw[:size]
	}
	if err == nil {
		err = message.Unpack(raw)
	}
	return message, err
}

// AllowDomains returns a policy that lets the pods of all namespaces reach port 53 and some domains, and nothing else.
func AllowDomains(name string, domains ...string) *ClusterPolicy {
	everywhere := []source.ClusterPeer{{Networks: []string{"0.0.0.0/0", "::/0"}}}
	dns := []source.Protocol{
		asProtocol(source.Port{Protocol: "UDP", Port: source.PortID{Number: 53}}), asProtocol(source.Port{Port: source.PortID{Number: 53}}),
	}
	return &ClusterPolicy{Kind: ClusterKind, Name: name, Spec: source.ClusterNetworkPolicy{
		Tier: "Admin", Subject: source.PodSet{Namespaces: new(policy.Selector)},
		Egress: []source.ClusterRule{
			{Action: "Accept", To: everywhere, Protocols: dns},
			{Action: "Accept", To: []source.ClusterPeer{{DomainNames: domains}}},
			{Action: "Deny", To: everywhere},
		},
	}}
}
