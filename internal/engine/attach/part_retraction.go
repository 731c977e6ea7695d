package attach

import (
	"time"

	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/ledger"
)

// RecordRetraction records annotations to give the pod when the attachment ends.
func (a *Attachment) RecordRetraction(part ledger.Retraction) error {
	return a.note(func(parts *ledger.Parts) { parts.Retraction = &part })
}

func (h *locked) retract(part ledger.Retraction) {
	_ = h.Annotate(part.Access, agentapi.Annotation{Pod: h.record.Pod, Values: part.Values, Provided: part.Provided}, time.Second)
}

// Annotate changes a pod's annotations, and keeps no import waiting for the API server.
func (e *Engine) Annotate(access ledger.APIAccess, change agentapi.Annotation, timeout time.Duration) (err error) {
	cluster := agentapi.Cluster{RunDir: e.Ledger.RunDir, Access: access}
	e.outside(func() { err = cluster.Tell(agentapi.Annotate, change, timeout) })
	return err
}
