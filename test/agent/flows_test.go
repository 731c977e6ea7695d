package agent

import (
	"fmt"
	"net"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/testkit/expect"
	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

// awaitFlow waits for a flow from an address to a port outside.
func (n *node) awaitFlow(from string, port int) (flow agentapi.FlowRecord) {
	n.t.Helper()
	nettest.Eventually(n.t, fmt.Sprintf("a flow from %s to port %d", from, port), func() bool {
		out, err := n.Try(fmt.Sprintf("%s/cleat flows --json --from %s --port %d", n.BinDir, from, port))
		if err != nil {
			return false
		}
		records := expect.Decode[agentapi.Flows](n.t, out).Records
		if len(records) > 0 {
			flow = records[0]
		}
		return len(records) > 0
	})
	return flow
}

// sendToPorts makes one connection to each of some ports outside.
func sendToPorts(p *nettest.Pod, first, count int) {
	p.Must(func() error {
		conn, err := net.ListenUDP("udp4", new(net.UDPAddr))
		if err != nil {
			return err
		}
		defer conn.Close()
		for port := first; port < first+count && err == nil; port++ {
			_, err = conn.WriteToUDP([]byte("."), &net.UDPAddr{IP: net.ParseIP(outside[0]), Port: port})
		}
		return err
	})
}

func TestFlowsWithoutNetworkPolicy(t *testing.T) {
	t.Parallel()
	n := newLAN(t).node()
	p := n.pod("web", local)
	sendToPorts(p, 7, 1)
	n.up("--standalone", "--flows", "--flows-log=/run/flows.json")
	expect.Equal(t, "the client of a connection that is older than the agent", n.awaitFlow(p.Result.Addr(0), 7).From.Pod, "web")

	// A container that restarts keeps its ID, and gets other addresses.
	before := p.Result.Addr(0)
	p.MustRun("DEL", "ADD")
	expect.Equal(t, "the same address", p.Result.Addr(0) == before, false)
	for i := range p.Result.IPs {
		p.Reaches("outside", outside[i], 80)
		flow := n.awaitFlow(p.Result.Addr(i), 80)
		expect.Equal(t, "the flow", []any{flow.From.Pod, flow.To.Address.String(), flow.ClientHere, flow.Allowed, flow.Sent > 0, flow.Received > 0},
			[]any{"web", outside[i], true, true, true, true})
	}
	nettest.Eventually(t, "the log to have the start", func() bool {
		out, _ := n.Try("cat /run/flows.json")
		return slices.ContainsFunc(strings.Split(out, "\n"), func(line string) bool {
			return strings.Contains(line, `"event":"start"`) && strings.Contains(line, p.Result.Addr(1))
		})
	})

	// This is more than the kernel's queue holds.
	const flood = 12000
	overflow := func() float64 { return n.agent.Metric(`cleat_flows_lost_total{reason="overflow"}`) }
	counted := func() float64 {
		return overflow() + n.agent.Metric(`cleat_flows_lost_total{reason="rate"}`) + n.agent.Metric(`cleat_flows_total{verdict="allowed"}`)
	}
	expect.Equal(t, "overflows at first", overflow(), 0)
	earlier := counted()
	n.agent.Signal(syscall.SIGSTOP)
	defer n.agent.Signal(syscall.SIGCONT)
	sendToPorts(p, 10000, flood)
	n.agent.Signal(syscall.SIGCONT)
	nettest.Eventually(t, "each connection to be recorded or counted as lost", func() bool { return counted()-earlier >= flood })
	expect.Equal(t, "overflows", overflow() > 0, true)
	expect.Contains(t, n.Cleat("flows --port 80 2>&1"), "came too fast to be recorded")
}
