package recovery

import (
	"errors"
	"fmt"
	"testing"
	"time"

	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

// In report-only mode nothing makes room, so an ADD that tries again until something has would never end.
func TestADDEndsInReportOnlyMode(t *testing.T) {
	t.Parallel()
	for name, tc := range map[string]struct {
		by     maker
		damage string
	}{
		"with a record":           {cleat, "true"},
		"with a corrupt record":   {cleat, "truncate -s 40 " + records + "/*"},
		"with no record":          {cleat, "rm " + records + "/*"},
		"with no record or lease": {cleat, "rm " + records + "/* " + leases + "/*[.:]2"},
		"of the reference":        {reference, "true"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			n := newNode(t, "nft", bridge, 3)
			dead := n.start(tc.by, n.newPod("dead", 0))
			n.kill(dead)
			n.ageLeases()
			n.Sh("%s", tc.damage)
			n.Cleat("reaper report-only")
			n.WithPlugins()
			for _, plugin := range []string{"bridge", "portmap", "firewall"} {
				n.Script(plugin, fmt.Sprintf("exec timeout -s KILL %.0f %s/%s", nettest.Scaled(20*time.Second).Seconds(), nettest.Plugins, plugin))
			}
			// The first wants the dead one's addresses, and the second its port.
			successor, competitor := n.newPod("heir", 0), n.newPod("rival", 1)
			successor.Publish(8100)
			competitor.Publish(dead.Ports[0])
			var attached []*pod
			for _, p := range []*pod{successor, competitor} {
				if err := n.add(p); err == nil {
					attached = append(attached, p)
				} else if !errors.As(err, new(*nettest.Error)) {
					t.Fatalf("an ADD gave no answer: %v", err)
				}
			}
			n.serves("after its ADD succeeded", attached...)
			if reaped := n.Events("reap"); len(reaped) > 0 {
				t.Errorf("the reaper was only to report, and has reaped: %v", reaped)
			}
		})
	}
}
