// Package policy tests NetworkPolicy's tables with real packets, and no API server or agent.
package policy

import (
	"flag"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"
	"testing"

	"github.com/cleatnet/cleat/internal/agent/netpol/enforce"
	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/host/firewall/ruleset"
	"github.com/cleatnet/cleat/internal/ledger"
	"github.com/cleatnet/cleat/internal/policy"
	"github.com/cleatnet/cleat/internal/policy/nft"
	"github.com/cleatnet/cleat/internal/testkit/nettest"
	"github.com/cleatnet/cleat/internal/testkit/policytest"
)

var seeds = flag.Uint64("seeds", 50, "how many random clusters to try, and how many loads under traffic")

func TestMain(m *testing.M) { os.Exit(nettest.Main(m.Run)) }

var (
	networks   = []netip.Prefix{netip.MustParsePrefix("10.244.0.0/16"), netip.MustParsePrefix("fd00:244::/48")}
	namespaces = []string{"red", "blue"}
)

// lab is a node with routed pods, one with bridged pods, and a machine outside. Nothing is translated between them.
type lab struct {
	*testing.T
	nodes   []*node
	pods    []*policy.Pod
	ends    []policytest.End
	outside policytest.End
	// lookups is nil unless random policies have domain names.
	lookups []policytest.Lookup
}

type node struct {
	*nettest.Node
	end      policytest.End
	cluster  *policy.Cluster
	compiler *nft.Compiler
	tables   ruleset.Tables
	snooping policy.Snooping
	snooper  *snooper
	// secondary says that its pods have secondary networks.
	secondary bool
}

func newLab(t *testing.T, podsPerNode int) *lab {
	lan := nettest.NewLAN(t)
	l := &lab{T: t, outside: policytest.End{Namespace: lan.Namespace, Addresses: policytest.Addresses(nettest.LANV4, nettest.LANV6)}}
	l.outside.Answer(policytest.Ports...)
	for i, keys := range []string{`"type": "ptp"`, `"type": "bridge", "isGateway": true`} {
		name := fmt.Sprint("node", i+1)
		n := &node{Node: lan.Join(nettest.Plugins), cluster: policy.NewCluster(name)}
		n.end = policytest.End{Namespace: n.Namespace, Addresses: policytest.Addresses(n.V4, n.V6)}
		n.end.Answer(policytest.Ports...)
		n.cluster.SetNetworks(networks)
		n.cluster.SetSubnets(networks)
		n.Must(func() error { return ledger.FromEnvironment().SetPolicyMode(new(ledger.PolicyMode)) })
		n.restart()
		t.Cleanup(n.tables.Close)
		l.nodes = append(l.nodes, n)
		network := fmt.Sprintf(`{"cniVersion": "1.1.0", "name": "pods", "plugins": [{%s, "ipam": {"type": "host-local",
			"ranges": [[{"subnet": "10.244.%[2]d.0/24"}], [{"subnet": "fd00:244:0:%[2]d::/64"}]], "routes": [{"dst": "0.0.0.0/0"}, {"dst": "::/0"}]}}]}`, keys, i+1)
		for range podsPerNode {
			l.addPod(n, name, network, i == 1)
		}
	}
	for i, n := range l.nodes {
		for _, other := range []*nettest.Host{lan.Host, l.nodes[1-i].Host} {
			other.Sh("ip route add 10.244.%[1]d.0/24 via %s; ip route add fd00:244:0:%[1]d::/64 via %[3]s", i+1, n.V4, n.V6)
		}
	}
	l.nodes[1].Sh(`test -d /proc/sys/net/bridge || modprobe br_netfilter
		echo 1 | tee /proc/sys/net/bridge/bridge-nf-call-iptables /proc/sys/net/bridge/bridge-nf-call-ip6tables`)
	// A host cannot ask for a neighbour on behalf of another until its link has an address of its own.
	for _, n := range l.nodes {
		nettest.Eventually(t, "the links' own addresses", func() bool { return n.Sh("ip -6 addr show tentative") == "" })
	}
	return l
}

