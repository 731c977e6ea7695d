package torture

import (
	"errors"
	"strings"

	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

// outcome is how an operation ended.
type outcome struct {
	result nettest.Result
	err    error
}

func (o outcome) refused(code cni.Code) bool {
	refusal, ok := errors.AsType[*nettest.Error](o.err)
	return ok && refusal.Code == int(code)
}

func (o outcome) rangeFull() bool {
	return o.refused(cni.TryAgainLater) && o.says("no IP addresses available")
}

// drifted reports a CHECK that has succeeded, and has repaired or logged something.
func (o outcome) drifted() bool { return errors.As(o.err, new(*nettest.Drift)) }

func (o outcome) says(words string) bool {
	return o.err != nil && strings.Contains(o.err.Error(), words)
}

func (o outcome) describe() string {
	switch {
	case o.err == nil:
		return "done"
	case o.drifted():
		return "drift"
	case nettest.Killed(o.err):
		return "killed"
	case o.refused(cni.PortTaken):
		return "port taken"
	case o.rangeFull():
		return "range full"
	case o.says("no space left"):
		return "disk full"
	case errors.As(o.err, new(*nettest.Error)):
		return "refused"
	}
	return "failed"
}
