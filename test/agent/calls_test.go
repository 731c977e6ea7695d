package agent

import (
	"fmt"
	"strings"
	"testing"

	"github.com/cleatnet/cleat/internal/testkit/expect"
	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

func TestMetricsOfCallsAndConntrack(t *testing.T) {
	t.Parallel()
	n := newLAN(t).node()
	n.WithPlugins()
	n.Script("theirs", `[ $CNI_COMMAND = DEL ] || { echo '{"code": 11, "msg": "not today"}'; exit 1; }`)
	n.up("--standalone").awaitThat("test -e /run/cleat/calls")
	failures := func(cause string) string { return fmt.Sprintf(`cleat_cni_failures_total{cause=%q,verb="ADD"}`, cause) }
	const adds, dels = `cleat_cni_duration_seconds_count{plugin="ptp",verb="ADD"}`, `cleat_cni_duration_seconds_count{plugin="ptp",verb="DEL"}`
	expect.Equal(t, "failures before the first", n.agent.Metric(failures("no_address")), 0)
	network := func(name, ipam string) string {
		return conflist(name, `{"type": "ptp", "ipam": {`+ipam+`}}, {"type": "portmap", "capabilities": {"portMappings": true}}`)
	}
	tiny := network("tiny", `"type": "host-local", "subnet": "10.90.0.0/30", "routes": [{"dst": "0.0.0.0/0"}]`)
	first := n.NewPod("first", tiny).Publish(8080).MustRun("ADD", "CHECK")
	other := n.NewIdlePod("other", tiny).Publish(8080)
	for cause, list := range map[string]string{
		"no_address":    tiny,
		"port_taken":    network("wide", `"type": "host-local", "subnet": "10.91.0.0/24"`),
		"configuration": network("wrong", `"type": "host-local", "subnet": "10.92.0.0/33"`),
		"third_party":   network("theirs", `"type": "theirs"`),
	} {
		if other.Network = list; other.Run("ADD") == nil {
			t.Fatalf("ADD succeeds, and should fail with the cause %s", cause)
		}
		other.MustRun("DEL")
	}
	n.awaitMetric(dels, 4)
	for cause, want := range map[string]float64{"no_address": 1, "port_taken": 1, "configuration": 1, "third_party": 1, "other": 0} {
		expect.Equal(t, cause, n.agent.Metric(failures(cause)), want)
	}
	expect.Equal(t, "ADDs", n.agent.Metric(adds), 5)
	expect.Equal(t, "that they took time", n.agent.Metric(strings.Replace(adds, "_count", "_sum", 1)) > 0, true)

	before := n.agent.Metric("cleat_conntrack_entries")
	wantPublished(first, 8080)
	expect.Equal(t, "that connections have added entries", n.agent.Metric("cleat_conntrack_entries") > max(0, before), true)
	expect.Equal(t, "the limit", fmt.Sprintf("%.0f", n.agent.Metric("cleat_conntrack_entries_limit")), n.Sh("sysctl -n net.netfilter.nf_conntrack_max"))

	t.Log("The next agent counts the calls that no agent has seen, and no others.")
	n.stop()
	first.MustRun("DEL")
	n.up("--standalone")
	nettest.Eventually(t, "the DEL to be counted", func() bool { return n.agent.Metric(dels) > 0 })
	expect.Equal(t, "DELs and ADDs", fmt.Sprint(n.agent.Metric(dels), n.agent.Metric(adds)), "1 -1")
}
