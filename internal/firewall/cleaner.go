package firewall

import (
	"encoding/json"
	"fmt"
	"io"
	"os"
	"slices"
	"time"

	"github.com/cleatnet/cleat/internal/firewall/conntrack"
	"github.com/cleatnet/cleat/internal/kernel"
	"github.com/cleatnet/cleat/internal/ledger"
)

// The kernel finds a port's conntrack entries only by walking those of the whole machine.
// So a plugin starts its own program again for that, and does not wait.

// CleanerName is the name that the program then has.
const CleanerName = "cleat-conntrack"

// These bound the wait for a last holder's late replies: in a caller that others wait for, and in the cleaner.
const (
	briefWait = 20 * time.Millisecond
	fullWait  = time.Second
)

// chainTime is long enough for the rest of a chain's DEL. The kernel deletes no link while it walks the conntrack table.
const chainTime = 20 * time.Millisecond

// cleaning is the cleaner's input.
type cleaning struct {
	Ledger    *ledger.Ledger
	Handovers handovers
}

// flushFlows sees to the conntrack entries of the ports that have changed hands.
func (f *Firewall) flushFlows() {
	work := cleaning{f.Ledger, f.flows}
	if f.flows = nil; len(work.Handovers) == 0 || conntrack.Empty() {
		return
	}
	if input, err := json.Marshal(work); err == nil && kernel.Detach(CleanerName, input) {
		return
	}
	if err := work.Handovers.deleteStale(f.Ledger, briefWait); err != nil {
		f.Owners.Report(ledger.Warned, nil, err.Error())
	}
}

// CleanerMain is the cleaner, and returns its exit status.
func CleanerMain(input io.Reader) int {
	var work cleaning
	if err := json.NewDecoder(input).Decode(&work); err != nil || work.Ledger == nil {
		fmt.Fprintf(os.Stderr, "%s is only for Cleat's plugins to start\n", CleanerName)
		return 2
	}
	if !slices.ContainsFunc(work.Handovers, func(h handover) bool { return h.Arrived }) {
		time.Sleep(chainTime)
	}
	if err := work.Handovers.deleteStale(work.Ledger, fullWait); err != nil {
		work.Ledger.Log(ledger.Event{Kind: ledger.Warned, Plugin: CleanerName, Detail: err.Error()})
		return 1
	}
	return 0
}
