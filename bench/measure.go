package main

import (
	"errors"
	"fmt"
	"log"
	"net/netip"
	"sync"
	"time"

	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

const (
	// callPause outlasts what a call leaves the kernel to finish (link events,
	// RCU grace periods), which would otherwise slow the next call.
	callPause = 50 * time.Millisecond
	// fillPause outlasts the IPv6 announcements of a bridge full of new pods.
	fillPause = 3 * time.Second

	portsApart    = 1000
	memoryRounds  = 3
	untimedRounds = 1 + memoryRounds // for each size; the first verifies
)

// result is what was measured of one stack.
type result struct {
	stack stack
	times map[cell]samples
	// peak is the most resident memory of any one process, in bytes. Peers have none.
	peak int64
	// firstPort and latePort are rates of connections to the host's first port and its portsApart-th.
	firstPort, latePort rates
}

// measure times every host at every size. No namespace is destroyed before the
// run is over: the kernel cleans up after one in the background, under locks
// that all hosts share, and would charge that to whichever stack came next.
func measure(hosts []*host, sizes []int, rounds int) ([]result, error) {
	results := make([]result, len(hosts))
	for i, h := range hosts {
		results[i] = result{stack: h.stack, times: map[cell]samples{}}
	}
	for _, size := range sizes {
		log.Printf("size %d: starting the standing pods", size)
		var taking []int
		for i, h := range hosts {
			if h.stack.reaches(size) {
				taking = append(taking, i)
			}
		}
		if err := fill(hosts, size); err != nil {
			return nil, err
		}
		for _, i := range taking {
			if err := hosts[i].verify(); err != nil {
				return nil, err
			}
			if err := results[i].weigh(hosts[i]); err != nil {
				return nil, err
			}
		}
		time.Sleep(fillPause)

		log.Printf("size %d: timing %d rounds", size, rounds)
		for round := range rounds {
			for turn := range taking {
				i := taking[(round+turn)%len(taking)]
				if err := results[i].time(hosts[i]); err != nil {
					return nil, err
				}
			}
		}
	}
	for i, h := range hosts {
		if err := results[i].connect(h, rounds); err != nil {
			return nil, err
		}
	}
	return results, nil
}

// fill brings every host up to size standing pods. Nothing is timed, so the hosts work at once.
func fill(hosts []*host, size int) error {
	pods := make([][]*pod, len(hosts))
	for i, h := range hosts {
		if h.stack.reaches(size) {
			pods[i] = h.newPods(size - len(h.outcome))
		}
	}
	errs := make([]error, len(hosts))
	var group sync.WaitGroup
	for i, h := range hosts {
		group.Go(func() {
			for _, p := range pods[i] {
				if errs[i] = h.call(add, p, untimed); errs[i] != nil {
					return
				}
				h.outcome = append(h.outcome, p)
			}
		})
	}
	group.Wait()
	return errors.Join(errs...)
}

// time takes one sample of each verb, on a new pod.
func (r *result) time(h *host) error {
	p := h.newPod()
	for _, v := range verbs {
		h.writeOtherTable()
		time.Sleep(callPause)
		var took time.Duration
		if err := h.call(v, p, timed(&took)); err != nil {
			return err
		}
		c := cell{v, len(h.outcome)}
		r.times[c] = append(r.times[c], took)
	}
	return nil
}

// connect compares the first host port with a late one, if the host has so many.
func (r *result) connect(h *host, rounds int) error {
	if 2*len(h.outcome) < portsApart {
		return nil
	}
	for range streamsPerRound * rounds {
		for port, into := range map[int]*rates{0: &r.firstPort, portsApart - 1: &r.latePort} {
			p := h.outcome[port/2]
			published := p.ports[port%2]
			pair := podPair{client: h.outside, server: p.Container, address: netip.IPv4Unspecified()}
			rate, err := pair.connectionRateVia(netip.AddrPortFrom(netip.MustParseAddr(nettest.HostV4), uint16(published.HostPort)), published.ContainerPort)
			if err != nil {
				return fmt.Errorf("%s: host port %d: %w", h.stack.name, published.HostPort, err)
			}
			*into = append(*into, rate)
		}
	}
	return nil
}

// weigh measures Cleat's memory in calls of its own, because tracing slows them.
func (r *result) weigh(h *host) error {
	if r.stack.peer() {
		return nil
	}
	for range memoryRounds {
		p := h.newPod()
		for _, v := range verbs {
			h.writeOtherTable()
			if err := h.call(v, p, weighed(&r.peak)); err != nil {
				return err
			}
		}
	}
	return nil
}
