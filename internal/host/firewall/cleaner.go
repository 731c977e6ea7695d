package firewall

import (
	"encoding/json"
	"fmt"
	"io"
	"net/netip"
	"os"
	"slices"
	"time"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/host/conntrack"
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

// cleanerInput is the cleaner's input.
type cleanerInput struct {
	Ledger    *ledger.Ledger
	Handovers portChanges
}

// FlushFlows sees to the conntrack entries of the ports that have changed hands.
func (f *Firewall) FlushFlows() {
	work := cleanerInput{f.Ledger, f.flows}
	if f.flows = nil; len(work.Handovers) == 0 || conntrack.Empty() {
		return
	}
	input, err := json.Marshal(work)
	for target := range work.Handovers.leftByTarget() {
		f.Ledger.StoreCacheBytes(pendingCache(target), input)
	}
	if err != nil || !kernel.Detach(CleanerName, input) {
		f.deleteFlows(work.Handovers)
	}
}

func (f *Firewall) deleteFlows(h portChanges) {
	if len(h) == 0 || conntrack.Empty() {
		return
	} else if err := h.deleteStale(f.Ledger, briefWait); err != nil {
		f.Owners.Report(ledger.Warned, nil, err.Error())
	}
}

// pendingCache holds the input of the cleaner that has yet to delete the conntrack entries which lead to an address.
func pendingCache(target netip.Addr) string { return "flows-" + target.String() }

func (h portChanges) leftByTarget() map[netip.Addr]portChanges {
	left := map[netip.Addr]portChanges{}
	for _, one := range h {
		if !one.Arrived {
			left[one.Target] = append(left[one.Target], one)
		}
	}
	return left
}

// ClearAddresses does what a cleaner has yet to do for some addresses, so that no flow to their last holder reaches the next.
func (f *Firewall) ClearAddresses(addresses []netip.Prefix) {
	var all portChanges
	for _, address := range addresses {
		var pending cleanerInput
		f.Ledger.LoadCache(pendingCache(address.Addr()), &pending)
		all = append(all, pending.Handovers.leftByTarget()[address.Addr()]...)
	}
	f.deleteFlows(all)
}

// CleanerMain is the cleaner, and returns its exit status.
func CleanerMain(input io.Reader) int {
	var work cleanerInput
	if err := json.NewDecoder(input).Decode(&work); err != nil || work.Ledger == nil {
		fmt.Fprintf(os.Stderr, "%s is only for Cleat's plugins to start\n", CleanerName)
		return 2
	}
	if !slices.ContainsFunc(work.Handovers, func(h portChange) bool { return h.Arrived }) {
		time.Sleep(chainTime)
	}
	if err := work.Handovers.deleteStale(work.Ledger, fullWait); err != nil {
		work.Ledger.Log(ledger.Event{Kind: ledger.Warned, Plugin: CleanerName, Detail: err.Error()})
		return 1
	}
	return 0
}
