package main

import (
	"fmt"
	"math/rand/v2"
	"strconv"
	"time"

	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

const (
	fullNodePods = 250
	repairs      = 3
	// betweenFaults lets the agent finish repairing one fault before the next comes.
	betweenFaults = 500 * time.Millisecond
	// idleTime is long enough for at least one round of each job that the agent runs twice a minute.
	idleTime = 30 * time.Second
)

// fullNode is an agent whose pods have two host ports each, and what it did.
type fullNode struct {
	backend backend
	node    *nettest.Node
	agent   *nettest.Agent

	repairs samples
	// idle is the share of one core.
	idle   float64
	memory residence
}

// measureFullNodes flushes each kind of firewall, and then leaves the agents alone.
func measureFullNodes(t nettest.TB, installed string) ([]*fullNode, error) {
	lan := nettest.NewLAN(t)
	lan.StartEtcd()
	lan.Configure(scaleNetConf)
	nodes := []*fullNode{{backend: nft}, {backend: legacy}}
	for _, f := range nodes {
		f.fill(lan.Join(installed))
		if err := f.timeRepairs(); err != nil {
			return nil, fmt.Errorf("%d pods on %s: %w\n%s", fullNodePods, f.backend, err, f.agent.Log())
		}
	}
	time.Sleep(rest)
	return nodes, nettest.InParallel(len(nodes), func(i int) error { return nodes[i].watchIdle() })
}

func (f *fullNode) fill(node *nettest.Node) {
	node.PrivateEtc()
	node.Sh(`for name in iptables ip6tables; do for suffix in "" -save -restore; do
			ln -sf "/usr/sbin/$name-%s$suffix" "/etc/alternatives/$name$suffix"
		done; done`, f.backend)
	if f.backend == legacy {
		node.Sh("iptables -t mangle -N KUBE-IPTABLES-HINT")
	}
	f.node, f.agent = node, node.StartAgent("--etcd-endpoints="+nettest.EtcdURL, "--ip-masq").Await()
	for i := range fullNodePods {
		const conflist = `{"cniVersion":"1.0.0","name":"bench","plugins":[{"type":"cleat","capabilities":{"portMappings":true}}]}`
		node.Add(conflist, node.NewContainer("pod"+strconv.Itoa(i)).Call().Publish(firstHostPort+2*i, firstHostPort+2*i+1))
	}
}

// timeRepairs counts from the start of the flush until a listing has every host port again.
func (f *fullNode) timeRepairs() error {
	flush, list, phase := "nft flush ruleset", "nft --stateless list ruleset", time.Millisecond
	if f.backend == legacy {
		// The mangle table keeps the kubelet's chain, as the kubelet would put it back.
		flush = "for table in nat filter raw; do iptables -w -t $table -F; iptables -w -t $table -X; done; iptables -w -t mangle -F"
		// Nothing tells the agent, so the time depends on where in its cycle the flush falls.
		list, phase = "iptables-legacy-save", 2500*time.Millisecond
	}
	ports := func() string {
		// A listing can fail while the rules change.
		found, _ := f.node.Try(list + ` | grep -owE '10[0-9]{3}' | sort -u | wc -l`)
		return found
	}
	all := strconv.Itoa(2 * fullNodePods)
	for range repairs {
		time.Sleep(betweenFaults + rand.N(phase))
		if found := ports(); found != all {
			return fmt.Errorf("the rules name %s host ports, not %s", found, all)
		}
		started := time.Now()
		for f.node.Sh("%s", flush); ports() != all; time.Sleep(20 * time.Millisecond) {
			if time.Since(started) > time.Minute {
				return fmt.Errorf("the rules are not back a minute after %s", flush)
			}
		}
		f.repairs = append(f.repairs, time.Since(started))
	}
	return nil
}

func (f *fullNode) watchIdle() error {
	before, err := processorTime(f.agent.PID())
	if err != nil {
		return err
	}
	time.Sleep(idleTime)
	after, err := processorTime(f.agent.PID())
	if err != nil {
		return err
	}
	f.idle = float64(after-before) / float64(idleTime)
	f.memory, err = residenceOf(f.agent.PID())
	return err
}
