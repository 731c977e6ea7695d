package cluster

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"
)

func TestPersistBacksOff(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, cancel := context.WithTimeout(t.Context(), 100*time.Second)
		defer cancel()
		var tries []time.Time
		Persist(ctx, "nothing", func(context.Context) error {
			tries = append(tries, time.Now())
			return errors.New("away")
		})
		if first := tries[1].Sub(tries[0]); first > 100*time.Millisecond {
			t.Errorf("the first pause is %v", first)
		}
		for i := 8; i < len(tries); i++ {
			if pause := tries[i].Sub(tries[i-1]); pause < 2500*time.Millisecond || pause > 5*time.Second {
				t.Errorf("pause %d is %v", i, pause)
			}
		}
		if len(tries) < 20 {
			t.Errorf("it gave up after %d tries", len(tries))
		}
	})
}
