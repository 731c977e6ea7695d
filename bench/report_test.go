package main

import (
	"testing"
	"time"
)

func TestSamples(t *testing.T) {
	var forty samples
	for d := time.Duration(400); d > 0; d -= 10 {
		forty = append(forty, d)
	}
	for _, test := range []struct {
		samples     samples
		median, p95 time.Duration
	}{
		{samples{7}, 7, 7},
		{samples{9, 1, 5}, 5, 9},
		{forty, 205, 380},
	} {
		if median, p95 := test.samples.median(), test.samples.p95(); median != test.median || p95 != test.p95 {
			t.Errorf("%v: median %v and p95 %v, want %v and %v", test.samples, median, p95, test.median, test.p95)
		}
	}
}

func TestRatioIsAgainstTheFastestPeer(t *testing.T) {
	c := cell{add, 1}
	took := func(d time.Duration) result { return result{times: map[cell]samples{c: {d}}} }
	peers := []result{took(9000), took(2000), took(5000)}
	for _, test := range []struct {
		took    time.Duration
		targets map[cell]float64
		want    string
	}{
		{1000, map[cell]float64{c: 2}, "2.00 (target 2: met)"},
		{1001, map[cell]float64{c: 2}, "1.99 (target 2: **missed**)"},
		{4000, nil, "0.50"},
	} {
		ours := took(test.took)
		ours.stack.targets = test.targets
		if got := ratio(ours, peers, c); got != test.want {
			t.Errorf("%v: got %q, want %q", test.took, got, test.want)
		}
	}
}
