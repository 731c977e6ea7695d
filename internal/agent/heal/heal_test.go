package heal

import (
	"testing"
	"time"

	"github.com/cleatnet/cleat/internal/agent"
)

func TestOnlyASingleHostPollsIptablesLegacyOften(t *testing.T) {
	for name, test := range map[string]struct {
		options      agent.Options
		resync, want time.Duration
	}{
		"a single host":                  {agent.Options{Standalone: true}, 5 * time.Second, 500 * time.Millisecond},
		"a DaemonSet's standalone agent": {agent.Options{Standalone: true, HostRoot: "/host"}, 5 * time.Second, 2500 * time.Millisecond},
		"a cluster":                      {agent.Options{}, time.Minute, 30 * time.Second},
	} {
		if got := pollInterval(&test.options, test.resync); got != test.want {
			t.Errorf("%s: got %v, want %v", name, got, test.want)
		}
	}
}
