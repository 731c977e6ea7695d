package main

import (
	"errors"
	"fmt"
	"log"
	"slices"
	"sync"
	"time"

	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

const (
	burstSize, burstRounds = 50, 3
	// A stack cycles until it has used up its time or its pods.
	cycleTime, cyclePods = 3 * time.Second, 150
	// settlePause outlasts what calls leave to their children and to the kernel.
	settlePause = 300 * time.Millisecond
	// tick is the unit of /proc/stat.
	tick = 10 * time.Millisecond
)

// loaded is what was measured of one stack under load.
type loaded struct {
	bursts samples
	// cycle is the time of an ADD and a DEL, with no pause between any, and cpu what the whole machine spent on them.
	cycle, cpu time.Duration
}

// measureLoad times many ADDs at once, and then ADD and DEL with no rest.
func measureLoad(t *nettest.Program, opts options, installed string) (string, error) {
	hosts := bootAll(t, opts, installed)
	if err := fill(hosts, 1); err != nil {
		return "", err
	}
	results := make([]loaded, len(hosts))
	for round := range burstRounds {
		log.Printf("%d ADDs at once: round %d of %d", burstSize, round+1, burstRounds)
		for i, h := range hosts {
			took, err := h.burst()
			if err != nil {
				return "", err
			}
			results[i].bursts = append(results[i].bursts, took)
		}
	}
	for i, h := range hosts {
		if err := errors.Join(results[i].sustain(h), h.verify()); err != nil {
			return "", err
		}
	}
	return loadReport(hosts, results), nil
}

func (h *host) burst() (time.Duration, error) {
	pods := h.newPods(burstSize)
	atOnce := func(v verb) error {
		errs := make([]error, len(pods))
		var group sync.WaitGroup
		for i, p := range pods {
			group.Go(func() { errs[i] = h.call(v, p, untimed) })
		}
		group.Wait()
		return errors.Join(errs...)
	}
	h.writeOtherTable()
	time.Sleep(settlePause)
	start := time.Now()
	if err := atOnce(add); err != nil {
		return 0, err
	}
	return time.Since(start), atOnce(del)
}

func (l *loaded) sustain(h *host) error {
	pods := h.newPods(cyclePods)
	time.Sleep(settlePause)
	before, err := readCPUTime()
	cycles, start := 0, time.Now()
	for ; err == nil && cycles < len(pods) && time.Since(start) < cycleTime; cycles++ {
		err = errors.Join(h.call(add, pods[cycles], untimed), h.call(del, pods[cycles], untimed))
	}
	if err != nil {
		return err
	}
	l.cycle = time.Since(start) / time.Duration(cycles)
	time.Sleep(settlePause)
	after, err := readCPUTime()
	l.cpu = time.Duration(after.used-before.used) * tick / time.Duration(cycles)
	return err
}

func loadReport(hosts []*host, results []loaded) string {
	var peers []time.Duration
	for i, h := range hosts {
		if h.stack.peer() {
			peers = append(peers, results[i].bursts.median())
		}
	}
	var rows [][]string
	for i, h := range hosts {
		r, faster := results[i], ""
		if !h.stack.peer() && len(peers) > 0 {
			faster = judge(slices.Min(peers), r.bursts.median(), h.stack.burstTarget)
		}
		rows = append(rows, []string{
			h.stack.title, fmt.Sprintf("%.0f", milliseconds(r.bursts.median())), faster,
			fmt.Sprintf("%.1f", 1/r.cycle.Seconds()), fmt.Sprintf("%.1f", milliseconds(r.cpu)),
		})
	}
	return table([]string{
		"Stack", fmt.Sprintf("%d ADDs at once, ms (median of %d)", burstSize, burstRounds), "Times faster than the fastest peer",
		"ADD and DEL cycles a second", "CPU ms a cycle",
	}, rows)
}
