package client

import (
	"bytes"
	"errors"
	"fmt"
	"maps"
	"net"
	"strings"
	"testing"
	"time"

	"github.com/insomniacslk/dhcp/dhcpv4"

	"github.com/cleatnet/cleat/internal/ledger"
)

func newRequest() request {
	lease := ledger.DHCP{Link: ledger.DHCPLink{MAC: "02:00:00:00:00:01"}, Options: map[uint8][]byte{61: []byte("\x00id")}}
	q := Default.request(lease, dhcpv4.MessageTypeRequest, 7)
	q.asked = 0
	return q
}

type options = dhcpv4.Options

// ack is a sound answer to request, but for the changes. A nil option is left out.
func ack(addr string, changes options) []byte {
	reply := *newRequest().DHCPv4
	reply.OpCode, reply.YourIPAddr = dhcpv4.OpcodeBootReply, net.ParseIP(addr)
	reply.Options = options{53: {5}, 54: {10, 0, 0, 1}, 1: {255, 255, 255, 0}, 51: {0, 0, 0, 100}}
	maps.Copy(reply.Options, changes)
	maps.DeleteFunc(reply.Options, func(_ uint8, value []byte) bool { return value == nil })
	return reply.ToBytes()
}

func patched(message []byte, at int, with ...byte) []byte {
	copy(message[at:], with)
	return message
}

const addr = "10.0.0.5"

var replies = map[string]struct {
	message []byte
	want    string
}{
	"plain":              {ack(addr, nil), "10.0.0.5/24 50s 1m25s 1m40s []"},
	"no length":          {ack(addr, options{51: nil}), "30m0s 51m0s 1h0m0s"},
	"endless":            {ack(addr, options{51: {255, 255, 255, 255}}), "596523h14m7.5s 1014089h30m0.75s 1193046h28m15s"},
	"own times":          {ack(addr, options{58: {0, 0, 0, 10}, 59: {0, 0, 0, 20}}), " 10s 20s "},
	"times out of order": {ack(addr, options{58: {0, 0, 0, 90}, 59: {0, 0, 0, 200}}), " 50s 1m25s "},
	"zero length":        {ack(addr, options{51: {0, 0, 0, 0}}), "no length"},
	"two routers":        {ack(addr, options{3: {10, 0, 0, 1, 10, 0, 0, 2}}), "[0.0.0.0/0 via 10.0.0.1]"},
	"null router":        {ack(addr, options{3: {0, 0, 0, 0}}), "[]"},
	"classful":           {ack(addr, options{33: {192, 168, 1, 9, 10, 0, 0, 2, 0, 0, 0, 0, 10, 0, 0, 2}}), "[192.168.1.0/24 via 10.0.0.2]"},
	"corrupt classful":   {ack(addr, options{33: {10, 0, 0}}), "option 33"},
	"classless alone":    {ack(addr, options{3: {10, 0, 0, 1}, 121: {9, 10, 255, 10, 0, 0, 2}}), "[10.128.0.0/9 via 10.0.0.2]"},
	"direct first":       {ack(addr, options{121: {0, 9, 9, 9, 9, 32, 9, 9, 9, 9, 0, 0, 0, 0}}), "[9.9.9.9/32 via 0.0.0.0 0.0.0.0/0 via 9.9.9.9]"},
	"corrupt classless":  {ack(addr, options{121: {24, 10, 1, 2, 10}}), "option 121"},
	"long prefix":        {ack(addr, options{121: {33, 1, 2, 3, 4, 5, 10, 0, 0, 2}}), "option 121"},
	"multicast gateway":  {ack(addr, options{121: {0, 224, 0, 0, 1}}), "cannot be the gateway"},
	"overflowed":         {patched(ack(addr, options{52: {1}}), 108, 3, 4, 10, 0, 0, 3, 255), "[0.0.0.0/0 via 10.0.0.3]"},
	"no mask":            {ack(addr, options{1: nil}), "subnet mask"},
	"mask with holes":    {ack(addr, options{1: {255, 0, 255, 0}}), "subnet mask"},
	"empty mask":         {ack(addr, options{1: {0, 0, 0, 0}}), "subnet mask"},
	"no address":         {ack("0.0.0.0", nil), "not an address for a host"},
	"loopback":           {ack("127.0.0.2", nil), "not an address for a host"},
	"broadcast":          {ack("10.0.0.255", nil), "not an address for a host"},
	"no server":          {ack(addr, options{54: nil}), "names no server"},
	"refusal":            {ack("0.0.0.0", options{53: {6}, 56: []byte("no\nway")}), `refused it, saying "no\nway"`},
	"an offer":           {ack(addr, options{53: {2}}), "another exchange"},
	"another client":     {ack(addr, options{61: []byte("other")}), "another exchange"},
	"another MAC":        {patched(ack(addr, nil), 33, 2), "another exchange"},
	"another exchange":   {patched(ack(addr, nil), 7, 8), "another exchange"},
	"a request":          {patched(ack(addr, nil), 0, 1), "another exchange"},
	"cut":                {ack(addr, nil)[:100], "another exchange"},
}

func TestRead(t *testing.T) {
	for name, c := range replies {
		grant, err := newRequest().read(c.message)
		got := fmt.Sprint(err)
		if err == nil {
			var routes []string
			for _, route := range grant.Routes {
				routes = append(routes, fmt.Sprint(route.Dst, " via ", route.Gateway))
			}
			got = fmt.Sprint(grant.Address, time.Duration(grant.Renew), time.Duration(grant.Rebind), time.Duration(grant.Expire), routes)
		}
		if !strings.Contains(got, c.want) {
			t.Errorf("%s: got %s, want %s", name, got, c.want)
		}
	}
}

func TestRenewalHeedsOnlyItsServer(t *testing.T) {
	q := newRequest()
	held, err := q.read(ack(addr, options{3: {10, 0, 0, 1}}))
	if err != nil {
		t.Fatal(err)
	}
	q.held, q.server = held, held.Server
	if _, err := q.read(ack("0.0.0.0", options{53: {6}, 54: {10, 0, 0, 2}})); !errors.Is(err, errUnrelated) {
		t.Errorf("another's refusal: %v", err)
	}
	if grant, err := q.read(ack(addr, options{1: nil})); err != nil || grant.Address != held.Address || len(grant.Routes) != 1 {
		t.Errorf("a terse renewal: %+v, %v", grant, err)
	}
}

func TestPause(t *testing.T) {
	for failures, seconds := range map[int]time.Duration{1: 2, 4: 2, 5: 4, 6: 8, 8: 32, 9: 62, 1000: 62} {
		if got := Default.Pause(failures); (got - seconds*time.Second).Abs() > time.Second {
			t.Errorf("after %d failures: got %v, want about %d s", failures, got, seconds)
		}
	}
}

func FuzzRead(f *testing.F) {
	for _, c := range replies {
		f.Add(c.message)
	}
	f.Fuzz(func(t *testing.T, message []byte) {
		grant, err := newRequest().read(bytes.Clone(message))
		if err != nil {
			return
		}
		if !grant.Address.IsValid() || !isHost(grant.Address.Addr()) || !isHost(grant.Server) || grant.Renew <= 0 || grant.Rebind < grant.Renew || grant.Expire <= grant.Rebind {
			t.Errorf("unusable: %+v", grant)
		}
		for _, route := range grant.Routes {
			if !route.Dst.Addr().Is4() || route.Dst != route.Dst.Masked() || isHost(route.Gateway) == (route.Scope != nil) {
				t.Errorf("unusable: %+v", route)
			}
		}
	})
}
