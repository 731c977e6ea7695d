package podnetwork

import (
	"testing"

	"github.com/cleatnet/cleat/internal/agent"
	"github.com/cleatnet/cleat/internal/agent/instance"
	"github.com/cleatnet/cleat/internal/cni/subnetenv"
	"github.com/cleatnet/cleat/internal/ledger"
)

func TestPrecedence(t *testing.T) {
	for want, test := range map[int]struct {
		answersPlugins, writesConflist bool
		file                           string
	}{
		instance.AnswersPlugins: {true, true, subnetenv.DefaultPath},
		instance.WritesConflist: {false, true, subnetenv.DefaultPath},
		instance.HasDefaultFile: {false, false, subnetenv.DefaultPath},
		0:                       {false, false, "/run/green.env"},
	} {
		snapshot := agent.Snapshot{AnswersPlugins: test.answersPlugins, Overlay: &ledger.Overlay{SubnetFile: test.file}}
		if got := precedence(&snapshot, test.writesConflist); got != want {
			t.Errorf("%+v: got %d, want %d", test, got, want)
		}
	}
}
