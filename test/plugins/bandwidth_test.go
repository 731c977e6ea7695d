package plugins

import (
	"encoding/json"
	"fmt"
	"math"
	"net"
	"testing"
	"time"

	"github.com/cleatnet/cleat/internal/testkit/expect"
	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

func limited(keys ...string) string {
	return chain(plugin("bridge", isGateway, ipv4), plugin("bandwidth", keys...))
}

// bucket is a tbf qdisc as the kernel has it, in bytes.
type bucket struct {
	Dev     string
	Bytes   uint64
	Options struct{ Rate, Burst uint64 }
}

// buckets returns the host's tbf qdiscs by the direction that they limit.
func buckets(t *testing.T, h *nettest.Host) map[string]bucket {
	t.Helper()
	var qdiscs []struct {
		Kind string
		bucket
	}
	if err := json.Unmarshal([]byte(h.Sh("tc -s -json qdisc show")), &qdiscs); err != nil {
		t.Fatal(err)
	}
	found := map[string]bucket{}
	for _, qdisc := range qdiscs {
		if qdisc.Kind == "tbf" {
			found[map[byte]string{'v': "ingress", 'b': "egress"}[qdisc.Dev[0]]] = qdisc.bucket
		}
	}
	return found
}

// flood offers 2 MB of UDP to a port where nothing listens.
func flood(from *nettest.Namespace, to string) {
	from.Must(func() error {
		socket, err := net.ListenUDP("udp4", nil)
		if err != nil {
			return err
		}
		defer socket.Close()
		packet := make([]byte, 1400)
		for i := range 1500 {
			if _, err := socket.WriteTo(packet, &net.UDPAddr{IP: net.ParseIP(to), Port: 9}); err != nil {
				return err
			}
			if i%100 == 0 {
				time.Sleep(5 * time.Millisecond)
			}
		}
		return nil
	})
}

func received(t *testing.T, ns *nettest.Namespace, link string) uint64 {
	t.Helper()
	var links []struct {
		Stats64 struct{ Rx struct{ Bytes uint64 } }
	}
	if err := json.Unmarshal([]byte(ns.Sh("ip -s -json link show %s", link)), &links); err != nil {
		t.Fatal(err)
	}
	return links[0].Stats64.Rx.Bytes
}

func TestLimitsHoldFromTheFirstByte(t *testing.T) {
	t.Parallel()
	const rate, derived = 10_000_000, 10_000_000 / 8 / 20
	for name, tc := range map[string]struct {
		burst string
		want  uint64
	}{
		"absent": {"null", derived}, "zero": {"0", derived}, "2^31-1": {"2147483647", derived}, "2^32-1": {"4294967295", derived},
		"4 GiB": {"34359738359", derived}, "2^64-1": {"18446744073709551615", derived}, "explicit": {"800000", 100_000}, "under a frame": {"8", 1514},
	} {
		t.Run(name, func(t *testing.T) {
			h, c := newHost(t)
			call := with(c, "", fmt.Sprintf(`{"bandwidth":{"IngressRate":%d,"IngressBurst":%s,"EgressRate":%[1]d,"EgressBurst":%[2]s}}`, rate, tc.burst))
			addChecked(t, h, limited(), call)
			c.Serve("c1", 80)
			h.Reaches("c1", "10.1.0.2", 80)
			for _, way := range []struct {
				name          string
				from, to      *nettest.Namespace
				address, link string
			}{{"ingress", h.Namespace, c.Namespace, "10.1.0.2", "eth0"}, {"egress", c.Namespace, h.Namespace, "10.1.0.1", "cni0"}} {
				// tc works the burst out from a time, and rounds.
				if got := buckets(t, h)[way.name].Options; got.Rate != rate/8 || math.Abs(float64(got.Burst)-float64(tc.want)) > 8 {
					t.Errorf("%s: got %+v, want a burst of %d bytes", way.name, got, tc.want)
				}
				// The clock runs around both readings, so a slow machine only raises the bound.
				start := time.Now()
				before := received(t, way.to, way.link)
				flood(way.from, way.address)
				passed := received(t, way.to, way.link) - before
				if most := tc.want + uint64(time.Since(start).Seconds()*rate/8) + 1514; passed > most || passed < 1400 {
					t.Errorf("%s: %d bytes passed, want 1400 to %d", way.name, passed, most)
				}
			}
			h.Del(limited(), call)
			wantNoAttachments(t, h)
		})
	}
}

func TestBandwidthKeys(t *testing.T) {
	t.Parallel()
	const runtime = `{"bandwidth":{"ingressRate":8000,"egressRate":8000}}`
	for name, tc := range map[string]struct {
		keys, runtime string
		// want has bytes a second.
		want map[string]uint64
	}{
		"none":                     {want: map[string]uint64{}},
		"ingress":                  {`"ingressRate":800000,"ingressBurst":80000`, "", map[string]uint64{"ingress": 100_000}},
		"egress":                   {`"egressRate":800000,"egressBurst":80000`, "", map[string]uint64{"egress": 100_000}},
		"the configuration wins":   {`"egressRate":800000`, runtime, map[string]uint64{"egress": 100_000}},
		"and so does its zero":     {`"egressRate":0`, runtime, map[string]uint64{}},
		"a lone placeholder burst": {"", `{"bandwidth":{"ingressRate":8000,"egressRate":0,"egressBurst":4294967295}}`, map[string]uint64{"ingress": 1000}},
		"10 and 100 Gbit/s":        {`"ingressRate":10000000000,"egressRate":100000000000`, "", map[string]uint64{"ingress": 1_250_000_000, "egress": 12_500_000_000}},
		"the extremes":             {`"ingressRate":18446744073709551615,"egressRate":8,"egressBurst":31000000000`, "", map[string]uint64{"ingress": math.MaxUint64 / 8, "egress": 1}},
	} {
		t.Run(name, func(t *testing.T) {
			h, c := newHost(t)
			call := with(c, "", tc.runtime)
			added := addChecked(t, h, limited(tc.keys), call)
			rates := map[string]uint64{}
			for direction, found := range buckets(t, h) {
				rates[direction] = found.Options.Rate
				expect.Equal(t, "the result's link", added.Interfaces[map[string]int{"ingress": 1, "egress": 3}[direction]].Name, found.Dev)
			}
			expect.Equal(t, "rates", rates, tc.want)
			c.Serve("c1", 80)
			h.Reaches("c1", "10.1.0.2", 80)

			// Its own DEL lifts the limit and leaves the link, whatever the keys have become.
			h.Del(chain(plugin("bandwidth", `"ingressRate":-1`)), c.Call())
			facts{trafficControl + "; ip link show type ifb": "^$"}.holdIn(t, h.Namespace)
			h.Reaches("c1", "10.1.0.2", 80)
		})
	}
}

func TestEachInterfaceHasItsOwnLimit(t *testing.T) {
	h, c := newHost(t)
	conf, first, second := limited(`"egressRate":8000000`), c.Call(), c.Call()
	second.IfName = "eth1"
	added := h.Add(conf, first)
	h.Add(conf, second)
	h.Del(conf, second)
	expect.Equal(t, "CHECK of the first", check(h, conf, first, added), nil)
	c.Destroy()
	h.Del(conf, first)
	wantNoAttachments(t, h)
}

func TestBandwidthLeavesAnotherQdiscAlone(t *testing.T) {
	h, c := newHost(t)
	call := c.Call()
	call.Prev = h.Add(bridge(ipv4), call).Raw
	h.Sh("tc qdisc add dev %s root handle 7: pfifo", port)
	_, err := h.Chain("ADD", chain(plugin("bandwidth", `"ingressRate":8000`)), call)
	expect.Refused(t, err, 999, "pfifo")
	h.Del(chain(plugin("bandwidth")), call)
	facts{"tc qdisc show": "pfifo 7:"}.holdIn(t, h.Namespace)
}
