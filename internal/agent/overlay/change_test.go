package overlay

import (
	"errors"
	"fmt"
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/cleatnet/cleat/internal/agent/mesh"
	"github.com/cleatnet/cleat/internal/cluster"
)

// offering returns a published node with these back ends, of which the last is its configured one.
func offering(stage cluster.Stage, types ...string) cluster.Node {
	change := cluster.Change{Stage: stage}
	for _, name := range types {
		change.Offers = append(change.Offers, cluster.Offer{Type: name, Port: 4789, Data: []byte(`{"VNI":7}`)})
	}
	return change.Describe(cluster.Node{})
}

func TestNewNodeJoinsOnlyAChangeThatIsUnderWay(t *testing.T) {
	old, changing, done := offering("", "vxlan"), offering(cluster.Prepared, "vxlan", "wireguard"), offering("", "wireguard")
	for name, test := range map[string]struct {
		nodes []cluster.Node
		want  string
	}{
		"a new cluster":           {nil, ""},
		"before any other":        {[]cluster.Node{old}, `vxlan {"VNI":7}`},
		"halfway":                 {[]cluster.Node{old, changing, old}, `vxlan {"VNI":7,"Port":4789}`},
		"after the last":          {[]cluster.Node{changing}, ""},
		"beside a finished node":  {[]cluster.Node{old, changing, done}, ""},
		"beside a reservation":    {[]cluster.Node{{}}, ""},
		"halfway from udp":        {[]cluster.Node{{}, offering(cluster.Prepared, "udp", "wireguard")}, `udp {"VNI":7,"Port":4789}`},
		"beside an unknown type":  {[]cluster.Node{offering("", "ipsec")}, ""},
		"beside a broken change":  {[]cluster.Node{{Backend: "wireguard", Change: `{"Offers":[]}`}, old}, ""},
		"beside an unread record": {[]cluster.Node{{Backend: "vxlan", Fault: "not JSON"}}, ""},
	} {
		var got []string
		for _, one := range backendsToJoin("wireguard", test.nodes) {
			got = append(got, fmt.Sprintf("%s %s", one.Type, one.Settings))
		}
		if strings.Join(got, ", ") != test.want {
			t.Errorf("%s: got %q, want %q", name, got, test.want)
		}
	}
}

func TestPairSwitchesOnlyToWhatBothWant(t *testing.T) {
	for name, test := range map[string]struct {
		peer       cluster.Node
		refusal    error
		found      verdict
		want       string
		needsVXLAN bool
	}{
		"not rolled yet":     {offering("", "vxlan"), nil, works, "vxlan", true},
		"preparing":          {offering(cluster.Preparing, "vxlan", "host-gw"), nil, works, "vxlan", true},
		"rolled back":        {offering(cluster.Switched, "host-gw", "vxlan"), nil, works, "vxlan", true},
		"untried":            {offering(cluster.Switched, "vxlan", "host-gw"), nil, undecided, "vxlan", true},
		"blocked":            {offering(cluster.Switched, "vxlan", "host-gw"), nil, blocked, "vxlan", true},
		"behind a router":    {offering(cluster.Switched, "vxlan", "host-gw"), errors.New("far"), works, "vxlan", true},
		"sends over the old": {offering(cluster.Prepared, "vxlan", "host-gw"), nil, works, "host-gw", true},
		"both have switched": {offering(cluster.Switched, "vxlan", "host-gw"), nil, works, "host-gw", false},
		"the old is broken":  {offering(cluster.Switched, "vxlan", "host-gw"), nil, likely, "host-gw", false},
		"drops all pings":    {offering(cluster.Switched, "vxlan", "host-gw"), nil, silent, "vxlan", true},
		"finished":           {offering("", "host-gw"), nil, undecided, "host-gw", false},
	} {
		p := &pair{node: test.peer, change: cluster.ChangeOf(test.peer)}
		for _, offer := range p.change.Offers {
			p.ways = append(p.ways, way{backendType: offer.Type, refusal: map[string]error{"host-gw": test.refusal}[offer.Type]})
		}
		p.keepUsable("host-gw", false)
		if _, due := p.trial("host-gw", 1450); due {
			p.apply("host-gw", test.found)
		}
		if p.peer().Backend != test.want || p.needs("vxlan") != test.needsVXLAN {
			t.Errorf("%s: got %s, and needs vxlan: %t; want %s and %t", name, p.peer().Backend, p.needs("vxlan"), test.want, test.needsVXLAN)
		}
	}
}

func TestPairGoesBackIfAPeerThatWasSilentIsBlocked(t *testing.T) {
	peer := offering(cluster.Prepared, "vxlan", "wireguard")
	p := &pair{change: cluster.ChangeOf(peer), ways: []way{{backendType: "vxlan"}, {backendType: "wireguard"}}, using: "vxlan"}
	var state trialState
	for _, step := range []struct {
		at           time.Duration
		next, former bool
		want         string
	}{
		{0, false, false, "vxlan"},
		{silentAfter - time.Second, false, false, "vxlan"},
		{silentAfter, false, false, "vxlan"},
		{silentAfter + retryEvery, false, false, "wireguard"}, // Its own address answers from now on.
		{time.Minute, false, true, "vxlan"},
		{time.Minute + retryEvery, false, false, "vxlan"},
		{2 * time.Minute, true, true, "wireguard"},
	} {
		if _, due := p.trial("wireguard", 1420); !due {
			t.Fatalf("at %s, the trial has ended", step.at)
		}
		state.note(step.next, step.former, step.at >= silentAfter+retryEvery, time.Unix(1, 0).Add(step.at))
		if p.apply("wireguard", state.verdict); p.using != step.want {
			t.Errorf("at %s, the pair uses %s, want %s", step.at, p.using, step.want)
		}
	}
	if _, due := p.trial("wireguard", 1420); due {
		t.Error("the trial goes on after it has worked")
	}
}

type handshaker struct {
	mesh.Backend
	sessions map[netip.Prefix]bool
}

func (h handshaker) Sessions() map[netip.Prefix]bool { return h.sessions }

func TestHandshakesDecideWhenNoPingIsAnswered(t *testing.T) {
	var peer cluster.Node
	v4, v6 := netip.MustParsePrefix("10.244.1.0/24"), netip.MustParsePrefix("fd00:1::/64")
	peer.Ends.V4.Subnet, peer.Ends.V6.Subnet = v4, v6
	both, one := handshaker{sessions: map[netip.Prefix]bool{v4: true, v6: true}}, handshaker{sessions: map[netip.Prefix]bool{v4: true}}
	for name, test := range map[string]struct {
		next        mesh.Backend
		found, want verdict
	}{
		"open ports":          {both, silent, likely},
		"one port is blocked": {one, likely, silent},
		"a small path MTU":    {both, blocked, blocked},
		"no handshakes":       {nil, likely, likely},
	} {
		if got := sessionsOf(test.next).refine(test.found, peer); got != test.want {
			t.Errorf("%s: got the verdict %d, want %d", name, got, test.want)
		}
	}
}
