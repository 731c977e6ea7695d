package main

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

const (
	smallCluster = 2
	largeCluster = 5000
	joins        = 40
	// rest is how long an agent is left alone before its memory is measured.
	rest = 5 * time.Second
)

// scaleRun is what one agent did in a cluster of one size.
type scaleRun struct {
	store string
	nodes int
	// These end when the last route is in place.
	fromStart, fromList time.Duration

	joins samples
	// own counts the kernel's events about the nodes that joined, and strays all others in that time.
	own, strays int

	route, device samples
	memory        residence
}

// measureScale runs cleatd in small and large clusters, and on a node that is full of pods.
func measureScale(t *nettest.Program, opts options, installed string) (string, error) {
	nettest.AgentProgram = opts.cleatd()
	openers := []storeOpener{openEtcd}
	apiServer, err := findAPIServer()
	if err != nil {
		return "", err
	} else if apiServer != "" {
		openers = append(openers, kubernetesOpener(apiServer))
	}
	var runs []scaleRun
	for _, open := range openers {
		more, err := measureStore(open, installed)
		if err != nil {
			return "", err
		}
		runs = append(runs, more...)
	}
	full, err := measureFullNodes(t, installed)
	if err != nil {
		return "", err
	}
	return scaleReport(runs, full, apiServer != ""), nil
}

// measureStore grows one cluster. Its servers end with it, so that they slow nothing else.
func measureStore(open storeOpener, installed string) (runs []scaleRun, _ error) {
	t := new(nettest.Program)
	defer t.Close()
	lan := nettest.NewLAN(t)
	lan.StartEtcd()
	node := lan.Join(installed)
	s, err := open(t, node)
	if err != nil {
		return nil, err
	}
	registered := 0
	for _, nodes := range []int{smallCluster, largeCluster} {
		err := nettest.InParallel(nodes-1-registered, func(i int) error { return s.add(remote(registered + i)) })
		if err != nil {
			return nil, fmt.Errorf("%s: register %d nodes: %w", s.name(), nodes, err)
		}
		registered = nodes - 1
		run, err := measureAgent(node, s, nodes)
		if err != nil {
			return nil, fmt.Errorf("%s, %d nodes: %w", s.name(), nodes, err)
		}
		runs = append(runs, run)
		node.Reboot()
		node.Plug()
	}
	return runs, nil
}

// trial is a running agent, with the netlink events of its node.
type trial struct {
	scaleRun
	node   *nettest.Node
	events *eventLog
}

func measureAgent(node *nettest.Node, s store, nodes int) (scaleRun, error) {
	events, err := logEvents(node.Namespace)
	if err != nil {
		return scaleRun{}, err
	}
	defer events.close()
	t := trial{scaleRun{store: s.name(), nodes: nodes}, node, events}
	inflow, err := meterInflow(node.Namespace, "eth0")
	if err != nil {
		return scaleRun{}, err
	}
	started := time.Now()
	agent := node.StartAgent(append(s.flags(), "--ip-masq")...)
	defer agent.Stop()
	routed, err := events.awaitRoutes(nodes - 1)
	t.fromStart, t.fromList = routed.Sub(started), routed.Sub(inflow.bulkArrived(started, routed))
	if err != nil {
		return scaleRun{}, fmt.Errorf("cold start: %w\n%s", err, agent.Log())
	}
	agent.Await()
	for _, step := range []func() error{t.verify, func() error { return t.timeJoins(s) }, t.timeRepairs, t.verify} {
		if err := step(); err != nil {
			return scaleRun{}, fmt.Errorf("%w\n%s", err, agent.Log())
		}
	}
	// Prometheus would have called by now.
	if peers := agent.Metric(`cleat_peers{state="routed"}`); int(peers) != nodes-1 {
		return scaleRun{}, fmt.Errorf("the agent's metrics count %v peers", peers)
	}
	time.Sleep(rest)
	t.memory, err = residenceOf(agent.PID())
	return t.scaleRun, err
}

// timeJoins has each node leave again, so that the cluster keeps its size.
func (t *trial) timeJoins(s store) error {
	for i := range joins {
		joiner := remote(largeCluster + i)
		t.events.drain()
		if err := s.add(joiner); err != nil {
			return err
		}
		acknowledged := time.Now()
		seen, err := t.events.await(joiner.routed)
		if err != nil {
			return fmt.Errorf("join: %w", err)
		}
		// The agent can hear of a write before its writer does.
		t.joins = append(t.joins, max(0, seen[len(seen)-1].at.Sub(acknowledged)))
		for _, n := range append(seen, t.events.drain()...) {
			if joiner.concerns(n) {
				t.own++
			} else {
				t.strays++
			}
		}
		if err := s.remove(joiner); err != nil {
			return err
		} else if _, err := t.events.await(joiner.unrouted); err != nil {
			return fmt.Errorf("leave: %w", err)
		}
	}
	return nil
}

// timeRepairs counts from the start of the command that does the damage.
func (t *trial) timeRepairs() error {
	for range repairs {
		for _, fault := range []struct {
			command string
			routes  int
			times   *samples
		}{
			{"ip route del " + remote(0).subnet().String(), 1, &t.route},
			{"ip link del " + tunnelDevice, t.nodes - 1, &t.device},
		} {
			time.Sleep(betweenFaults)
			t.events.drain()
			started := time.Now()
			t.node.Sh("%s", fault.command)
			routed, err := t.events.awaitRoutes(fault.routes)
			if err != nil {
				return fmt.Errorf("after %s: %w", fault.command, err)
			}
			*fault.times = append(*fault.times, routed.Sub(started))
		}
	}
	return nil
}

// verify asks iproute2 whether the tunnel has each peer's three entries, and no others.
func (t *trial) verify() error {
	for listing, line := range map[string]func(remote) string{
		"ip -4 route show dev %s | cut -d' ' -f1-3":               func(r remote) string { return fmt.Sprint(r.subnet(), " via ", r.subnet().Addr()) },
		"ip -4 neigh show dev %s nud permanent | cut -d' ' -f1-3": func(r remote) string { return fmt.Sprint(r.subnet().Addr(), " lladdr ", r.mac()) },
		"bridge fdb show dev %s | cut -d' ' -f1-3":                func(r remote) string { return fmt.Sprint(r.mac(), " dst ", r.address()) },
	} {
		want := make([]string, t.nodes-1)
		for i := range want {
			want[i] = line(remote(i))
		}
		have := strings.Split(t.node.Sh(listing, tunnelDevice), "\n")
		slices.Sort(want)
		if slices.Sort(have); !slices.Equal(have, want) {
			return fmt.Errorf("the %d lines of %q are not those of the %d peers", len(have), fmt.Sprintf(listing, tunnelDevice), len(want))
		}
	}
	return nil
}
