package reclaim

import (
	"net/netip"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/cleatnet/cleat/internal/base/kernel"
)

var (
	v4, v6 = netip.MustParseAddr("10.89.0.2"), netip.MustParseAddr("fd00:89::2")

	// Cleat draws the first ID, and the kernel picks the second.
	drawn, picked = kernel.NoID.Next(), kernel.NamespaceID(3)
)

func TestJudge(t *testing.T) {
	const link, lost, omitted = "its link lives", "its link is gone", "the list omits it"
	recorded := func(ns Namespace, e Evidence) Evidence {
		e.Recorded, e.Namespace = true, &ns
		return e
	}
	at := func(addresses ...Address) Evidence { return Evidence{Addresses: addresses} }
	vacant, inUse := Address{Addr: v4, Bridge: "br0"}, Address{Addr: v6, Bridge: "br0", Places: []string{"veth1"}}
	for name, test := range map[string]struct {
		evidence Evidence
		want     State
		reason   string
	}{
		"running":                        {recorded(Namespace{ID: drawn, Known: true}, Evidence{}), Alive, ""},
		"namespace ended":                {recorded(Namespace{ID: drawn}, Evidence{LostLink: lost}), Dead, "no longer knows"},
		"link moved, namespace ended":    {recorded(Namespace{ID: drawn}, Evidence{Link: link}), Alive, link},
		"address moved, namespace ended": {recorded(Namespace{ID: drawn}, at(inUse)), Alive, "in use at veth1"},
		"link lost":                      {recorded(Namespace{ID: drawn, Known: true}, Evidence{LostLink: lost}), Broken, "while its namespace lives"},
		"deleted by another":             {recorded(Namespace{ID: drawn, Known: true}, Evidence{LostLink: lost, Deleted: "freed"}), Dead, "freed"},
		"leases cleared":                 {recorded(Namespace{ID: drawn, Known: true}, Evidence{Link: link, Deleted: "freed"}), Alive, link},
		"reusable ID at its path":        {recorded(Namespace{ID: picked, Known: true, AtPath: true}, Evidence{}), Alive, ""},
		"reusable ID, path gone":         {recorded(Namespace{ID: picked, Known: true}, Evidence{}), Unknown, "may have been reused"},
		"reusable ID passed on":          {recorded(Namespace{ID: picked, Known: true, Successor: "b"}, Evidence{}), Dead, "has passed to b"},
		"reusable ID after a reboot":     {recorded(Namespace{ID: picked, Known: true, Rebooted: true}, Evidence{}), Dead, "restarted"},
		"drawn ID, boot ID differs":      {recorded(Namespace{ID: drawn, Known: true, Rebooted: true}, Evidence{}), Alive, ""},
		"kernel did not answer":          {recorded(Namespace{ID: drawn}, Evidence{Doubt: "no answer"}), Unknown, "no answer"},
		"seen from elsewhere":            {recorded(Namespace{ID: drawn}, Evidence{Elsewhere: "not here", Omitted: omitted}), Unknown, "not here"},
		"record omitted":                 {recorded(Namespace{ID: drawn, Known: true}, Evidence{Link: link, Omitted: omitted}), Dead, omitted},

		"last seen in an ended namespace": {at(Address{Addr: v4, Ended: "it has ended"}), Dead, "has ended"},
		"in use since that has ended":     {at(Address{Addr: v4, Ended: "it has ended", Places: []string{"b"}}), Alive, "in use at b"},

		"nothing to go by":         {Evidence{}, Unknown, "names no address"},
		"only its link, gone":      {Evidence{LostLink: lost}, Dead, lost},
		"vacant on a bridge":       {at(vacant), Dead, "every port of bridge br0"},
		"vacant and routed":        {at(Address{Addr: v4, Routed: true}), Dead, "has no route"},
		"one address with a guest": {at(vacant, inUse), Alive, "fd00:89::2 is in use"},
		"port with no address":     {at(Address{Addr: v4, Bridge: "br0", Hiding: "veth2"}), Unknown, "may be behind veth2"},
		"routed link that is down": {at(Address{Addr: v6, Routed: true, Hiding: "veth2"}), Unknown, "may be behind veth2"},
		"invisible network":        {at(vacant, Address{Addr: v6}), Unknown, "cannot see"},
		"address passed on":        {at(Address{Addr: v4, Places: []string{"veth2"}, Others: []string{"b"}}), Dead, "has passed to b"},
		"address on two networks":  {at(Address{Addr: v4, Places: []string{"veth1", "veth2"}, Others: []string{"b"}}), Alive, "in use"},
		"leased, and a twin's":     {at(Address{Addr: v4, Leased: true, Places: []string{"veth2"}, Others: []string{"b"}}), Unknown, "cannot see"},
		"being added":              {Evidence{Adding: "running", Omitted: omitted, Addresses: []Address{vacant}}, Unknown, "running"},
		"lease omitted":            {Evidence{Omitted: omitted, Addresses: []Address{{Addr: v4}}}, Dead, omitted},
		"lease omitted, in use":    {Evidence{Omitted: omitted, Addresses: []Address{inUse}}, Alive, "in use"},
	} {
		if state, reason := Judge(test.evidence); state != test.want || !strings.Contains(reason, test.reason) {
			t.Errorf("%s: got %s (%s), want %s (%s)", name, state, reason, test.want, test.reason)
		}
	}
}

func TestAnySignOfLifeSpares(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		e := Evidence{Recorded: rapid.Bool().Draw(t, "recorded"), Namespace: rapid.Make[*Namespace]().Draw(t, "namespace")}
		for _, fact := range []*string{&e.LostLink, &e.Deleted, &e.Adding, &e.Doubt, &e.Elsewhere} {
			*fact = rapid.SampledFrom([]string{"", "a fact"}).Draw(t, "fact")
		}
		for range rapid.IntRange(0, 3).Draw(t, "addresses") {
			e.Addresses = append(e.Addresses, Address{Addr: v4, Routed: rapid.Bool().Draw(t, "routed"), Others: []string{"b"}})
		}
		if rapid.Bool().Draw(t, "link") {
			e.Link = "its link lives"
		} else {
			e.Addresses = append(e.Addresses, Address{Addr: v6, Places: []string{"veth1"}})
		}
		if state, reason := Judge(e); state == Dead {
			t.Fatalf("it is dead: %s", reason)
		}
	})
}
