package main

import (
	"errors"
	"fmt"
	"log"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

const (
	bgpStartTarget  = 5 * time.Second
	bgpMemoryTarget = 150 * megabyte
	newBlocks       = 20

	// podsPerBlock is how many of a simulated node's addresses are in use.
	podsPerBlock = 30
)

// reflected is a Calico cluster with no mesh and no tunnel. Two BIRD reflectors advertise the blocks of the simulated nodes.
type reflected struct {
	kubernetesStore
	// measured learns the routes. other claims the new blocks.
	measured, other *nettest.Node
	events          *eventLog
}

func (r remote) block() netip.Prefix { return netip.PrefixFrom(r.subnet().Addr(), 26) }

func (c reflected) create(resource, kind, name string, spec object) error {
	return c.server.Create(calicoAPI+resource, calicoObject(kind, name, spec))
}

// claim writes a block and then its confirmed affinity, as IPAM does.
func (c reflected) claim(node string, block netip.Prefix) error {
	allocations, attributes, unallocated := make([]*int, 64), []object{}, []int{}
	for i := range allocations {
		if pod := fmt.Sprintf("app-%d-%s", i, node); i < podsPerBlock {
			allocations[i] = &i
			attributes = append(attributes, object{
				"handle_id": "k8s-pod-network." + pod, "secondary": object{"namespace": "default", "node": node, "pod": pod},
			})
		} else {
			unallocated = append(unallocated, i)
		}
	}
	name := strings.NewReplacer(".", "-", "/", "-").Replace(block.String())
	return errors.Join(
		c.create("ipamblocks", "IPAMBlock", name, object{
			"cidr": block, "affinity": "host:" + node, "strictAffinity": false,
			"allocations": allocations, "unallocated": unallocated, "attributes": attributes,
		}),
		c.create("blockaffinities", "BlockAffinity", node+"-"+name,
			object{"cidr": block, "node": node, "state": "confirmed", "deleted": "false"}))
}

func startReflected(t nettest.TB, installed, apiServer string) (c reflected, err error) {
	lan := nettest.NewLAN(t)
	lan.StartEtcd("--quota-backend-bytes=4000000000")
	if c.kubernetesStore, err = startKubernetes(t, lan, apiServer); err != nil {
		return c, err
	}
	c.measured, c.other = lan.Join(installed), lan.Join(installed)
	if err := errors.Join(installCalicoKinds(lan, c.server, apiServer),
		c.register(c.measured, "measured", netip.MustParsePrefix("10.0.1.0/24")),
		c.register(c.other, "other", netip.MustParsePrefix("10.0.2.0/24")),
		c.create("ippools", "IPPool", "pods", object{"cidr": "10.0.0.0/8", "natOutgoing": true}),
		c.create("bgpconfigurations", "BGPConfiguration", "default", object{"nodeToNodeMeshEnabled": false})); err != nil {
		return c, fmt.Errorf("make the cluster: %w", err)
	}
	if err := nettest.InParallel(largeCluster-2, func(i int) error {
		r := remote(i)
		annotations := map[string]string{"projectcalico.org/IPv4Address": r.address().String() + "/15"}
		return errors.Join(c.server.Create(nodesPath, nodeObject(r.name(), r.address(), r.subnet(), annotations)), c.claim(r.name(), r.block()))
	}); err != nil {
		return c, fmt.Errorf("register the nodes: %w", err)
	}
	// Each route has a next hop of its own, so that it takes an UPDATE of its own.
	var routes strings.Builder
	for r := range remote(largeCluster - 2) {
		fmt.Fprintf(&routes, "route %s via %s;\n", r.block(), r.address())
	}
	for i := range 2 {
		reflector := lan.Join(installed)
		reflector.Sh("ip addr add 198.19.255.%d/15 dev eth0", i+1)
		reflector.StartBIRD(nettest.BIRD2, fmt.Sprintf(`router id %s;
			protocol device { }
			protocol direct { ipv4; }
			protocol static { ipv4; %s }
			template bgp reflected {
				local as 64512; rr client; passive on; graceful restart on;
				ipv4 { import all; export where source != RTS_DEVICE; add paths on; next hop keep; };
			}
			protocol bgp from reflected { neighbor %s as 64512; }
			protocol bgp from reflected { neighbor %s as 64512; }`, reflector.V4, &routes, c.measured.V4, c.other.V4))
		if err := c.create("bgppeers", "BGPPeer", fmt.Sprint("reflector-", i), object{"peerIP": reflector.V4, "asNumber": 64512}); err != nil {
			return c, err
		}
	}
	for _, n := range []*nettest.Node{c.measured, c.other} {
		n.Sh("ip route add 198.18.0.0/15 dev eth0")
	}
	c.events, err = logEvents(c.measured.Namespace)
	return c, err
}

func (c reflected) startAgent(n *nettest.Node) *nettest.Agent {
	return n.StartAgent("--calico", "--kubeconfig-file="+c.server.Kubeconfig)
}

// verify asks iproute2 whether each simulated node's block has its route.
func (c reflected) verify() error {
	want := make([]string, largeCluster-2)
	for i := range want {
		want[i] = fmt.Sprint(remote(i).block(), " via ", remote(i).address())
	}
	have := strings.Split(c.measured.Sh("ip -4 route show root 10.0.0.0/8 | cut -d' ' -f1-3"), "\n")
	slices.Sort(want)
	if slices.Sort(have); !slices.Equal(have, want) {
		return fmt.Errorf("the node's %d routes are not those of the %d blocks", len(have), len(want))
	}
	return nil
}

// timeNewBlocks counts from the acknowledgement of the other node's claim.
func (c reflected) timeNewBlocks() (times samples, _ error) {
	agent := c.startAgent(c.other)
	defer agent.Stop()
	// The first waits for that agent to start.
	for i := range newBlocks + 1 {
		r := remote(largeCluster + i)
		if err := c.claim("other", r.block()); err != nil {
			return nil, err
		}
		acknowledged := time.Now()
		seen, err := c.events.await(r.routed)
		if err != nil {
			return nil, fmt.Errorf("a new block: %w\n%s", err, agent.Log())
		} else if i == 0 {
			time.Sleep(rest)
			continue
		}
		times = append(times, max(0, seen[len(seen)-1].at.Sub(acknowledged)))
		time.Sleep(betweenFaults)
	}
	return times, nil
}

// measureBGP runs the agent in Calico's place in a large cluster, and weighs it in the other modes.
func measureBGP(t *nettest.Program, opts options, installed string) (string, error) {
	apiServer, err := findAPIServer()
	if err != nil || apiServer == "" {
		return "**Without -apiserver, BGP is left out of this run.**", err
	}
	others, err := weighOtherModes(opts, installed, apiServer)
	if err != nil {
		return "", err
	}
	log.Print("bgp: registering the nodes")
	nettest.AgentProgram = opts.cleatd()
	c, err := startReflected(t, installed, apiServer)
	if err != nil {
		return "", err
	}
	defer c.events.close()
	started := time.Now()
	agent := c.startAgent(c.measured)
	first, err := c.events.awaitRoutes(1)
	all, allErr := c.events.awaitRoutes(largeCluster - 3)
	if err := errors.Join(err, allErr, c.verify()); err != nil {
		return "", fmt.Errorf("cold start: %w\n%s", err, agent.Log())
	}
	used, err := processorTime(agent.PID())
	if err != nil {
		return "", err
	}
	times, err := c.timeNewBlocks()
	if err != nil {
		return "", err
	} else if learned := agent.Metric(`cleat_bgp_routes{kind="learned"}`); learned != 2*(largeCluster-2+newBlocks+1) {
		return "", fmt.Errorf("the agent's metrics count %v paths", learned)
	}
	time.Sleep(rest)
	memory, err := residenceOf(agent.PID())
	cold := all.Sub(started)
	return fmt.Sprintf("`cleatd --calico` among %d nodes, each with a block of an unencapsulated pool that both of two reflectors advertise.\n\n%s\n\n%s",
		largeCluster, table([]string{"Measure", "Result"}, [][]string{
			{"Cold start to all routes, from the process's start, ms",
				fmt.Sprintf("%.0f (under %.0f: %s)", milliseconds(cold), milliseconds(bgpStartTarget), verdict(cold < bgpStartTarget))},
			{"Of that, from the first route to the last, ms", fmt.Sprintf("%.0f", milliseconds(all.Sub(first)))},
			{"The agent's processor time until then, ms", fmt.Sprintf("%.0f", milliseconds(used))},
			{fmt.Sprintf("Another node's new block, from its claim to the route: median / worst of %d, ms", newBlocks), judged(times, newBlockTarget)},
			{"Resident (VmRSS), MB", megabytes(memory.now)},
			{"Peak (VmHWM), MB",
				fmt.Sprintf("%s (under %d: %s)", megabytes(memory.peak), int(bgpMemoryTarget/megabyte), verdict(memory.peak < bgpMemoryTarget))},
		}), others), err
}
