//go:build e2e

package calico

import (
	"fmt"
	"io"
	"net"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/cleatnet/cleat/internal/testkit/expect"
	"github.com/cleatnet/cleat/internal/testkit/nettest"
	"github.com/cleatnet/cleat/internal/testkit/policytest"
)

// keepDoing repeats a step until the function that it returns is called, and requires that it never fails.
func (c *cluster) keepDoing(what string, step func() error) (stop func()) {
	c.Helper()
	must(step())
	ending := make(chan struct{})
	var running sync.WaitGroup
	running.Go(func() {
		for range 30000 {
			if err := step(); err != nil {
				c.Errorf("%s: %v", what, err)
				return
			}
			select {
			case <-ending:
				return
			case <-time.After(10 * time.Millisecond):
			}
		}
	})
	stop = sync.OnceFunc(func() {
		close(ending)
		running.Wait()
	})
	c.Cleanup(stop)
	return stop
}

// keepTalking keeps one TCP connection busy. The server listens on listenPort, and the client dials address.
func (c *cluster) keepTalking(client, server *nettest.Namespace, listenPort int, address string) (stop func()) {
	c.Helper()
	var listener net.Listener
	var near net.Conn
	server.Must(func() (err error) { listener, err = net.Listen("tcp", fmt.Sprint(":", listenPort)); return err })
	defer listener.Close()
	client.Must(func() (err error) {
		near, err = net.DialTimeout("tcp", address, nettest.Scaled(10*time.Second))
		return err
	})
	far, err := listener.Accept()
	must(err)
	for _, end := range []net.Conn{near, far} {
		must(end.(*net.TCPConn).SetLinger(0))
		c.Cleanup(func() { _ = end.Close() })
	}
	go func() { _, _ = io.Copy(far, far) }()
	return c.keepDoing("the connection to "+address, func() error {
		_ = near.SetDeadline(time.Now().Add(nettest.Scaled(10 * time.Second)))
		if _, err := near.Write([]byte(".")); err != nil {
			return err
		}
		_, err := near.Read(make([]byte, 1))
		return err
	})
}

// keepAsking starts new UDP flows, which nothing retransmits, and requires that the server sees each come from source.
func (c *cluster) keepAsking(client *nettest.Namespace, address string, port int, source string) (stop func()) {
	c.Helper()
	return c.keepDoing(fmt.Sprintf("new flows to %s port %d", address, port), func() error {
		reply, err := client.Fetch("udp", address, port, 10*time.Second)
		if err == nil && reply.Peer != source {
			return fmt.Errorf("the server saw %s, want %s", reply.Peer, source)
		}
		return err
	})
}

// awaitReason waits until the agent says why it is not ready.
func (n *node) awaitReason(text string) {
	n.cluster.Helper()
	nettest.Eventually(n.cluster, "the reason "+text, func() bool {
		_, why := n.agent.Ready()
		return strings.Contains(why, text)
	})
}

func (n *node) installPlugins() *nettest.Daemon {
	return n.Start(nil, nettest.Plugins+"/cleat", "install", "--agent=false", "--replace", "--replace-calico", "--bin-dir="+pluginDir)
}

// withholdPolicies keeps new agents from reading policies, until the function that it returns is called.
func (c *cluster) withholdPolicies() (restore func()) {
	const binding = "/apis/rbac.authorization.k8s.io/v1/clusterrolebindings/cleat-policy"
	var before struct{ Subjects []object }
	must(server.Get(binding, &before))
	must(server.Patch(binding, object{"subjects": nil}))
	restore = func() { must(server.Patch(binding, object{"subjects": before.Subjects})) }
	c.Cleanup(restore)
	return restore
}

