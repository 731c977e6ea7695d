package agent

import (
	"context"
	"log/slog"
	"time"

	"github.com/cleatnet/cleat/internal/agentapi"
)

// contact is nil for an agent with no access to Kubernetes.
func (a *agent) contact() *agentapi.Contact {
	if a.questions == nil {
		return nil
	}
	last, err := a.questions.client.LastContact()
	contact := &agentapi.Contact{Last: last.UTC()}
	if err != nil {
		contact.Lost = err.Error()
	}
	return contact
}

// logContact says when the API server is lost and when it is back, and repeats the first while it lasts.
func (a *agent) logContact(ctx context.Context) {
	const lookEvery, repeatEvery = time.Second, 5 * time.Minute
	for said := (time.Time{}); ; {
		select {
		case <-ctx.Done():
			return
		case <-time.After(lookEvery):
		}
		switch contact := a.contact(); {
		case contact.Lost != "" && time.Since(said) > repeatEvery:
			slog.Warn("going on with what is known of the cluster, since " + contact.String())
			said = time.Now()
		case contact.Lost == "" && !said.IsZero():
			slog.Info("following the API server again")
			said = time.Time{}
		}
	}
}
