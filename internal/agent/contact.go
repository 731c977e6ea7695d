package agent

import "github.com/cleatnet/cleat/internal/agentapi"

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
