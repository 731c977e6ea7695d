package whereabouts

import (
	"testing"
	"time"
)

func TestAnAbsenceCountsOnlyWhileItIsWatched(t *testing.T) {
	now := time.Now()
	missing := &absences{now: func() time.Time { return now }, byKey: map[string]absence{}}
	for i, look := range []struct {
		after, want time.Duration
		cameBack    bool
	}{
		{0, 0, false}, {time.Minute, time.Minute, false}, {longestGap, time.Minute + longestGap, false},
		{longestGap + time.Second, 0, false}, {time.Minute, time.Minute, false},
		{time.Minute, 0, true}, {-time.Hour, 0, false}, {time.Minute, time.Minute, false},
	} {
		if now = now.Add(look.after); look.cameBack {
			missing.end("n1")
		}
		if got := missing.note("n1"); got != look.want {
			t.Errorf("look %d: missing for %v, want %v", i, got, look.want)
		}
	}
}
