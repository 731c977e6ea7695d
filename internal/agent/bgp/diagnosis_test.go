package bgp

import (
	"testing"

	"github.com/cleatnet/cleat/internal/agentapi"
)

func TestWrongASOutlastsThePeersErrorWait(t *testing.T) {
	var s sessionState
	s.set(openRejected(s.Connection))
	if s.set(closedAtOnce(s.Connection)); s.state != agentapi.WrongAS {
		t.Errorf("during the wait, the state is %s", s.state)
	}
	s.rejectedAt = s.rejectedAt.Add(-errorWait)
	if s.set(closedAtOnce(s.Connection)); s.state != agentapi.Closed {
		t.Errorf("after the wait, the state is %s", s.state)
	}
}
