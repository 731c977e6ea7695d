package attach

import (
	"github.com/cleatnet/cleat/internal/kernel"
	"github.com/cleatnet/cleat/internal/ledger"
)

// Namespace opens a record's namespace for a caller that changes nothing there. It returns nil if the path leads elsewhere.
func (e *Engine) Namespace(record *ledger.Record) *kernel.Namespace {
	ns, _ := e.enter(record)
	return ns
}
