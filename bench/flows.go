package main

import (
	"errors"
	"fmt"
	"log"
	"math/rand/v2"
	"net"
	"net/netip"
	"time"

	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

const (
	flowsRateTarget   = 0.95
	flowsMemoryTarget = 20 * megabyte
	// flowsBursts makes each measurement long enough for the agent's reading to fall within it.
	flowsBursts = 10
	// flowsKinds is several times as many kinds of connection as the agent keeps.
	flowsKinds = 20000
)

// measureFlows runs two nodes that enforce NetworkPolicy, and differ only in --flows.
func measureFlows(t *nettest.Program, opts options, installed string) (string, error) {
	apiServer, err := findAPIServer()
	if err != nil || apiServer == "" {
		return "**Without -apiserver, flows are left out of this run.**", err
	}
	nettest.AgentProgram = opts.cleatd()
	const recording, other = 0, 1
	nodes, err := startPolicyNodes(t, installed, apiServer, [2][]string{
		recording: {"--network-policy", "--flows"}, other: {"--network-policy"},
	})
	if err != nil {
		return "", err
	}
	log.Print("flows: timing")
	var connections [2]rates
	var busy [2]time.Duration
	order, started := rand.New(rand.NewPCG(1, 1)), time.Now()
	for i, n := range nodes {
		if busy[i], err = processorTime(n.agent.PID()); err != nil {
			return "", err
		}
	}
	for range opts.rounds {
		for _, i := range order.Perm(len(nodes)) {
			var sum float64
			for range flowsBursts {
				rate, err := nodes[i].pods.connectionRate()
				if sum += rate; err != nil {
					return "", err
				}
			}
			connections[i] = append(connections[i], sum/flowsBursts)
			time.Sleep(250 * time.Millisecond) // The agent reads what is left.
		}
	}
	elapsed := time.Since(started)
	metric := nodes[recording].agent.Metric
	recorded, lost := metric(`cleat_flows_total{verdict="allowed"}`), metric(`cleat_flows_lost_total{reason="overflow"}`)
	var memory [2]residence
	for i, n := range nodes {
		used, err := processorTime(n.agent.PID())
		busy[i] = used - busy[i]
		if err := errors.Join(err, n.fillFlows()); err != nil {
			return "", err
		} else if memory[i], err = residenceOf(n.agent.PID()); err != nil {
			return "", err
		}
	}
	// The agent holds the answer for a second, and then gives back all that it can.
	nodes[recording].Cleat("flows >/dev/null")
	listing, err := residenceOf(nodes[recording].agent.PID())
	if err != nil {
		return "", err
	}
	times, interval := compare(connections[recording], connections[other], flowsRateTarget)
	added := memory[recording].now - memory[other].now
	return "Flows, on a node of the cluster that the part policy makes. The node beside it is the same, without `--flows`.\n\n" +
		table([]string{"Measure", "Result", "Detail"}, [][]string{
			{"New connections, times those without", times, fmt.Sprintf("%.1f against %.1f thousand a second; 95%% interval %s",
				connections[recording].median(), connections[other].median(), interval)},
			{"Connections recorded, and events lost", fmt.Sprintf("%.0f, %.0f", recorded, lost), fmt.Sprintf("The agent takes %.1f µs of CPU for each, in %.0f s",
				float64((busy[recording]-busy[other]).Microseconds())/recorded, elapsed.Seconds())},
			{"Added resident memory with a full buffer, MB", fmt.Sprintf("%s (at most %d: %s)", megabytes(added), int(flowsMemoryTarget/megabyte),
				verdict(added <= flowsMemoryTarget)), fmt.Sprintf("%s against %s; %s during a listing of all",
				megabytes(memory[recording].now), megabytes(memory[other].now), megabytes(listing.now))},
		}), nil
}

// fillFlows has the node itself send a datagram to many ports of a pod.
func (n *policyNode) fillFlows() error {
	err := n.Do(func() error {
		socket, err := net.ListenUDP("udp4", nil)
		if err != nil {
			return err
		}
		defer socket.Close()
		for port := uint16(1); port <= flowsKinds && err == nil; port++ {
			if _, err = socket.WriteToUDPAddrPort(nil, netip.AddrPortFrom(n.pods.address, 20000+port)); port%200 == 0 {
				time.Sleep(60 * time.Millisecond)
			}
		}
		return err
	})
	return err
}
