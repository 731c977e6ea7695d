package attach

import (
	"time"

	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/ledger"
)

// retractionKind is annotations that the pod gets when the attachment ends.
func retractionKind() kind {
	return kind{
		in:     func(p ledger.Parts) bool { return p.Retraction != nil },
		remove: func(r *removal, p ledger.Parts) error { r.retract(r.record.Pod, *p.Retraction); return nil },
		stage:  settings,
	}
}

// RecordRetraction records the annotations that the pod is to get when the attachment ends.
func (a *Attachment) RecordRetraction(part ledger.Retraction) error {
	return a.note(ledger.Parts{Retraction: &part})
}

func (e *Engine) retract(pod ledger.Pod, part ledger.Retraction) {
	_ = e.Annotate(part.Access, agentapi.Annotation{Pod: pod, Values: part.Values, Provided: part.Provided}, time.Second)
}

// Annotate changes a pod's annotations. It lets go of the host's lock meanwhile, so that no import waits for the API
// server.
func (e *Engine) Annotate(access ledger.APIAccess, change agentapi.Annotation, timeout time.Duration) (err error) {
	cluster := agentapi.Cluster{RunDir: e.Ledger.RunDir, Access: access}
	e.outside(func() { err = cluster.Tell(agentapi.Annotate, change, timeout) })
	return err
}