func (l *lab) addPod(n *node, nodeName, network string, bridged bool) {
	name := fmt.Sprint("pod", len(l.pods))
	container := n.NewContainer(name)
	result := n.Add(network, container.Call())
	end := policytest.End{Namespace: container.Namespace, Addresses: policytest.Addresses(result.Addr(0), result.Addr(1))}
	end.Answer(policytest.Ports...)
	pod := &policy.Pod{
		Pod: ledger.Pod{Namespace: namespaces[len(l.pods)%2], Name: name, UID: name}, Node: nodeName, Addresses: end.Addresses, NodeAddresses: n.end.Addresses,
	}
	hostSide := result.Interfaces[len(result.Interfaces)-2].Name
	n.cluster.Attach(ledger.Key{ContainerID: name}.Tag(), policy.Local{Pod: pod.Pod, Link: hostSide, Bridged: bridged, Addresses: end.Addresses, MACs: []net.HardwareAddr{macOf(end)}})
	l.pods, l.ends = append(l.pods, pod), append(l.ends, end)
}

// restart has the next load start from nothing, as a new agent's does.
func (n *node) restart() {
	n.compiler = nft.NewCompiler(policy.Settings{TunnelPorts: []uint16{8472}, IPIP: true, Families: kernel.Families, Bridges: true,
		Secondary: n.secondary, Snooping: n.snooping})
}

func (n *node) load() {
	n.Must(func() error { return n.write(n.compiler.Compile(n.cluster)) })
}

func (l *lab) load(world policytest.World) {
	for _, n := range l.nodes {
		world.Tell(n.cluster)
		n.load()
		// As the agent does. A probe's ports come round again, and must not pass for a connection that was allowed.
		n.Must(func() error {
			return enforce.DeleteFlows(func(flow agentapi.Flow) bool { return n.cluster.Forbids(flow, n.owns) })
		})
	}
}

// forgetConnections empties conntrack, so that a probe whose ports come round again is a new connection.
func (l *lab) forgetConnections() {
	for _, n := range l.nodes {
		n.Must(func() error { return enforce.DeleteFlows(func(agentapi.Flow) bool { return true }) })
	}
}

func (n *node) owns(addr netip.Addr) bool { return slices.Contains(n.end.Addresses, addr) }

// dice returns dice that know the lab's addresses.
func (l *lab) dice(seed uint64) *policytest.Dice {
	dice := policytest.NewDice(seed, namespaces...)
	for _, end := range slices.Concat(l.ends, []policytest.End{l.outside, l.nodes[0].end, l.nodes[1].end}) {
		dice.Addresses = append(dice.Addresses, end.Addresses...)
	}
	return dice
}

// randomWorld returns the lab's pods in a random cluster.
func (l *lab) randomWorld(seed uint64) policytest.World {
	dice := l.dice(seed)
	dice.Domains = l.lookups != nil
	world := dice.World(l.pods)
	world.Lookups = l.lookups
	for _, pod := range world.Pods {
		pod.Ports = dice.NamedPorts()
	}
	return world
}

// fixed returns the lab's pods under these policies. Each has its name as the label app.
func (l *lab) fixed(policies ...*policytest.NetworkPolicy) policytest.World {
	world := l.randomWorld(0)
	for _, pod := range world.Pods {
		pod.Labels = policy.Labels{"app": pod.Name}
	}
	world.Policies, world.ClusterPolicies = policies, nil
	return world
}

// probes returns those between each pod and every other end.
func (l *lab) probes(world policytest.World) []policytest.Probe { return l.probesBy(world.Probes) }

func (l *lab) probesBy(between func(from, to policytest.End) []policytest.Probe) (probes []policytest.Probe) {
	for i, pod := range l.ends {
		for j, other := range l.ends {
			if i != j {
				probes = append(probes, between(pod, other)...)
			}
		}
		for _, other := range []policytest.End{l.outside, l.nodes[0].end, l.nodes[1].end} {
			probes = slices.Concat(probes, between(pod, other), between(other, pod))
		}
	}
	return probes
}

// compare requires each node's judge, and the kernel, to agree with the model's probes.
func (l *lab) compare(what string, probes []policytest.Probe) {
	l.Helper()
	for _, probe := range probes {
		for _, n := range l.nodes {
			if e := n.cluster.Judge(probe.Question(), n.owns); e.Allowed != probe.Allowed {
				l.Fatalf("%s: %s: the model says allowed = %t, and the judge %+v", what, probe.Flow, probe.Allowed, e)
			}
		}
	}
	if err := policytest.Send(probes); err != nil {
		l.Fatalf("%s: %v", what, err)
	}
}

func (l *lab) send(probes ...[]policytest.Probe) {
	l.Helper()
	if err := policytest.Send(slices.Concat(probes...)); err != nil {
		l.Fatal(err)
	}
}