// TestSwitch takes a node from Calico and gives it back, while its pod talks and a stranger keeps knocking.
func TestSwitch(t *testing.T) {
	c := newCluster(t)
	c.create("IPPool", "default", `{"cidr": "10.48.0.0/16", "vxlanMode": "Always", "natOutgoing": true}`)
	c.create("NetworkPolicy", "friends", `{"selector": "app == 'server'", "types": ["Ingress"], "ingress": [
		{"action": "Allow", "source": {"selector": "app == 'friend'"}}, {"action": "Allow", "source": {"notNets": ["10.48.0.0/16"]}}]}`)
	h := c.newCalicoHost()
	const hostPort, knockPort, outsidePort = 8080, 9, 7048
	elder := h.join(labels{"app": "server"}, hostPort)

	peer := c.newNode(nil)
	peer.BinDir = pluginDir
	clean := peer.Snapshot()
	expect.Equal(t, "the installer's exit code", peer.installPlugins().Wait(), 0)
	peer.launch().await()
	friend, stranger := peer.newPod(object{"labels": labels{"app": "friend"}}).run(), peer.newPod(nil).run()
	friendAddress := friend.Result.Addr(0)
	peerBlock := netip.PrefixFrom(netip.MustParseAddr(friendAddress), 26).Masked().String()
	h.routeTo(peer, peerBlock)
	h.felix("iptables", elder, friendAddress)
	h.felix("nftables", elder, friendAddress)
	h.Sh(`ip route add 10.48.200.0/26 via %s proto bird metric 1024; ip route add 198.51.100.0/24 via %[1]s proto static
		iptables-nft -A FORWARD -s 203.0.113.1 -m comment --comment mine -j DROP; ipset create calibration hash:ip`, nettest.LANV4)
	lan.ServeAt("outside", fmt.Sprint(nettest.LANV4, ":", outsidePort+serial))

	knocks := policytest.End{Namespace: elder.Namespace}.Count(knockPort)
	stopKnocking := policytest.End{Namespace: stranger.Namespace}.Stream([]netip.Addr{netip.MustParseAddr(calicoPodAddress)}, time.Millisecond, knockPort)
	traffic := []func(){
		func() { stopKnocking() },
		c.keepTalking(friend.Namespace, elder.Namespace, 81, calicoPodAddress+":81"),
		c.keepTalking(elder.Namespace, lan.Namespace, outsidePort, fmt.Sprint(nettest.LANV4, ":", outsidePort)),
		c.keepAsking(friend.Namespace, calicoPodAddress, 80, friendAddress),
		c.keepAsking(elder.Namespace, nettest.LANV4, outsidePort+serial, h.V4),
	}
	tunnel := h.Sh("ip -o link show vxlan.calico | cut -d: -f1")

	// The label starts Cleat's pod while calico-node is still there.
	state := func() string { return h.Rules() + h.Sh("ip route; ip -o link; ls -A %s /etc/cni/net.d", pluginDir) }
	before, allowPolicies := state(), c.withholdPolicies()
	installer := h.installPlugins()
	h.launch().awaitReason("calico-node is running")
	nettest.Eventually(t, "the installer to wait", func() bool { return strings.Contains(installer.Log(), "Waiting for calico-node") })
	expect.Equal(t, "the host while calico-node runs", state(), before)

	// Felix's rules outlast Cleat's routes and masquerade, for as long as Cleat has no policy.
	h.stopCalicoNode()
	expect.Equal(t, "the installer's exit code", installer.Wait(), 0)
	h.awaitReason("Cleat's policy, which must be in force")
	expect.Contains(t, h.Rules(), "cali-FORWARD", "table ip calico")
	newcomer, added := h.newPod(nil), make(chan error)
	go func() {
		err := newcomer.Run("ADD")
		for deadline := time.Now().Add(nettest.Scaled(time.Minute)); err != nil && time.Now().Before(deadline); time.Sleep(20 * time.Millisecond) {
			err = newcomer.Run("ADD")
		}
		if err == nil {
			_, err = newcomer.Fetch("udp", friendAddress, 80, 10*time.Second)
		}
		added <- err
	}()
	allowPolicies()
	if err := <-added; err != nil {
		t.Fatalf("the first packet of a pod that starts during the takeover: %v", err)
	}
	h.agent.Await()
	expect.Contains(t, h.Rules(), "!cali-", "!cali:", "!calico {", "!calico-arp", "203.0.113.1")
	expect.Equal(t, "the IP sets", h.Sh("ipset list -n"), "calibration")
	nettest.Eventually(t, "the routes of Felix and BIRD to go", func() bool { return h.Sh("ip route show proto 80; ip route show proto bird") == "" })
	expect.Contains(t, h.Sh("ip route"), "198.51.100.0/24", "blackhole "+calicoBlock, calicoPodAddress+" dev cali")
	nettest.Eventually(t, "NetworkUnavailable to be false", func() bool {
		var found struct{ Status struct{ Conditions []object } }
		must(server.Get(h.path(), &found))
		return slices.ContainsFunc(found.Status.Conditions, func(one object) bool {
			return one["type"] == "NetworkUnavailable" && one["status"] == "False"
		})
	})
	expect.Equal(t, "the tunnel's address", h.annotation("IPv4VXLANTunnelAddr"), calicoTunnelAddress)
	expect.Equal(t, "the new pod's address", newcomer.Result.Addr(0), "10.48.7.2")
	expect.Equal(t, "the conflists", h.Sh("cd /etc/cni/net.d; ls *.conflist"), "10-calico.conflist")
	lan.Reaches(elder.ID, h.V4, hostPort)

	// The handover keeps all that protects the pods until Felix is back, and cuts off the pods that neither knows.
	h.agent.Stop()
	h.agent = h.StartAgent("--uninstall", "--handover")
	h.awaitReason("calico-node to start")
	h.Sh("cmp /bin/true %s/calico", pluginDir)
	early := h.newPod(nil)
	h.attach(early, "10.48.7.9")
	friend.CannotReach("10.48.7.9", 80)
	h.startCalicoNode()
	h.awaitReason("Felix's rules for IPv4")
	h.felix("nftables", elder, friendAddress)
	h.awaitReason("the pods that Cleat attached")
	expect.Lacks(t, h.Rules(), "cleat_policy", "cleat_handover", "10.48.0.0/16 }")
	expect.Contains(t, h.Sh("ip route; ip link show vxlan.calico"), "!proto 204", "!alias", peerBlock+" via", "blackhole "+calicoBlock+" proto 80")
	newcomer.Destroy()
	h.agent.Await()
	expect.Lacks(t, strings.ToLower(strings.Join(h.Snapshot(), "\n")+h.Sh("ls -A %s", pluginDir)), "cleat")
	lan.Reaches(elder.ID, h.V4, hostPort)

	for _, stop := range traffic {
		stop()
	}
	expect.Equal(t, "the stranger's packets that arrived", knocks(), 0)
	expect.Equal(t, "the tunnel's index", h.Sh("ip -o link show vxlan.calico | cut -d: -f1"), tunnel)

	// With no handover, nothing stays.
	peer.agent.Stop()
	peer.StartAgent("--uninstall").Await()
	expect.Equal(t, "what uninstalling leaves", peer.Changes(clean), nil)
	expect.Equal(t, "the files that it leaves", peer.Sh("find %s /etc/cni/net.d -mindepth 1", pluginDir), "")
}
