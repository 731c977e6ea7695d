// Package torture drives random histories of calls and faults through the built
// programs, on the real kernel, and holds the host to a model of Cleat's promises.
// docs/design/torture.md says what each fault may cost.
package torture

import (
	"flag"
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

var (
	operations = flag.Int64("operations", 600, "how many operations to run, on all hosts together")
	length     = flag.Int("length", 75, "how many operations a history has")
	hosts      = flag.Int("hosts", 4, "how many hosts run at once; the first keeps one agent throughout")
	firstSeed  = flag.Uint64("seed", 1, "the seed of the first history; the others count up from it")
	shrinkFor  = flag.Duration("shrink", time.Minute, "how long to spend on shrinking a history that fails")
	flat       = flag.Bool("flat", false, "fail unless an agent lived long enough for its usage to be judged")
	failures   = flag.Int64("failures", 1, "how many histories may fail before the run stops")
	harsh      = flag.Bool("harsh", false, "lose and corrupt files several times as often")
	replay     = flag.String("replay", "", "a file with a history, to run in place of the known ones")
)

// omitted has the names that the flag -without was given.
var omitted []string

func TestMain(m *testing.M) {
	flag.Func("without", "kinds of operation to leave out, with commas: "+strings.Join(slices.Sorted(maps.Keys(kinds)), ", "), func(names string) error {
		omitted = strings.Split(names, ",")
		if i := slices.IndexFunc(omitted, func(name string) bool { return kinds[name] == nil }); i >= 0 {
			return fmt.Errorf("%q is no kind of operation", omitted[i])
		}
		return nil
	})
	os.Exit(nettest.MainWithAgent(func() int {
		networks = makeNetworks(nettest.Plugins)
		return m.Run()
	}))
}

// campaign is a run of many histories.
type campaign struct {
	t      *testing.T
	counts tally
	// dealt counts the operations of the histories that have run, and of those that are running.
	dealt, failed atomic.Int64
}

func TestRandomHistories(t *testing.T) {
	t.Parallel()
	c, began := &campaign{t: t}, time.Now()
	var group sync.WaitGroup
	for host := range *hosts {
		group.Go(func() { c.work(host) })
	}
	done := make(chan struct{})
	go func() { group.Wait(); close(done) }()
	for {
		select {
		case <-time.After(30 * time.Second):
			t.Logf("%d of %d operations after %s", c.counts.total.Load(), *operations, time.Since(began).Round(time.Second))
		case <-done:
			t.Logf("in %s: %s", time.Since(began).Round(time.Second), &c.counts)
			return
		}
	}
}

// work runs one host's share. Each history gets a new host, except on the first, whose agent lives through them all.
func (c *campaign) work(host int) {
	counts, lasting, readings := &tally{parent: &c.counts}, host == 0, usage{}
	p, judged := newPlayer(counts), false
	defer func() { p.close() }()
	for seed := *firstSeed + uint64(host); c.failed.Load() < *failures && c.dealt.Load() < *operations; seed += uint64(*hosts) {
		before := counts.total.Load()
		c.dealt.Add(int64(*length))
		h := generate(seed, *length, lasting).withoutKinds(omitted)
		f := p.play(h)
		c.dealt.Add(counts.total.Load() - before - int64(*length))
		if f != nil {
			c.failed.Add(1)
			c.t.Errorf("seed %d (lasting agent: %t) %s", seed, lasting, report(h, f))
		}
		if lasting && f == nil {
			readings.read(p.agent, counts.total.Load()-before)
		} else {
			judged = readings.verify(c.t) || judged
			p.close()
			p, readings = newPlayer(counts), usage{}
		}
	}
	if !readings.verify(c.t) && !judged && lasting && *flat {
		c.t.Errorf("no agent lived through %d histories, so its usage was not judged", fewestReadings)
	}
}

func playAlone(h history) *failure {
	p := newPlayer(nil)
	defer p.close()
	return p.play(h)
}

// report shrinks a history that failed, and saves it for replay.
func report(h history, first *failure) string {
	if first.step == 0 {
		return fmt.Sprintf("fails before its first step, on a plain ADD and DEL: %v", first)
	}
	text := fmt.Sprintf("fails at step %d of %d: %v", first.step, len(h), first)
	h = h[:min(first.step, len(h))]
	deadline, last := time.Now().Add(*shrinkFor), first
	small := shrink(h, func(candidate history) bool {
		if time.Now().After(deadline) {
			return false
		}
		f := playAlone(candidate)
		if f == nil || f.kind != first.kind {
			return false
		}
		last = f
		return true
	})
	if last == first {
		text += "\nNo shorter history failed so in the time, as happens with a race. Its last steps:\n" + h[max(0, len(h)-3):].String()
	} else {
		text += fmt.Sprintf("\nShrunk from %d operations to %d:\n%swhich fails at step %d: %v", h.operations(), small.operations(), small, last.step, last)
	}
	file, err := os.CreateTemp("", "cleat-history-*.jsonl")
	if err == nil {
		defer file.Close()
		_, err = file.WriteString(small.String())
	}
	if err != nil {
		return fmt.Sprintf("%s\nIt could not be saved: %v", text, err)
	}
	return fmt.Sprintf("%s\nTo replay it: make test ARGS='./test/torture -run Known -replay %s'", text, file.Name())
}
