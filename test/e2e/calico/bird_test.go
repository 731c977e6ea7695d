//go:build e2e

package calico

import (
	"fmt"
	"net/netip"
	"strings"
	"sync"
	"time"

	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/testkit/expect"
	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

// The tests of BGP give their nodes blocks by hand, since BIRD has no IPAM. Both pools are routed with no tunnel.
func (c *cluster) createRoutedPools() {
	c.create("IPPool", "routed", `{"cidr": "10.10.0.0/16"}`)
	c.create("IPPool", "routed-v6", `{"cidr": "fd10::/48"}`)
}

func blocksOf(number int) []string {
	return []string{fmt.Sprintf("10.10.%d.0/26", number), fmt.Sprintf("fd10:0:0:%d::/122", number)}
}

// routedPod attaches a pod that has an address in each of the blocks with this number.
func routedPod(n *nettest.Node, number int) *nettest.Pod {
	blocks := blocksOf(number)
	return n.NewPod(unique("pod"), fmt.Sprintf(`{"cniVersion": "1.0.0", "name": "routed", "plugins": [{"type": "ptp", "ipam": {
		"type": "host-local", "ranges": [[{"subnet": %q}], [{"subnet": %q}]], "routes": [{"dst": "0.0.0.0/0"}, {"dst": "::/0"}]}}]}`,
		blocks[0], blocks[1])).MustRun("ADD")
}

// giveBlocks gives the node the blocks with this number, and returns a pod in them.
func (n *node) giveBlocks(number int) *nettest.Pod {
	for _, block := range blocksOf(number) {
		name := strings.NewReplacer(".", "-", ":", "-", "/", "-").Replace(block)
		n.cluster.create("IPAMBlock", name, fmt.Sprintf(`{"cidr": %q, "affinity": "host:%s", "strictAffinity": false,
			"allocations": [%snull], "unallocated": [], "attributes": []}`, block, n.name, strings.Repeat("null,", 63)))
		n.cluster.create("BlockAffinity", n.name+"-"+name,
			fmt.Sprintf(`{"cidr": %q, "node": %q, "state": "confirmed", "deleted": "false"}`, block, n.name))
	}
	return routedPod(n.Node, number)
}

// launchRouter is launch with no policy, which would know nothing of routedPod's pods.
func (n *node) launchRouter(args ...string) {
	agent := n.StartAgent(append(args, "--calico", "--kubeconfig-file="+kubeconfig)...)
	n.cluster.Cleanup(func() {
		if n.cluster.Failed() {
			n.cluster.Logf("%s (%s):\n%s", n.name, n.V4, agent.Log())
		}
	})
	n.agent = agent
}

func (n *node) annotate(annotations labels) {
	prefixed := labels{}
	for key, value := range annotations {
		prefixed["projectcalico.org/"+key] = value
	}
	must(server.Patch(n.path(), object{"metadata": object{"annotations": prefixed}}))
}

func (c *cluster) startBIRD(n *nettest.Node, program nettest.BIRDProgram, config string) *nettest.BIRD {
	c.Helper()
	b := n.StartBIRD(program, config)
	c.Cleanup(func() {
		if c.Failed() {
			c.Logf("%s on %s:\n%s", program.Name, n.V4, b.Log())
		}
	})
	return b
}

// startCalicoBIRD runs BIRD 1.6 for each family, with the settings that calico-node gives it for a node mesh.
func (c *cluster) startCalicoBIRD(n *nettest.Node, number int, password string, peers ...*nettest.Node) (birds []*nettest.BIRD) {
	c.Helper()
	for i, program := range []nettest.BIRDProgram{nettest.BIRD1, nettest.BIRD1IPv6} {
		own, block := n.Addresses()[i], blocksOf(number)[i]
		config := fmt.Sprintf(`router id %s;
			protocol kernel { learn; persist; scan time 2; import all; export where source = RTS_BGP; graceful restart; merge paths on; }
			protocol device { scan time 2; }
			protocol direct { interface "eth0"; }
			protocol static { route %s blackhole; }
			template bgp mesh {
				debug { states }; local as 64512; source address %s; multihop; gateway recursive; add paths on; graceful restart;
				connect delay time 1; connect retry time 1; error wait time 1,1; import all; export where net = %[2]s;
			}`, n.V4, block, own)
		for _, peer := range peers {
			addr, options := peer.Addresses()[i], ""
			if addr > own {
				options += "passive on;"
			}
			if password != "" {
				options += fmt.Sprintf("password %q;", password)
			}
			config += fmt.Sprintf("\nprotocol bgp from mesh { neighbor %s as 64512; %s }", addr, options)
		}
		birds = append(birds, c.startBIRD(n, program, config))
	}
	return birds
}

// bird2 starts the configuration of a router that forwards by what it learns.
const bird2 = `router id %s;
	protocol device { }
	protocol direct { ipv4; ipv6; interface "eth0"; }
	protocol kernel { ipv4 { export where source = RTS_BGP; }; merge paths on; }
	protocol kernel { ipv6 { export where source = RTS_BGP; }; merge paths on; }
	template bgp quick { debug { states }; graceful restart on; connect delay time 1; connect retry time 1; error wait time 1,1; }
`

// awaitBIRD waits until what a router says of a prefix has all the phrases, or lacks those that start with "!".
func (c *cluster) awaitBIRD(b *nettest.BIRD, prefix string, phrases ...string) {
	c.Helper()
	c.awaitText("BIRD's route to "+prefix, func() string { return b.Ask("show route all %s", prefix) }, phrases...)
}

// awaitKernel is awaitBIRD for a node's routing table.
func (c *cluster) awaitKernel(n *nettest.Node, prefix string, phrases ...string) {
	c.Helper()
	c.awaitText(n.V4+"'s route to "+prefix, func() string { return kernelRoute(n, prefix) }, phrases...)
}

func kernelRoute(n *nettest.Node, prefix string) string {
	return n.Sh("ip -N %s route show %s", map[bool]string{true: "-6"}[strings.Contains(prefix, ":")], prefix)
}

func (c *cluster) awaitText(what string, read func() string, phrases ...string) {
	c.Helper()
	text, done := "", false
	defer func() {
		if !done {
			c.Logf("%s is:\n%s", what, text)
		}
	}()
	nettest.Eventually(c, fmt.Sprintf("%s to match %q", what, phrases), func() bool {
		text = read()
		for _, phrase := range phrases {
			if wanted, negated := strings.CutPrefix(phrase, "!"); strings.Contains(text, wanted) == negated {
				return false
			}
		}
		return true
	})
	done = true
}

// awaitSession waits until `cleat peers` shows a session in a state.
func (n *node) awaitSession(peer string, state agentapi.SessionState) (found agentapi.Session) {
	n.cluster.Helper()
	n.cluster.awaitText(n.V4+"'s session with "+peer, func() string {
		if n.agent.Metric(fmt.Sprintf("cleat_bgp_session_up{peer=%q,state=%q}", peer, state)) < 0 {
			_, metrics := n.Get("127.0.0.1:8081", "/metrics")
			_, ours, _ := strings.Cut(metrics, "TYPE cleat_bgp_session_up")
			ours, _, _ = strings.Cut(ours, "#")
			return ours
		}
		for _, session := range expect.Decode[[]agentapi.Peer](n.cluster, n.Cleat("peers --json"))[0].Sessions {
			if session.Peer == netip.MustParseAddr(peer) {
				found = session
			}
		}
		return "listed as " + string(found.State)
	}, "listed as "+string(state))
	return found
}

// pingPong waits until one pod reaches another, and then keeps sending datagrams in both families. end fails the test if one
// was not answered.
func (c *cluster) pingPong(from, to *nettest.Pod) (end func()) {
	c.Helper()
	done := make(chan struct{})
	var running sync.WaitGroup
	for i := range to.Result.IPs {
		addr := to.Result.Addr(i)
		nettest.Eventually(c, from.Result.Addr(i)+" to reach "+addr, func() bool {
			_, err := from.Fetch("udp", addr, 80, 100*time.Millisecond)
			return err == nil
		})
		running.Go(func() {
			for {
				select {
				case <-done:
					return
				case <-time.After(10 * time.Millisecond):
				}
				if _, err := from.Fetch("udp", addr, 80, 10*time.Second); err != nil {
					c.Errorf("at %s, from %s: %v", time.Now().Format(time.StampMilli), from.Result.Addr(i), err)
					return
				}
			}
		})
	}
	end = sync.OnceFunc(func() {
		close(done)
		running.Wait()
	})
	c.Cleanup(end)
	return end
}

// watchDeletions returns a function that lists the routes which the node has lost since.
func watchDeletions(n *nettest.Node) func() (deleted []string) {
	monitor := n.Start(nil, "ip", "-N", "monitor", "route")
	nettest.Eventually(n.T, "ip monitor to listen", func() bool {
		n.Sh("ip route add blackhole 203.0.113.255 table 99; ip route flush table 99")
		return monitor.Log() != ""
	})
	return func() (deleted []string) {
		for line := range strings.Lines(monitor.Log()) {
			if strings.HasPrefix(line, "Deleted") && !strings.Contains(line, "table") {
				deleted = append(deleted, line)
			}
		}
		return deleted
	}
}
