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

// CleanerName is the process name of that second run of the program, the cleaner.
const CleanerName = "cleat-conntrack"

// These limit the wait for late replies from a port's previous container. The brief one is for a call that others are waiting
// for, and the full one for the cleaner.
const (
	briefWait = 20 * time.Millisecond
	fullWait  = time.Second
)

// chainTime delays the cleaner until the other plugins of the chain have run their DEL, because the kernel deletes no link
// while it walks the conntrack table.
const chainTime = 20 * time.Millisecond

// cleanerInput is the cleaner's input.
type cleanerInput struct {
	Ledger  *ledger.Ledger
	Changes portChanges `json:"Handovers"`
}

// FlushFlows deletes the stale conntrack entries of the ports that were published or removed, in the background if it can.
func (f *Firewall) FlushFlows() {
	work := cleanerInput{f.Ledger, f.flows}
	if f.flows = nil; len(work.Changes) == 0 || conntrack.Empty() {
		return
	}
	input, err := json.Marshal(work)
	for target := range work.Changes.leftByTarget() {
		f.Ledger.StoreCacheBytes(pendingCache(target), input)
	}
	if err != nil || !kernel.Detach(CleanerName, input) {
		f.deleteFlows(work.Changes)
	}
}

func (f *Firewall) deleteFlows(h portChanges) {
	if len(h) == 0 || conntrack.Empty() {
		return
	} else if err := h.deleteStale(f.Ledger, briefWait); err != nil {
		f.Owners.Report(ledger.Warned, nil, err.Error())
	}
}

// pendingCache names the cache with the input of a cleaner that has not yet deleted the conntrack entries for an address.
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

// ClearAddresses finishes the work that a cleaner has pending for some addresses, so that a connection to an address's
// previous container does not reach the next one.
func (f *Firewall) ClearAddresses(addresses []netip.Prefix) {
	var all portChanges
	for _, address := range addresses {
		var pending cleanerInput
		f.Ledger.LoadCache(pendingCache(address.Addr()), &pending)
		all = append(all, pending.Changes.leftByTarget()[address.Addr()]...)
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
	if !slices.ContainsFunc(work.Changes, func(h portChange) bool { return h.Arrived }) {
		time.Sleep(chainTime)
	}
	if err := work.Changes.deleteStale(work.Ledger, fullWait); err != nil {
		work.Ledger.Log(ledger.Event{Kind: ledger.Warned, Plugin: CleanerName, Detail: err.Error()})
		return 1
	}
	return 0
}
