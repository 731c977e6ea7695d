package firewall

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

// Pods come and go with random ranges and sources. A plain list of who has each
// port says which ADD must fail, and who must answer each client.
func TestRandomRangesAgainstAModel(t *testing.T) {
	const low, width, inside = 7000, 10, 7003
	onEachDriver(t, func(t *testing.T, h *host) {
		seed := uint64(slices.Index(drivers, h.driver))
		random, n := rand.New(rand.NewPCG(seed, 7)), network{native: true}
		for port := low; port < low+width; port++ {
			h.Serve("host", port)
		}
		for _, f := range dualStack {
			addAddress(h.Outside.Namespace, "eth0", f.far)
		}
		type lease struct {
			pod     *pod
			mapping mapping
		}
		var held []lease
		for step := range 14 {
			if i := random.IntN(len(held) + 2); i < len(held) && random.IntN(2) == 0 {
				h.del(held[i].pod)
				held = slices.Delete(held, i, i+1)
			}
			first := low + random.IntN(width)
			m := udp(first).through(min(first+random.IntN(4), low+width-1), []int{first, inside}[random.IntN(2)])
			for _, source := range []string{v4.outside, v4.far, v6.outside, v6.far} {
				if random.IntN(3) == 0 {
					m.sources = append(m.sources, source)
				}
			}
			admits := func(m mapping, sources ...string) bool {
				return m.sources == nil || slices.ContainsFunc(sources, func(source string) bool { return slices.Contains(m.sources, source) })
			}
			taken := slices.ContainsFunc(held, func(l lease) bool {
				return l.mapping.port <= m.last && m.port <= l.mapping.last && slices.ContainsFunc(dualStack, func(f family) bool {
					return admits(m, f.outside, f.far) && admits(l.mapping, f.outside, f.far)
				})
			})
			p := h.newPod(fmt.Sprint("pod", step), n, m)
			for port := m.inside; port <= m.inside+m.last-m.port; port++ {
				p.serving(port)
			}
			err := p.run("ADD")
			if refusal, refused := errors.AsType[*nettest.Error](err); err != nil && !refused || taken != (refused && refusal.Code == portTaken) {
				t.Fatalf("seed %d, step %d: %+v: got %v, want a refusal: %t", seed, step, m, err, taken)
			} else if !taken {
				held = append(held, lease{p, m})
			}
			for _, f := range dualStack {
				for _, source := range []string{f.outside, f.far} {
					for port := low; port < low+width; port++ {
						want := "host"
						for _, l := range held {
							if l.mapping.port <= port && port <= l.mapping.last && admits(l.mapping, source) {
								want = fmt.Sprint(l.pod.ID, ":", l.mapping.inside+port-l.mapping.port)
							}
						}
						if got := newSenderAt(t, h.Outside.Namespace, source, f.host, port).askFor(10 * time.Second); got != want {
							t.Fatalf("seed %d, step %d: %s to port %d reaches %q, want %q\n%s", seed, step, source, port, got, want, h.Rules())
						}
					}
				}
			}
		}
		for _, l := range held {
			h.del(l.pod)
		}
		h.wantNothingLeft()
		h.wantNoEvent("warn")
	})
}
