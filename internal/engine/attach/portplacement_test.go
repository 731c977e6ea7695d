package attach

import (
	"net/netip"
	"testing"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/host/link"
	"github.com/cleatnet/cleat/internal/ledger"
)

func TestPortGoesToTheNetworkThatAnswers(t *testing.T) {
	client := netip.MustParseAddr("192.0.2.9")
	for name, c := range map[string]struct {
		// paths are those of the holder, and then of the attachments that stand by.
		paths               []link.ReplyPath
		settled, restricted bool
		want                int
	}{
		"the holder answers":                    {paths: []link.ReplyPath{link.Symmetric, link.Symmetric}},
		"the holder is cut off":                 {paths: []link.ReplyPath{link.NoReply, link.Asymmetric, link.Symmetric}, settled: true, want: 2},
		"a new container takes the better way":  {paths: []link.ReplyPath{link.Asymmetric, link.Symmetric}, want: 1},
		"a running one keeps a way that works":  {paths: []link.ReplyPath{link.Asymmetric, link.Symmetric}, settled: true},
		"the next may lack the allowed sources": {paths: []link.ReplyPath{link.Asymmetric, link.Symmetric}, restricted: true},
		"the holder's way is unknown":           {paths: []link.ReplyPath{link.UnknownPath, link.Symmetric}},
		"the other's way is unknown":            {paths: []link.ReplyPath{link.NoReply, link.UnknownPath}},
		"none answers":                          {paths: []link.ReplyPath{link.NoReply, link.Unreachable}},
	} {
		paths := &replyPaths{known: map[replyQuestion]link.ReplyPath{}}
		*paths.usual.Of(kernel.IPv4) = []netip.Addr{client}
		mapping := ledger.Mapping{HostIP: netip.IPv4Unspecified()}
		if c.restricted {
			mapping.Sources = []netip.Prefix{netip.PrefixFrom(client, 32)}
		}
		var offers []offer
		for _, path := range c.paths {
			one := offer{record: new(ledger.Record), ports: new(ledger.Ports), mapping: mapping}
			offers, paths.known[replyQuestion{record: one.record, client: client}] = append(offers, one), path
		}
		if paths.choose(offers, c.settled).record != offers[c.want].record {
			t.Errorf("%s: the port does not go to attachment %d", name, c.want)
		}
	}
}
