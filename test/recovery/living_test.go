package recovery

import (
	"flag"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

var (
	everyCell = flag.Bool("all", false, "run every cell, not a sample")
	seed      = flag.Int("seed", 0, "picks the sample")
	only      = flag.String("shapes", "", "the shapes to run, with commas, in place of all")
)

// fate is what happens to the files while the pods run.
type fate struct {
	name, script             string
	losesLeases, losesLedger bool
}

const olderCopy = "/var/lib/older"

var fates = []fate{
	{"untouched", "true", false, false},
	{"leases-cleared", "rm -r " + stateDir + "/networks", true, false},
	{"ledger-deleted", "rm -rf " + stateDir + "/cleat", false, true},
	{"all-deleted", "rm -r " + stateDir, true, true},
	{"older-copy", fmt.Sprintf("rm -r %s; cp -a %s %[1]s", stateDir, olderCopy), true, true},
	{"records-corrupt", "for file in " + records + "/*; do [ ! -e $file ] || truncate -s 40 $file; done", false, true},
	{"run-deleted-too", "rm -rf /run/cleat " + stateDir, true, true},
}

// row is a host, which has a pod of each of its shapes.
type row struct {
	maker  maker
	kind   kind
	fate   fate
	driver string
	// first is the index of the call that is the first to meet the fate.
	first int
	// dying is 0 if the even pods end by dying, and 1 if the odd ones do. The others get a DEL.
	dying int
	// turn picks the shapes of a sample.
	turn int
}

var firstCalls = []string{"ADD", "gc", "repair"}

func TestTheLivingAreKept(t *testing.T) {
	t.Parallel()
	// A host waits much of the time, so more of them run at once than t.Parallel would allow.
	var hosts sync.WaitGroup
	turns := make(chan struct{}, 6)
	random := rand.New(rand.NewPCG(uint64(*seed), 0))
	for i, fate := range fates {
		for j, by := range []maker{cleat, reference} {
			for k, kind := range []kind{bridge, ptp, macvlan} {
				for dying := range 2 {
					turn := i + *seed
					r := row{by, kind, fate, drivers[random.IntN(2)], (i/2 + j + dying + *seed) % len(firstCalls), dying, turn + j}
					// The sample has each fate once for Cleat, and every third for the reference plugins, and one for macvlan.
					sampled := dying == turn/2%2 && (k == turn%2 && (by == cleat || turn%3 == 1) || kind == macvlan && by == cleat && turn%7 == 1)
					if *everyCell || sampled {
						turns <- struct{}{}
						hosts.Go(func() { t.Run(r.String(), r.run); <-turns })
					}
				}
			}
		}
	}
	hosts.Wait()
}

func (r row) String() string {
	return fmt.Sprintf("%s/%s/%s/%s-first,%s,%d", r.fate.name, r.maker, r.kind, firstCalls[r.first], r.driver, r.dying)
}

func (r row) hasRecords() bool { return r.maker == cleat && !r.fate.losesLedger }

// shapes returns every other shape for a sample. It leaves out the cells in which
// nothing on the machine could tell that an address is in use.
func (r row) shapes() []nettest.Shape {
	return slices.DeleteFunc(slices.Clone(nettest.Shapes), func(shape nettest.Shape) bool {
		switch {
		case *only != "" && !slices.Contains(strings.Split(*only, ","), string(shape)),
			*only == "" && !*everyCell && (slices.Index(nettest.Shapes, shape)+r.turn)%2 == 1:
			return true
		case r.kind != macvlan:
			return false
		case shape == nettest.OneToGuest, shape == nettest.AllToGuest:
			return true // A macvlan receives nothing for another hardware address.
		}
		return r.fate.losesLeases && !r.hasRecords() && (shape.Silent() || shape == nettest.Unpinned && r.maker == reference)
	})
}

func (r row) run(t *testing.T) {
	shapes := r.shapes()
	if len(shapes) == 0 {
		return // Only the flag -shapes can leave a host with none.
	}
	n := newNode(t, r.driver, r.kind, len(shapes)+1)
	n.prime(slices.Compact([]maker{r.maker, cleat})...)
	if strings.Contains(r.fate.script, olderCopy) {
		r.takeOlderCopy(n, len(shapes))
	}
	var pods []*pod
	for i, shape := range shapes {
		pods = append(pods, n.newPod("pod-"+string(shape), i))
	}
	n.startAll(r.maker, pods)
	for i, p := range pods {
		p.shaped = n.Reshape(p.Container, p.Result, shapes[i])
	}
	if n.serves("before anything has happened", pods...); t.Failed() {
		return
	}
	n.ageLeases()
	n.Sh("%s", r.fate.script)

	calls := []func(){
		func() { n.compete(pods) },
		func() { n.succeeds(n.gc()) },
		func() { _, _ = n.command("repair") }, // It reports the shapes, which it must leave alone.
	}
	for i := range calls {
		calls[(r.first+i)%len(calls)]()
	}
	if n.serves("afterwards", pods...); !t.Failed() {
		r.end(n, pods)
	}
}

// takeOlderCopy saves the files at a time when every other pod's addresses and port were those of an earlier one.
func (r row) takeOlderCopy(n *node, count int) {
	var earlier []*pod
	for i := 0; i < count; i += 2 {
		earlier = append(earlier, n.newPod(fmt.Sprint("earlier", i), i))
	}
	n.startAll(r.maker, earlier)
	n.ageLeases()
	n.Sh("cp -a %s %s", stateDir, olderCopy)
	for _, p := range earlier {
		n.as(r.maker, func() { n.Del(n.Network, p.Call) })
	}
	n.kill(earlier...)
}

// compete has other containers ask for all that the pods have. The ranges have room for one more.
// It runs no more plugins than it must, since they take most of the test's time.
func (n *node) compete(pods []*pod) {
	spare, competitor := n.NewContainer("spare").Call(), n.NewContainer("rival").Call()
	free := addresses(len(pods))
	ask := func(network string, call nettest.Call) (nettest.Result, error) {
		result, err := n.Chain("ADD", network, call)
		for _, ip := range result.IPs {
			if i := slices.IndexFunc(pods, func(p *pod) bool { return slices.Contains(p.addresses, ip.Address.Addr()) }); i >= 0 {
				n.t.Errorf("%s: another container was given its address %s", pods[i].ID, ip.Address.Addr())
			}
		}
		return result, err
	}
	both := list(n.kind.first(free))
	result, err := ask(both, spare)
	if err != nil {
		n.t.Fatalf("the free addresses were refused: %v", err)
	}
	// One family's range can be full while the other has lost a lease.
	for i, end := range free {
		one, named := list(n.kind.first([]netip.Addr{end})), competitor
		named.Args = "IgnoreUnknown=1;IP=" + pods[(i+*seed)%len(pods)].addresses[i].String()
		if _, err := ask(one, competitor); !refused(err, cni.TryAgainLater) {
			n.t.Errorf("an ADD in a full range: got %v, want code %d", err, cni.TryAgainLater)
		}
		_, _ = ask(one, named) // Any refusal will do.
		n.Del(one, competitor)
	}
	for _, p := range pods {
		if n.kind == macvlan {
			break
		}
		call := spare.Publish(p.Ports[0])
		call.Prev = result.Raw
		if _, err := n.Chain("ADD", list(chained("portmap")), call); !refused(err, cni.PortTaken) {
			n.t.Errorf("%s: an ADD for its host port: got %v, want code %d", p.ID, err, cni.PortTaken)
		}
	}
	n.Del(n.Network, spare)
}

// end deletes some pods and lets the others die, and expects nothing to be left.
func (r row) end(n *node, pods []*pod) {
	var deleted, dead []*pod
	for i, p := range pods {
		// Only a record can prove that a macvlan is dead.
		if i%2 == r.dying && (r.kind != macvlan || r.hasRecords()) {
			dead = append(dead, p)
			continue
		}
		call := nettest.Call{ID: p.ID, IfName: "eth0"}
		if r.maker == reference || r.kind == macvlan && !r.hasRecords() {
			call, call.Prev = p.Call, p.Result.Raw // No link on the host says whose it is.
		}
		n.Del(n.Network, call)
		deleted = append(deleted, p)
	}
	facts := n.gained()
	// A restored lease is the earlier container's. No DEL names it, and it cannot be proved dead while its address may be in use.
	restored := r.maker == reference && strings.Contains(r.fate.script, olderCopy)
	if restored {
		earlier := strings.Fields(n.Sh("grep -l ^earlier %s/*", leases))
		facts = slices.DeleteFunc(facts, func(fact string) bool { return slices.Contains(earlier, strings.TrimPrefix(fact, "+ ")) })
	}
	for _, p := range deleted {
		n.none(p.ID+": its DEL leaves", p.traces(facts))
		// A macvlan has no end on the host. With no record or copy, DEL need only look where ADD put it.
		shape, recorded := p.shaped.Shape, r.maker == cleat && !strings.Contains(r.fate.script, "/run/cleat")
		if r.kind == macvlan && (recorded || shape == nettest.Plain || shape.Silent() || shape == nettest.Renamed && r.maker == cleat) {
			for _, space := range p.shaped.Spaces {
				if left := space.Sh("ip -brief link show type macvlan"); left != "" {
					n.t.Errorf("%s: its DEL leaves %s", p.ID, left)
				}
			}
		}
	}
	n.serves("after the DEL of others", dead...)
	n.kill(dead...)
	if restored {
		n.kill(deleted...) // A guest keeps its address through the DEL.
	}
	for i := 0; restored && r.kind == macvlan && i < len(pods); i += 2 {
		n.succeeds(n.command(fmt.Sprintf("gc --conf-dir %s --force earlier%d", confDir, i))) // Only the operator can know that it is dead.
	}
	n.ageLeases()
	n.succeeds(n.gc())
	facts = n.gained()
	n.none("after the deaths and `cleat gc`, the host has gained", facts)
}
