package recovery

import (
	"cmp"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

// serves fails the test, and goes on, unless each pod has its addresses, its host port and its masquerade.
func (n *node) serves(when string, pods ...*pod) {
	n.t.Helper()
	for _, p := range pods {
		if err := n.probe(p); err != nil {
			n.t.Errorf("%s, %s: %v", when, p.ID, err)
		}
	}
}

func (n *node) probe(p *pod) (err error) {
	if n.kind != macvlan && !n.hasLink(p.hostLink()) {
		return errors.New("its link is gone")
	}
	p.shaped.Awake(func() {
		for i, addr := range p.addresses {
			if n.kind == macvlan {
				err = n.answers(n.Outside.Namespace, "its address", p.ID, addr.String(), 80)
			} else if err = n.answers(n.Namespace, "its address", p.ID, addr.String(), 80); err == nil {
				err = errors.Join(
					n.answers(n.Outside.Namespace, "its host port", p.ID, []string{nettest.HostV4, nettest.HostV6}[i], p.Ports[0]),
					// The machine outside answers only what was masqueraded.
					n.answers(p.shaped.Users[addr].Namespace, "its masquerade", "outside", []string{nettest.OutsideV4, nettest.OutsideV6}[i], 80))
			}
			if err != nil {
				return
			}
		}
	})
	return err
}

// answers asks several times, since a link that has just come up may drop its first packets.
// A test that has failed already does not wait.
func (n *node) answers(from *nettest.Namespace, what, name, host string, port int) (err error) {
	for wait := 50 * time.Millisecond; wait < 4*time.Second && (err == nil || !n.t.Failed()); wait *= 2 {
		var reply nettest.Reply
		next := time.Now().Add(wait)
		if reply, err = from.Fetch("tcp", host, port, wait); err == nil && reply.Name != name {
			return fmt.Errorf("%s: %s port %d leads to %s", what, host, port, reply.Name)
		} else if err == nil || errors.Is(err, syscall.ECONNREFUSED) {
			break
		}
		time.Sleep(time.Until(next))
	}
	if err != nil {
		return fmt.Errorf("%s: %w", what, err)
	}
	return nil
}

// traces returns the facts that name one of the pod's addresses, its host port, its link or its ID.
func (p *pod) traces(facts []string) []string {
	words := []string{p.addresses[0].String(), p.addresses[1].String(), fmt.Sprint(p.Ports[0]), cmp.Or(p.hostLink(), p.ID), p.ID}
	for i, word := range words {
		words[i] = regexp.QuoteMeta(word)
	}
	return matching(facts, `(^|[^\w-])(`+strings.Join(words, "|")+`)($|[^\w-])`)
}

func matching(facts []string, pattern string) []string {
	wanted := regexp.MustCompile(pattern)
	return slices.DeleteFunc(slices.Clone(facts), func(fact string) bool { return !wanted.MatchString(fact) })
}

// none fails the test, and goes on, if there are facts.
func (n *node) none(what string, facts []string) {
	n.t.Helper()
	if len(facts) > 0 {
		// One stale element keeps a whole table, whose lines say little.
		telling := matching(facts, `/var/|^\+ (link|route|qdisc) |elements`)
		facts = slices.Concat(telling, slices.DeleteFunc(facts, func(fact string) bool { return slices.Contains(telling, fact) }))
		n.t.Errorf("%s (%d in all):\n%s", what, len(facts), strings.Join(facts[:min(len(facts), 15)], "\n"))
	}
}

// gained returns what the host has and the clean snapshot lacks, but for the notes of what a network shares.
func (n *node) gained() []string {
	return slices.DeleteFunc(n.Changes(n.Clean), func(change string) bool {
		return strings.HasPrefix(change, "- ") || strings.HasPrefix(change, "+ "+stateDir+"/cleat/shared/")
	})
}
