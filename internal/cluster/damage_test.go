package cluster

import (
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"
)

func TestRetainer(t *testing.T) {
	node := func(name, subnet, address string) Node {
		n := Node{Name: name}
		n.Ends.V4 = End{Subnet: netip.MustParsePrefix(subnet), Address: netip.MustParseAddr(address)}
		return n
	}
	nodes := map[rune]Node{
		'a': node("a", "10.0.1.0/24", "192.0.2.1"), 'b': node("b", "10.0.2.0/24", "192.0.2.2"),
		's': node("s", "10.0.1.0/24", "192.0.2.3"), // It has a's subnet.
		'r': node("r", "10.0.4.0/24", "192.0.2.1"), // It has a's address.
	}
	type step struct {
		after        time.Duration
		damaged      bool
		listed, want string
	}
	for name, steps := range map[string][]step{
		"a deletion counts at once":     {{0, false, "b", "b"}},
		"damage keeps all for a while":  {{0, true, "", "ab"}, {Grace - time.Second, false, "b", "ab"}, {2 * time.Second, false, "b", "b"}},
		"lasting damage keeps them":     {{0, true, "", "ab"}, {Grace / 2, true, "", "ab"}, {Grace / 2, true, "", "ab"}, {Grace / 2, true, "", "ab"}},
		"the first sign may come late":  {{0, false, "b", "b"}, {time.Second, true, "", "ab"}},
		"an old deletion stays":         {{0, false, "b", "b"}, {time.Minute, true, "", "b"}},
		"the subnet has a new owner":    {{0, true, "s", "bs"}, {0, true, "", "bs"}},
		"the address has a new owner":   {{0, true, "r", "br"}, {time.Second, true, "", "br"}},
		"a node that is back can leave": {{0, true, "", "ab"}, {0, false, "ab", "ab"}, {Grace, false, "a", "a"}},
	} {
		var retainer Retainer
		var damage Damage
		now := time.Unix(1e9, 0)
		for i, step := range append([]step{{0, false, "ab", "ab"}}, steps...) {
			if now = now.Add(step.after); step.damaged {
				damage.Note(now)
			}
			var listed []Node
			for _, letter := range step.listed {
				listed = append(listed, nodes[letter])
			}
			var got []string
			for _, node := range retainer.Complete(listed, damage, now) {
				got = append(got, node.Name)
			}
			if slices.Sort(got); strings.Join(got, "") != step.want {
				t.Errorf("%s: step %d gives %v, want %s", name, i, got, step.want)
			}
		}
	}
}
