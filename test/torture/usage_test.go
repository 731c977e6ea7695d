package torture

import (
	"fmt"
	"math"
	"slices"
	"testing"
	"time"

	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

// gauges are what must stay flat in an agent, each with how far it wanders in one that leaks nothing.
var gauges = [...]struct {
	name, series string
	unit, slack  float64
}{
	{"resident KiB", "process_resident_memory_bytes", 1024, 4096},
	// The collector's goal follows what was live at its last run.
	{"heap goal KiB", "go_memstats_next_gc_bytes", 1024, 1024},
	{"descriptors", "process_open_fds", 1, 2},
	{"goroutines", "go_goroutines", 1, 2},
}

// usage is that of one agent.
type usage struct {
	operations int64
	// readings has, for each gauge, one after each history.
	readings [len(gauges)][]float64
}

// read takes the least of a few looks, since a round in progress holds more.
func (u *usage) read(agent *nettest.Agent, operations int64) {
	u.operations += operations
	for i, gauge := range gauges {
		least := math.Inf(1)
		for range 4 {
			least = min(least, agent.Metric(gauge.series))
			time.Sleep(5 * briefWait)
		}
		u.readings[i] = append(u.readings[i], least/gauge.unit)
	}
}

// growth compares the least of the second quarter of the readings with the least of the last. The first is for warming up.
func growth(readings []float64) (early, late float64) {
	quarter := len(readings) / 4
	return slices.Min(readings[quarter:][:quarter]), slices.Min(readings[len(readings)-quarter:])
}

// With fewer, an agent that is warm would be compared with one that is not.
const fewestReadings = 8

func (u *usage) verify(t *testing.T) (judged bool) {
	if len(u.readings[0]) < fewestReadings {
		return false
	}
	summary := fmt.Sprintf("one agent through %d operations:", u.operations)
	for i, gauge := range gauges {
		readings := u.readings[i]
		early, late := growth(readings)
		summary += fmt.Sprintf("\n  %-14s %6.0f early, %6.0f late, %6.0f at most", gauge.name, early, late, slices.Max(readings))
		if early <= 0 || late > early+gauge.slack {
			t.Errorf("the agent's %s went from %.0f to %.0f: %.0f", gauge.name, early, late, readings)
		}
	}
	t.Log(summary)
	return true
}
