package whereabouts

import (
	"maps"
	"sync"
	"time"

	"github.com/cleatnet/cleat/internal/ledger"
)

// absences times how long things have been missing from the API. One check proves nothing: a deleted Node can register again,
// and a restored server lacks what came after its backup.
type absences struct {
	// period is how long an absence must last to count.
	period time.Duration
	now    func() time.Time

	mu    sync.Mutex
	byKey map[string]absence
}

// absence has the times of the first and the last check that found a thing missing.
type absence struct{ First, Last time.Time }

// longestGap is several of an agent's rounds. After a longer time with no check, the thing may have been back.
const longestGap = 2 * time.Minute

func (a absence) lapsed(now time.Time) bool { return now.Sub(a.Last).Abs() > longestGap }

// note records that a check has found a thing missing, and returns how long it has been missing.
func (a *absences) note(key string) time.Duration {
	a.mu.Lock()
	defer a.mu.Unlock()
	now, found := a.now(), a.byKey[key]
	if found.lapsed(now) {
		found.First = now
	}
	a.byKey[key] = absence{found.First, now}
	return now.Sub(found.First)
}

// end records that things exist again.
func (a *absences) end(keys ...string) {
	a.mu.Lock()
	defer a.mu.Unlock()
	for _, key := range keys {
		delete(a.byKey, key)
	}
}

// absencesCache carries the absences from one call to the next where no agent runs.
const absencesCache = "pool-absences"

func (a *absences) load(from *ledger.Ledger) {
	var stored map[string]absence
	from.LoadCache(absencesCache, &stored)
	a.mu.Lock()
	defer a.mu.Unlock()
	maps.Copy(a.byKey, stored)
}

func (a *absences) store(into *ledger.Ledger) {
	a.prune()
	a.mu.Lock()
	defer a.mu.Unlock()
	into.StoreCache(absencesCache, a.byKey)
}

func (a *absences) prune() {
	a.mu.Lock()
	defer a.mu.Unlock()
	maps.DeleteFunc(a.byKey, func(_ string, found absence) bool { return found.lapsed(a.now()) })
}

// Every agent times the absence under nodeKey from its watch, to know when to forget a node's claim. Addresses are freed only
// by the absence under nodeAndPodsKey, for which each check asks the server about the Node and its pods.
func nodeKey(node string) string        { return "node " + node }
func nodeAndPodsKey(node string) string { return "node and pods " + node }
