package plugin

import (
	"errors"
	"os"
	"time"

	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/base/filelock"
	"github.com/cleatnet/cleat/internal/cluster/multinet"
	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/engine/delegate"
	"github.com/cleatnet/cleat/internal/host/ipam"
	"github.com/cleatnet/cleat/internal/ledger"
)

// count leaves an ADD or a DEL that has ended for the agent's metrics.
func (c *call) count(started time.Time, err error) {
	if c.verb == "ADD" || c.verb == "DEL" {
		ledger.FromEnvironment().CountCall(ledger.Call{Verb: c.verb, Plugin: c.plugin, Took: time.Since(started), Cause: causeOf(err)})
	}
}

// causeOf sorts failures by their fix. The code that the runtime gets is not enough, since most have "try again later".
func causeOf(err error) ledger.Cause {
	if err == nil {
		return ""
	}
	_, unavailable := errors.AsType[*ipam.UnavailableError](err)
	_, refused := errors.AsType[*delegate.RefusedError](err)
	switch code := cni.CodeOf(err); {
	case refused:
		return ledger.CauseThirdParty
	case unavailable, cni.HasCode(err, cni.NoAddress):
		return ledger.CauseNoAddress
	case code == cni.PortTaken:
		return ledger.CausePortTaken
	case agentapi.Unconnected(err):
		return ledger.CauseAgent
	case errors.Is(err, agentapi.ErrAPIServer):
		return ledger.CauseAPIServer
	case errors.Is(err, filelock.ErrTimeout), errors.Is(err, os.ErrDeadlineExceeded):
		return ledger.CauseTimeout
	case code.BlamesInput(), errors.Is(err, multinet.ErrNoNetwork), errors.Is(err, delegate.ErrNotFound):
		return ledger.CauseConfiguration
	case code == cni.InvalidNetns:
		return ledger.CauseNamespace
	case code == cni.IOFailure:
		return ledger.CauseFiles
	case code == cni.TryAgainLater:
		return ledger.CauseNotReady
	}
	return ledger.CauseOther
}
