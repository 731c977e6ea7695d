package torture

import (
	"fmt"
	"math/rand/v2"
	"slices"

	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

// generator makes a history from a seed alone. It never learns how a call ended,
// so its lists are guesses, which only serve to aim operations at something.
type generator struct {
	*rand.Rand
	// lasting leaves out what would end the agent.
	lasting bool
	// favourite is a network that gets more than its share, so that its range fills.
	favourite string

	made int
	// These hold the ADD of containers that run, that DEL has left their namespace, and that have none.
	running, emptied, ended []op
	// diskFull says that the disk is full or read-only, and copied that the files have been saved.
	diskFull, copied, thirdPartyMissing bool
	// silent is the container to wake next, if any.
	silent string
	// step is the one being made.
	step step
}

var networkNames = []string{"native", "native", "native", "chain", "chain", "ptp", "lan", "multi"}

func generate(seed uint64, operations int, lasting bool) history {
	g := &generator{Rand: rand.New(rand.NewPCG(seed, 0)), lasting: lasting}
	g.favourite = pick(g, networkNames...)
	h := history{{{Do: switchTo, How: pick(g, nft, nft, legacy), Drops: g.chance(30)}}}
	if lasting || g.chance(30) {
		h = append(h, step{{Do: agent, How: start}})
	}
	for h.operations() < operations {
		g.step = nil
		switch {
		case !lasting && g.IntN(60) == 0:
			g.reboot()
		case g.chance(18):
			g.alone()
		case *harsh && g.chance(35):
			g.loseFiles()
		default:
			for width := pick(g, 1, 1, 1, 2, 2, 3, 4, 6, 8); len(g.step) < width; {
				g.choose()
			}
		}
		h = append(h, g.step.keptApart()...)
	}
	return h
}

// keptApart puts a GC list for multus after the step's ADDs. CNI allows no ADD beside any GC, but only
// this one relies on that: it passes on a list of its own to networks that containers also join directly.
func (s step) keptApart() history {
	forwards := func(o op) bool { return o.Do == gc && o.How == listed && o.Network == "multi" }
	if i := slices.IndexFunc(s, forwards); i >= 0 && s.count(add) > 0 {
		return append(slices.Concat(s[:i], s[i+1:]).keptApart(), step{s[i]})
	}
	return history{s}
}

func pick[T any](g *generator, from ...T) T { return from[g.IntN(len(from))] }

func (g *generator) chance(percent int) bool { return g.IntN(100) < percent }

// choose adds an operation to the step, if the one that it draws fits there.
func (g *generator) choose() {
	choices := []struct {
		weight int
		choose func()
	}{
		{max(0, 56-4*len(g.running)), g.addNew},
		{rare(3), func() { g.add(&g.running) }},
		{2, func() { g.add(&g.emptied) }},
		{2, func() { g.add(&g.ended) }},
		{3 * len(g.running), func() { g.del(&g.running) }},
		{2 * len(g.emptied), func() { g.del(&g.emptied) }},
		{7, func() { g.del(&g.ended) }},
		{len(g.running), func() { g.die(&g.running) }},
		{len(g.emptied), func() { g.die(&g.emptied) }},
		{7, g.check},
		{4, g.gc},
		{2, func() { g.once(op{Do: pick(g, cleatGC, repair)}) }},
		{rare(3), g.corrupt},
		{2, func() { g.once(op{Do: flush, How: pick(g, tables, chains)}, switchTo) }},
		{1, func() { g.once(op{Do: switchTo, How: pick(g, nft, nft, legacy), Drops: g.chance(30)}, flush) }},
		{10, g.disk},
		{2, g.agent},
		{min(2*len(g.running), 8), g.reshape},
		{2, g.hang},
		{2, func() { g.emitAdd(g.newContainer(thirdPool.name)) }},
	}
	total := 0
	for _, choice := range choices {
		total += choice.weight
	}
	n := g.IntN(total)
	for _, choice := range choices {
		if n -= choice.weight; n < 0 {
			choice.choose()
			return
		}
	}
}

// rare returns the weight of an operation that a harsh history has more of.
func rare(weight int) int {
	if *harsh {
		return 3 * weight
	}
	return weight
}

// once adds an operation unless the step has one of its verb, or of these others.
func (g *generator) once(o op, others ...verb) {
	if g.step.count(append(others, o.Do)...) == 0 {
		g.step = append(g.step, o)
	}
}

// take removes from a list one of the latest containers that this step has not touched.
func (g *generator) take(list *[]op) (added op, found bool) {
	if len(*list) == 0 {
		return op{}, false
	}
	i := len(*list) - 1 - g.IntN(min(len(*list), 12))
	if added = (*list)[i]; slices.ContainsFunc(g.step, func(o op) bool { return o.Name == added.Name }) {
		return op{}, false
	}
	*list = slices.Delete(*list, i, i+1)
	return added, true
}

// perhapsKill picks a moment that the call is likely to reach.
func (g *generator) perhapsKill(network string) *nettest.Kill {
	// A third party that is killed leaves what it likes.
	if !g.chance(12) || network == thirdPool.name {
		return nil
	}
	kill := &nettest.Kill{Plugin: pick(g, networks[network].types...), Syscall: pick(g, nettest.Writes...)}
	kill.Nth = 1 + g.IntN(pick(g, 2, 4, 8))
	if kill.Syscall == "sendto" {
		kill.Nth = 1 + g.IntN(pick(g, 6, 30)) // Most of these only ask.
	}
	return kill
}

func (g *generator) addNew() {
	g.emitAdd(g.newContainer(pick(g, pick(g, networkNames...), pick(g, networkNames...), g.favourite)))
}

// newContainer returns the ADD of one.
func (g *generator) newContainer(network string) op {
	g.made++
	o := op{Do: add, Name: fmt.Sprint("c", g.made), Network: network, Limit: g.chance(25)}
	for _, i := range g.Perm(len(allPorts))[:pick(g, 0, 0, 1, 1, 1, 2)] {
		o.Ports = append(o.Ports, allPorts[i])
	}
	if g.chance(60) {
		o.Pod = fmt.Sprint("pod", g.made)
	}
	if len(g.running) > 0 && g.chance(15) {
		// A new sandbox of a pod that still has one.
		earlier := pick(g, g.running...)
		o.Pod, o.Ports = earlier.Pod, earlier.Ports
	}
	if !networks[o.Network].routed() {
		o.Ports, o.Limit = nil, false
	}
	return o
}

// add repeats an ADD: in the same namespace, or in a new one if that has ended.
func (g *generator) add(list *[]op) {
	if o, found := g.take(list); found {
		g.emitAdd(o)
	}
}

func (g *generator) emitAdd(o op) {
	o.Kill = g.perhapsKill(o.Network)
	if g.step = append(g.step, o); g.chance(3) {
		g.step, g.ended = append(g.step, op{Do: die, Name: o.Name}), append(g.ended, o)
	} else {
		g.running = append(g.running, o)
	}
}

func (g *generator) del(list *[]op) {
	added, found := g.take(list)
	if !found {
		return
	}
	o := op{Do: del, Name: added.Name, Network: added.Network, How: pick(g, "", "", bare), Kill: g.perhapsKill(added.Network)}
	o.Stays = list != &g.ended && (o.Kill != nil && g.chance(70) || g.chance(rare(15)))
	switch g.step = append(g.step, o); {
	case g.chance(5):
		g.step = append(g.step, op{Do: del, Name: o.Name, Network: o.Network, Stays: o.Stays})
	case list != &g.ended && g.chance(5):
		g.step, o.Stays = append(g.step, op{Do: die, Name: o.Name}), false
	}
	if o.Stays {
		g.emptied = append(g.emptied, added)
	} else {
		g.ended = append(g.ended, added)
	}
}

func (g *generator) die(list *[]op) {
	if added, found := g.take(list); found {
		g.step, g.ended = append(g.step, op{Do: die, Name: added.Name}), append(g.ended, added)
	}
}

func (g *generator) check() {
	list := pick(g, &g.running, &g.running, &g.running, &g.emptied)
	if added, found := g.take(list); found {
		g.step, *list = append(g.step, op{Do: check, Name: added.Name, Network: added.Network}), append(*list, added)
	}
}

func (g *generator) gc() {
	o := op{Do: gc, Network: pick(g, networkNames...), How: pick(g, "", listed)}
	if g.chance(20) {
		if added, found := g.take(&g.running); found && added.Network == thirdPool.name {
			g.running = append(g.running, added) // Its version of CNI has no GC.
		} else if found {
			o.Name, o.Network, o.How, g.emptied = added.Name, added.Network, listed, append(g.emptied, added)
		}
	}
	o.Kill = g.perhapsKill(o.Network)
	g.step = append(g.step, o)
}
