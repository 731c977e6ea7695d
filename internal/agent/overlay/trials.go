package overlay

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"time"

	"github.com/cleatnet/cleat/internal/agent/probe"
	"github.com/cleatnet/cleat/internal/base/kernel"
)

// trial is the pings that show whether a peer can be reached over the next back end, and over the former one.
// A family that the pair lacks has the zero Way.
type trial struct {
	next, former kernel.PerFamily[probe.Way]
	// direct goes to the peer's own address, and shows whether it answers pings at all.
	direct probe.Way
}

// verdict is the outcome of a trial so far.
type verdict int

const (
	undecided verdict = iota
	// works means that a full-size packet has passed the next back end in every family.
	works
	// blocked means that only the former back end works.
	blocked
	// likely means that neither answers, although the peer is there. Answers come back over the former back end, so this is how
	// it looks when that one is broken, which may be the reason for the change.
	likely
	// silent means that nothing answers. The peer is down or drops pings, and the former back end may well work.
	silent
)

const (
	// blockedAfter leaves WireGuard the time to repeat a handshake, which it does after 5 s.
	blockedAfter = 7 * time.Second
	silentAfter  = 15 * time.Second
	// retryEvery spaces out the pings of a trial that has failed.
	retryEvery = 3 * time.Second
)

// trialState is what the job backend-trials knows of one trial.
type trialState struct {
	began, tried, formerAnswered time.Time
	verdict                      verdict
}

func (s *trialState) due(now time.Time) bool {
	return s.verdict == undecided || s.verdict != works && now.Sub(s.tried) >= retryEvery
}

// note takes in one round's answers.
func (s *trialState) note(next, former, direct bool, now time.Time) {
	if s.began.IsZero() {
		s.began, s.formerAnswered = now, now
	}
	if s.tried = now; former {
		s.formerAnswered = now
	}
	switch {
	case next:
		s.verdict = works
	case former && now.Sub(s.began) >= blockedAfter:
		s.verdict = blocked
	case now.Sub(s.formerAnswered) < silentAfter:
	case direct:
		s.verdict = likely
	default:
		s.verdict = silent
	}
}

func waysOf(ways kernel.PerFamily[probe.Way]) []probe.Way {
	return slices.DeleteFunc([]probe.Way{ways.V4, ways.V6}, func(way probe.Way) bool { return way == probe.Way{} })
}

// runTrials is a round of the job backend-trials. It is a job of its own, since a ping that is lost takes a second.
func (n *network) runTrials(ctx context.Context) error {
	states, started := map[trial]*trialState{}, time.Now()
	var ways []probe.Way
	for _, t := range loaded(&n.trialsDue) {
		if states[t] = cmp.Or(n.trialStates[t], new(trialState)); states[t].due(started) {
			ways = append(append(ways, waysOf(t.next)...), waysOf(t.former)...)
			// Where a firewall drops this ping, waiting for it would slow down every pair's first try.
			if !states[t].began.IsZero() {
				ways = append(ways, t.direct)
			}
		}
	}
	answered, err := probe.Try(ctx, ways)
	if err != nil {
		return err
	}
	passed := func(ways kernel.PerFamily[probe.Way]) bool {
		return !slices.ContainsFunc(waysOf(ways), func(way probe.Way) bool { return !answered[way] })
	}
	verdicts, goesOn := map[trial]verdict{}, false
	for t, state := range states {
		if state.due(started) {
			state.note(passed(t.next), passed(t.former), answered[t.direct], time.Now())
		}
		verdicts[t], goesOn = state.verdict, goesOn || state.verdict != works
	}
	if n.trialStates = states; !maps.Equal(verdicts, loaded(&n.verdicts)) {
		n.verdicts.Store(&verdicts)
		n.routes.Wake()
	}
	if goesOn {
		n.trials.Wake()
	}
	return nil
}
