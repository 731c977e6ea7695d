package agent

import (
	"fmt"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/cleatnet/cleat/internal/testkit/expect"
	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

func TestNothingIsRepairedThatIsWhole(t *testing.T) {
	each(t, drivers, func(t *testing.T, prefer func(*node)) {
		s := newSite(t, dualStack(vxlan))
		n := s.node()
		prefer(n)
		n.iptables("nft", "-P FORWARD DROP")
		meet(n.start("--ip-masq", "--write-conflist", "--iptables-resync=1", "-v=1"), s.node().start())
		n.limited("bridged", bridged, 8080)
		n.limited("routed", routed, 8082)
		var calls sync.WaitGroup
		for i, network := range []string{bridged, routed, bridged, routed} {
			p := n.newPod(fmt.Sprint("p", i), network, 9000+i)
			calls.Go(func() {
				for _, verb := range []string{"ADD", "DEL", "ADD", "CHECK", "DEL"} {
					if err := p.Run(verb); err != nil {
						t.Errorf("%s: %v", p.ID, err)
					}
				}
			})
		}
		calls.Wait()

		// Each job has a round after the last call, and then one that is watched.
		rounds := func(count int) {
			before := n.agent.Log()
			// These wake the jobs that have slow timers, and leave nothing wrong.
			n.Sh("ip link add spare type veth peer name other; ip link del spare; ip link set eth0 alias %d; nft 'add table spare; delete table spare'", len(before))
			nettest.Eventually(t, "rounds of each job", func() bool {
				since := n.agent.Log()[len(before):]
				return strings.Count(since, "job=firewall") >= count && strings.Contains(since, "job=routes") && strings.Contains(since, "job=mender") && strings.Contains(since, "job=reaper")
			})
		}
		rounds(2)
		const files = "find /var/lib /run/flannel -type f -printf '%p %i %T@\n' | sort"
		written := func() string {
			return n.Sh("%s; nft --handle --stateless list ruleset 2>/dev/null", files) + fmt.Sprint("\n", s.keys(), n.agent.Metric("cleat_overlay_changes_total"))
		}
		before, monitor := written(), n.Start(nil, "ip", "-4", "monitor", "route", "address")
		rounds(3)
		expect.Equal(t, "what was written while idle", difference(before, written()), "")
		expect.Lacks(t, monitor.Log(), "10.244.")
		expect.Lacks(t, n.agent.Log(), "event=restore", "event=reap", "level=WARN", "level=ERROR")
		expect.Equal(t, "repairs and reaps in the event log", fmt.Sprint(n.Events("restore"), n.Events("reap")), "[] []")

		// No job wakes itself.
		quiet := len(n.agent.Log())
		time.Sleep(time.Second)
		for _, job := range []string{"routes", "mender", "restorer", "reaper", "membership", "files"} {
			if count := strings.Count(n.agent.Log()[quiet:], "job="+job); count > 3 {
				t.Errorf("the job %s had %d rounds in an idle second", job, count)
			}
		}
	})
}
