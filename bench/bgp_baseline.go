package main

import (
	"flag"
	"fmt"
	"net/netip"
	"path/filepath"
	"time"

	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

// addedMemoryTarget is the most that GoBGP and Calico's other parts may cost an agent that does not use them.
const addedMemoryTarget = 10 * megabyte

var baselineFlag = flag.String("baseline", "", "an older cleatd `program`, with whose memory the part bgp compares the agent's")

// weighOtherModes compares the agent's resident memory with an older one's, in the modes that speak no BGP.
func weighOtherModes(opts options, installed, apiServer string) (string, error) {
	if *baselineFlag == "" {
		return "**Without -baseline, the agent's memory in the other modes is left out of this run.**", nil
	}
	baseline, err := filepath.Abs(*baselineFlag)
	if err != nil {
		return "", err
	}
	t := new(nettest.Program)
	defer t.Close()
	lan := nettest.NewLAN(t)
	lan.StartEtcd()
	lan.Configure(scaleNetConf)
	cluster, err := startKubernetes(t, lan, apiServer)
	if err != nil {
		return "", err
	}
	modes := []struct {
		name   string
		flags  []string
		agents []*nettest.Agent
	}{
		{name: "Standalone", flags: []string{"--standalone"}},
		{name: "Overlay on etcd", flags: append(etcdStore{}.flags(), "--ip-masq")},
		{name: "Overlay on Kubernetes, with NetworkPolicy", flags: append(cluster.flags(), "--ip-masq", "--network-policy")},
	}
	for i := range modes {
		for j, program := range []string{baseline, opts.cleatd()} {
			node, number := lan.Join(installed), 2*i+j
			if err := cluster.register(node, fmt.Sprint("node", number), netip.MustParsePrefix(fmt.Sprintf("10.0.%d.0/24", number))); err != nil {
				return "", err
			}
			nettest.AgentProgram = program
			modes[i].agents = append(modes[i].agents, node.StartAgent(modes[i].flags...).Await())
			modes[i].agents[j].Metric("cleat_ready") // Prometheus would call.
		}
	}
	time.Sleep(rest)
	var rows [][]string
	for _, mode := range modes {
		before, err := residenceOf(mode.agents[0].PID())
		if err != nil {
			return "", err
		}
		now, err := residenceOf(mode.agents[1].PID())
		if err != nil {
			return "", err
		}
		added := now.now - before.now
		rows = append(rows, []string{mode.name, megabytes(before.now), megabytes(now.now),
			fmt.Sprintf("%s (at most %d: %s)", megabytes(added), int(addedMemoryTarget/megabyte), verdict(added <= addedMemoryTarget)),
			megabytes(now.files - before.files)})
	}
	return table([]string{"Resident (VmRSS), MB", "The baseline", "Now", "Added", "Of that, the program's file"}, rows), nil
}
