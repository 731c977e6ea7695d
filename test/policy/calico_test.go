package policy

import (
	"fmt"
	"testing"

	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/testkit/policytest"
)

// calicoWorld returns the lab's pods in a random cluster with Calico's kinds, and the probes for it.
func (l *lab) calicoWorld(seed uint64) (policytest.World, []policytest.Probe) {
	dice := l.dice(seed)
	world := dice.CalicoWorld(l.pods)
	return world, l.probesBy(func(from, to policytest.End) []policytest.Probe { return dice.CalicoProbes(world, from, to) })
}

// Every second cluster has the policies of the one before, so that only tiers, sets, labels and endpoints change.
func TestCalicosModelJudgeAndKernelAgree(t *testing.T) {
	t.Parallel()
	l, verdicts := newLab(t, 2), map[bool]int{}
	var last policytest.World
	for seed := range *seeds / 2 {
		world, probes := l.calicoWorld(seed)
		if seed%2 == 1 {
			world.Calico.Policies = last.Calico.Policies
			for i := range probes {
				probes[i].Allowed = world.Allows(probes[i].Flow)
			}
		}
		l.load(world)
		if last = world; seed%5 == 4 {
			l.nodes[seed/5%2].reloadListing(t)
		}
		l.forgetConnections()
		l.compare(fmt.Sprintf("seed %d with %s", seed, cni.JSON(world)), probes)
		for _, probe := range probes {
			verdicts[probe.Allowed]++
		}
	}
	if t.Logf("%d were allowed, and %d denied", verdicts[true], verdicts[false]); min(verdicts[true], verdicts[false]) < verdicts[true]/5 {
		t.Error("the dice are too one-sided to prove much")
	}
	// From here on the kernel is held to the judge alone, since the model knows nothing of doubt.
	for seed := range *seeds / 5 {
		world, probes := l.calicoWorld(seed)
		l.compareInDoubt(seed, world, probes)
	}
}
