package torture

import (
	"slices"

	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

func (g *generator) corrupt() {
	o := op{Do: corrupt, How: pick(g, record, record, leases, records, everything, hints), Corruption: pick(g, nettest.Corruptions...)}
	if o.How == hints {
		g.once(o)
		return
	}
	list := pick(g, &g.running, &g.running, &g.running, &g.ended)
	if added, found := g.take(list); found {
		o.Name = added.Name
		g.step, *list = append(g.step, o), append(*list, added)
	}
}

// disk fills it seldom, and frees it soon.
func (g *generator) disk() {
	switch {
	case g.step.count(disk) > 0:
	case g.diskFull:
		g.step, g.diskFull = append(g.step, op{Do: disk, How: freed}), false
	case g.chance(10):
		g.step, g.diskFull = append(g.step, op{Do: disk, How: pick(g, blocks, inodes), Room: g.Uint64N(6)}), true
	}
}

func (g *generator) agent() {
	if !g.lasting {
		g.once(op{Do: agent, How: pick(g, stop, stop, restart, crash)})
	}
}

// reboot is a step by itself. With a corruption, it is a power cut.
func (g *generator) reboot() {
	g.step = step{{Do: reboot, Corruption: pick(g, "", pick(g, nettest.Corruptions...))}}
	g.running, g.emptied, g.ended, g.diskFull = nil, nil, slices.Concat(g.ended, g.emptied, g.running), false
}

// alone makes a step of one operation that nothing may run beside, or of one that must then finish its work.
func (g *generator) alone() {
	switch n := g.IntN(100); {
	case n < 36:
		o := g.newContainer(pick(g, "chain", "ptp"))
		o.How, o.Pod = byReference, ""
		g.step = step{o}
		o.How = ""
		g.running = append(g.running, o)
	case n < 70:
		g.handleFiles()
	case n < 76 && !g.diskFull:
		g.step, g.diskFull = step{{Do: disk, How: readOnly}}, true
	case n < 82 || g.thirdPartyMissing:
		g.thirdPartyMissing = !g.thirdPartyMissing
		g.step = step{{Do: thirdParty, How: map[bool]mode{true: missing, false: back}[g.thirdPartyMissing]}}
	default:
		g.step = step{{Do: pick(g, cleatGC, repair)}}
	}
}

func (g *generator) handleFiles() {
	how := pick(g, noLeases, noLedger, noFiles, saved, saved, saved)
	if g.copied && g.chance(50) {
		how = restored
	}
	g.step, g.copied = step{{Do: files, How: how}}, g.copied || how == saved
}

// loseFiles makes a step that deletes or restores files, or corrupts the copies of the records.
func (g *generator) loseFiles() {
	if g.chance(75) {
		g.handleFiles()
	} else {
		g.step = step{{Do: corrupt, How: hints, Corruption: pick(g, nettest.Corruptions...)}}
	}
}

// reshape wakes, now and then, the last container that it has silenced.
func (g *generator) reshape() {
	switch touched := func(o op) bool { return o.Name == g.silent }; {
	case g.step.count(reshape) > 0:
	case g.silent != "" && g.chance(60) && !slices.ContainsFunc(g.step, touched):
		g.step, g.silent = append(g.step, op{Do: reshape, Name: g.silent, Shape: nettest.Plain}), ""
	default:
		if added, found := g.take(&g.running); found {
			o := op{Do: reshape, Name: added.Name, Shape: pick(g, nettest.Shapes[1:]...)}
			if g.step, g.running = append(g.step, o), append(g.running, added); o.Shape.Silent() {
				g.silent = o.Name
			}
		}
	}
}

// hang has the third party hang in the DEL of one of its containers, or in the ADD of a new one.
func (g *generator) hang() {
	if g.step.count(thirdParty) > 0 {
		return
	}
	g.step = append(g.step, op{Do: thirdParty, How: hung})
	i := slices.IndexFunc(g.running, func(o op) bool { return o.Network == thirdPool.name })
	if i >= 0 && !slices.ContainsFunc(g.step, func(o op) bool { return o.Name == g.running[i].Name }) {
		added := g.running[i]
		g.step = append(g.step, op{Do: del, Name: added.Name, Network: added.Network})
		g.running, g.ended = slices.Delete(g.running, i, i+1), append(g.ended, added)
	} else {
		g.emitAdd(g.newContainer(thirdPool.name))
	}
}

// kinds tells the operations of each kind that the flag -without can name.
var kinds = map[string]func(op) bool{
	"reference":   func(o op) bool { return o.How == byReference },
	"shapes":      func(o op) bool { return o.Do == reshape },
	"tears":       func(o op) bool { return o.Corruption != "" },
	"files":       func(o op) bool { return o.Do == files },
	"read-only":   func(o op) bool { return o.How == readOnly },
	"third-party": func(o op) bool { return o.Do == thirdParty || o.Network == thirdPool.name },
}

func (h history) withoutKinds(names []string) (rest history) {
	for _, s := range h {
		s = slices.DeleteFunc(slices.Clone(s), func(o op) bool {
			return slices.ContainsFunc(names, func(name string) bool { return kinds[name](o) })
		})
		if len(s) > 0 {
			rest = append(rest, s)
		}
	}
	return rest
}
