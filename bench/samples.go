package main

import (
	"slices"
	"time"
)

// samples holds at least one timing, in any order.
type samples []time.Duration

func (s samples) median() time.Duration {
	sorted := slices.Sorted(slices.Values(s))
	return (sorted[(len(s)-1)/2] + sorted[len(s)/2]) / 2
}

// p95 is the least sample that 95% of them do not exceed.
func (s samples) p95() time.Duration {
	return slices.Sorted(slices.Values(s))[(95*len(s)+99)/100-1]
}
