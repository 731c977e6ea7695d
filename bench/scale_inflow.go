package main

import (
	"fmt"
	"os"
	"strings"
	"time"

	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

// inflow follows the bytes that a link receives. It shows when the list of nodes arrived, without relying on the agent.
type inflow struct {
	stop     chan struct{}
	readings chan []inflowReading
}

type inflowReading struct {
	at    time.Time
	bytes int64
}

func meterInflow(in *nettest.Namespace, link string) (*inflow, error) {
	var counters *os.File
	if err := in.Do(func() (err error) { counters, err = os.Open("/proc/thread-self/net/dev"); return err }); err != nil {
		return nil, fmt.Errorf("read the links' counters: %w", err)
	}
	buffer := make([]byte, 4096)
	read := func() (r inflowReading) {
		size, _ := counters.ReadAt(buffer, 0) // It ends with EOF.
		_, line, _ := strings.Cut(string(buffer[:size]), link+":")
		r.at = time.Now()
		_, _ = fmt.Sscan(line, &r.bytes)
		return r
	}
	f := &inflow{make(chan struct{}), make(chan []inflowReading)}
	readings := []inflowReading{read()}
	go func() {
		defer counters.Close()
		for {
			select {
			case <-f.stop:
				f.readings <- readings
				return
			case <-time.After(5 * time.Millisecond):
				readings = append(readings, read())
			}
		}
	}()
	return f, nil
}

// bulkArrived stops the meter, and returns the last time at which over 1% of what came by end
// was still to come. That errs early, so the agent's share of the time is never understated.
func (f *inflow) bulkArrived(start, end time.Time) time.Time {
	close(f.stop)
	readings := <-f.readings
	for len(readings) > 1 && readings[len(readings)-1].at.After(end) {
		readings = readings[:len(readings)-1]
	}
	before, after := readings[0].bytes, readings[len(readings)-1].bytes
	for _, r := range readings[1:] {
		if 100*(r.bytes-before) < 99*(after-before) {
			start = r.at
		}
	}
	return start
}
