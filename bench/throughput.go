package main

import (
	"fmt"
	"math"
	"math/rand/v2"

	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

// streamsPerRound is above one because many short streams share the machine's noise better than a few long ones.
const streamsPerRound = 3

// contest compares one of Cleat's back ends with a baseline, if it has one.
type contest struct {
	backend  string
	baseline string
	join     joiner
	// target is the least multiple of the baseline's throughput.
	target float64
}

var contests = []contest{
	{"vxlan", "the same links made with `ip`", joinByVXLAN, 0.95},
	{"host-gw", "the same routes made with `ip`", joinByRoutes, 0.95},
	{"udp", "a relay of one packet per call", joinByRelay, 2},
	{backend: "wireguard"},
}

// entrant is one side of a contest.
type entrant struct {
	name  string
	pods  podPair
	rates *rates
}

// outcome is a contest's result.
type outcome struct {
	contest
	ours, theirs rates
}

// measureThroughput streams TCP from pod to pod across two hosts.
func measureThroughput(t *nettest.Program, opts options, installed string) (string, error) {
	outcomes := make([]outcome, len(contests))
	var pairings [][]entrant
	for i, c := range contests {
		outcomes[i].contest = c
		pairing := []entrant{{c.backend, podsOnCleat(t, opts, installed, c.backend), &outcomes[i].ours}}
		if c.join != nil {
			pairing = append(pairing, entrant{c.baseline, podsByHand(t, c.join), &outcomes[i].theirs})
		}
		pairings = append(pairings, pairing)
	}
	// Rivals run back to back, so that they meet the same noise, and in no fixed order.
	order := rand.New(rand.NewPCG(1, 1))
	for range streamsPerRound * opts.rounds {
		for _, pairing := range pairings {
			for _, i := range order.Perm(len(pairing)) {
				rate, err := pairing[i].pods.stream()
				if err != nil {
					return "", fmt.Errorf("%s: %w", pairing[i].name, err)
				}
				*pairing[i].rates = append(*pairing[i].rates, rate)
			}
		}
	}
	return throughputReport(outcomes), nil
}

// compare judges the median ratio of rates that were taken back to back, and gives its 95% interval.
func compare(ours, theirs rates, target float64) (judged, interval string) {
	ratios := make(rates, len(ours))
	for round := range ratios {
		ratios[round] = ours[round] / theirs[round]
	}
	// Rounded down, so that a near miss never reads as its target.
	times := math.Floor(100*ratios.median()) / 100
	low, high := ratios.confidence()
	low, high = math.Floor(100*low)/100, math.Ceil(100*high)/100 // Or it could exclude that figure.
	return fmt.Sprintf("%.2f (target %g: %s)", times, target, verdict(times >= target)), fmt.Sprintf("%.2f to %.2f", low, high)
}

func throughputReport(outcomes []outcome) string {
	spread := func(r rates) string {
		return fmt.Sprintf("%.2f (%.2f to %.2f)", r.median(), r.quantile(0.25), r.quantile(0.75))
	}
	var rows [][]string
	for _, s := range outcomes {
		row := []string{s.backend, spread(s.ours), "none", "", "", ""}
		if len(s.theirs) > 0 {
			times, interval := compare(s.ours, s.theirs, s.target)
			row = append(row[:2], s.baseline, spread(s.theirs), times, interval)
		}
		rows = append(rows, row)
	}
	return fmt.Sprintf("One TCP stream from pod to pod across two hosts, in Gbit/s: median and quartiles of %d streams of %v. Times is the median ratio of streams run back to back.\n\n%s",
		len(outcomes[0].ours), streamTime, table([]string{"Back end", "Cleat", "Baseline", "Its rate", "Times", "95% interval"}, rows))
}
