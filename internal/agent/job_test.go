package agent

import (
	"errors"
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/cleatnet/cleat/internal/ledger"
)

func TestPausesAfterFailuresDoubleUpToALimit(t *testing.T) {
	for every, limit := range map[time.Duration]time.Duration{time.Hour: 5 * time.Second, time.Second: time.Second} {
		backoff, longest := (&Job{Every: every}).backoff(), 100*time.Millisecond
		for try := range 100 {
			if pause := backoff.Step(); pause < longest/2 || pause > longest {
				t.Fatalf("every %v: pause %d is %v, want from %v to %v", every, try, pause, longest/2, longest)
			}
			longest = min(2*longest, limit)
		}
	}
}

func TestStatusTellsCausesFromConsequences(t *testing.T) {
	a, broken := new(Agent), errors.New("the link is down")
	a.AddJob(&Job{Name: "cause", Required: true}).SetErr(broken)
	a.AddJob(&Job{Name: "same"}).SetErr(broken)
	a.AddJob(&Job{Name: "blocked", Required: true}).SetErr(fmt.Errorf("%w", Blocked("a subnet")))
	a.AddJob(&Job{Name: "waiting"}).SetErr(Waiting("a file"))
	a.AddJob(&Job{Name: "well", Required: true}).SetErr(nil)
	a.AddJob(&Job{Name: "new", Required: true})
	a.AddJob(&Job{Name: "new and optional"})

	status := a.Status()
	for _, list := range []struct{ got, want []string }{
		{status.Unready, []string{"cause: the link is down", "blocked: waiting for a subnet", "new: it has not run yet"}},
		{status.Troubles, []string{"same: the link is down", "waiting: waiting for a file"}},
		{status.Consequences, []string{"same: the link is down", "blocked: waiting for a subnet", "new: it has not run yet"}},
	} {
		if !slices.Equal(list.got, list.want) {
			t.Errorf("got %q, want %q", list.got, list.want)
		}
	}
}

func TestAWarningIsLoggedOnceAnHour(t *testing.T) {
	var log EventLog
	warning, repair := ledger.Event{Kind: ledger.Warned, Detail: "a warning"}, ledger.Event{Kind: ledger.Restored, Detail: "a repair"}
	got := []bool{log.Record(warning), log.Record(warning), log.Record(repair), log.Record(repair)}
	log.since = log.since.Add(-time.Hour - time.Second)
	if got, want := append(got, log.Record(warning)), []bool{true, false, true, true, true}; !slices.Equal(got, want) {
		t.Errorf("logged %v, want %v", got, want)
	}
}
