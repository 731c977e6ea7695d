package ocicni_test

import (
	"fmt"
	"os"
	"os/exec"
	"testing"

	"github.com/cleatnet/cleat/internal/testkit/expect"
	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

func TestTearDownWithAnyNetns(t *testing.T) {
	withEachMaker(t, func(t *testing.T, n *node) {
		n.write("a.conflist", network("a", "1.0.0", 1, portmap, bandwidth))
		n.start()
		other := n.newPod("other")
		otherAddress := n.address(n.setUp(other)[0])
		other.ns.Serve("other", 80)
		wantClean := n.baseline(n.newPod("warm").publish("a", 8080))
		n.Sh("touch /run/file; mkfifo /run/pipe; ip link add eth0 type bridge")
		for i, netns := range []string{"", "/run/netns/gone", "/run/file", "/run/pipe", "/proc/self/ns/mnt", "/proc/thread-self/ns/net", other.NetNS} {
			p := n.newPod(fmt.Sprint("p", i)).publish("a", 8080)
			n.setUp(p)
			n.tearDown(p.bare(netns))
			n.tearDown(p.bare(netns))
			expect.Equal(t, "leases after a teardown with "+netns, n.Leases("a"), words(otherAddress))
		}
		n.Sh("ip link del eth0") // The host's own must have survived.
		wantClean()
		n.Reaches("other", otherAddress, 80)
	})
}

func TestTearDownOnAKernelWithNoNamespaceCookies(t *testing.T) {
	// Not parallel, since it sets the environment.
	n := &node{Host: nettest.NewHost(t, debian), t: t, conf: t.TempDir(), extra: t.TempDir()}
	t.Setenv("CLEAT_WITHOUT", "netns-cookie")
	n.write("a.conflist", network("a", "1.0.0", 1))
	n.start()
	p, other := n.newPod("p"), n.newPod("other")
	address := n.address(n.setUp(other)[0])
	other.ns.Serve("other", 80)
	wantClean := n.baseline(p)
	n.setUp(p)
	n.tearDown(p.bare(other.NetNS))
	n.tearDown(p.bare(other.NetNS))
	wantClean()
	n.Reaches("other", address, 80)
}

func TestTearDownAfterTheNamespaceEnded(t *testing.T) {
	n := newNode(t, nettest.Plugins)
	n.write("a.conflist", network("a", "1.1.0", 1, portmap, bandwidth))
	n.start()
	wantClean := n.baseline(n.newPod("warm").publish("a", 8080))
	for i, netns := range []string{"", "/run/netns/p1", "/run/netns/p2"} {
		p := n.newPod(fmt.Sprint("p", i)).publish("a", 8080)
		n.setUp(p)
		p.ns.Destroy()
		n.Sh("touch /run/netns/p2")
		n.tearDown(p.bare(netns))
		wantClean()
	}
}

func TestTearDownAfterARebootKeepsThePathsNewOwner(t *testing.T) {
	withEachMaker(t, func(t *testing.T, n *node) {
		n.write("a.conflist", network("a", "1.0.0", 1))
		n.start()
		old := n.newPod("old")
		n.setUp(old)
		n.Reboot()
		n.start()

		successor := n.newPod("old")
		successor.ID = "heir"
		address := n.address(n.setUp(successor)[0])
		successor.ns.Serve("heir", 80)
		process := exec.Command("sleep", "600")
		successor.ns.Must(process.Start)
		t.Cleanup(func() { _, _ = process.Process.Kill(), process.Wait() })
		byPID := old.bare(fmt.Sprintf("/proc/%d/ns/net", process.Process.Pid))

		for _, p := range []pod{byPID, byPID, old} {
			n.tearDown(p)
			n.Reaches("heir", address, 80)
		}
		expect.Equal(t, "leases", n.Leases("a"), words(address))
	})
}

func TestTearDownAfterTheConfigurationChanged(t *testing.T) {
	withEachMaker(t, func(_ *testing.T, n *node) {
		configure := func() {
			n.remove("")
			n.write("a.conflist", network("a", "1.0.0", 1, bandwidth))
			n.write("a/10-ports.conf", portmap)
			n.start()
		}
		configure()
		wantClean := n.baseline(n.newPod("warm").publish("a", 8080))
		for name, change := range map[string]func(){
			"edited":  func() { n.remove("a"); n.write("a.conflist", list("a", "0.3.1", `{"type": "loopback"}`)) },
			"renamed": func() { n.write("a.conflist", network("b", "1.0.0", 2)) },
			"deleted": func() { n.remove("") },
		} {
			configure()
			p := n.newPod(name).publish("a", 8080)
			n.setUp(p)
			p.ns.Serve(name, 80)
			n.Reaches(name, "10.21.1.1", 8080) // The drop-in ran.
			change()
			n.start()
			n.tearDown(p.bare(""))
			wantClean()
		}
	})
}

func TestTearDownOfANamelessNetwork(t *testing.T) {
	withEachMaker(t, func(t *testing.T, n *node) {
		n.write("10-x.conflist", network("", "1.0.0", 1))
		n.start()
		p := n.newPod("p")
		expect.Equal(t, "the network's name", n.setUp(p)[0].Name, "10-x.conflist")
		n.remove("")
		n.start()
		n.tearDown(p)
		expect.Equal(t, "leases", n.Leases("10-x.conflist"), words(""))
	})
}

func TestTearDownGoesOnPastAnError(t *testing.T) {
	withEachMaker(t, func(t *testing.T, n *node) {
		s := n.newSpy("spy")
		n.write("a.conflist", network("a", "1.0.0", 1, s.plugin))
		n.write("b.conflist", network("b", "1.0.0", 2))
		n.start()
		p := n.newPod("p", "a", "b")
		n.setUp(p)
		repair := s.order("fail", "DEL")
		n.wantError(n.tryTearDown(p), `network "a"`, `plugin type="spy" failed (delete): the spy refuses`)
		expect.Equal(t, "leases", append(n.Leases("a"), n.Leases("b")...), words(""))
		expect.Equal(t, "the cache", n.cached(), words("a-p-eth0"))
		repair()
		n.tearDown(p)
		expect.Equal(t, "the cache", n.cached(), words(""))
	})
}

func TestTearDownSkipsAnUninstalledChainedPlugin(t *testing.T) {
	withEachMaker(t, func(t *testing.T, n *node) {
		gone, other := n.newSpy("gone"), n.newSpy("other")
		n.write("a.conflist", network("a", "1.0.0", 1, gone.plugin, other.plugin))
		n.start()
		p := n.newPod("p")
		n.setUp(p)
		n.check(os.Remove(gone.path))
		repair := other.order("fail", "DEL")
		n.wantError(n.tryTearDown(p), `plugin type="other" failed (delete): the spy refuses`)
		repair()
		n.tearDown(p)
		expect.Equal(t, "leases", n.Leases("a"), words(""))
		expect.Equal(t, "the cache", n.cached(), words(""))
	})
}

func TestTearDownOfOneNetworkFindsItsInterface(t *testing.T) {
	withEachMaker(t, func(t *testing.T, n *node) {
		n.write("a.conflist", network("a", "1.0.0", 1))
		n.write("b.conflist", network("b", "1.0.0", 2))
		n.start()
		p := n.newPod("p", "a", "b")
		n.setUp(p)
		p.Networks = p.Networks[1:]
		n.tearDown(p)
		n.tearDown(p)
		expect.Equal(t, "links", words(p.ns.Sh("ip -brief link | sed 's/[@ ].*//'")), words("lo eth0"))
		expect.Equal(t, "leases", append(n.Leases("a"), n.Leases("b")...), words("10.21.1.2"))
	})
}

func TestTearDownWithNeitherCacheNorConfiguration(t *testing.T) {
	n := newNode(t, nettest.Plugins)
	n.start()
	n.tearDown(n.newPod("p"))
	n.tearDown(n.newPod("q", "gone"))
}

func TestDamagedCacheBlocksNothing(t *testing.T) {
	withEachMaker(t, func(t *testing.T, n *node) {
		n.write("a.conflist", network("a", "1.0.0", 1))
		n.write("b.conflist", network("net-b", "1.0.0", 2))
		n.start()
		p := n.newPod("p-1", "net-b")
		wantClean := n.baseline(p)
		for _, damage := range []func([]byte) []byte{
			func([]byte) []byte { return nil },
			func(data []byte) []byte { return data[:len(data)/2] },
			func(data []byte) []byte { return make([]byte, len(data)) },
		} {
			for _, free := range []func(){func() { n.tearDown(p.bare(p.NetNS)) }, func() { n.check(n.gc()) }} {
				address := n.address(n.setUp(p)[0])
				n.Must(func() error {
					data, err := os.ReadFile(results + "net-b-p-1-eth0")
					if err != nil {
						return err
					}
					return os.WriteFile(results+"net-b-p-1-eth0", damage(data), 0o600)
				})
				n.check(n.gc(p.bare("")))
				n.failSetUp(p, "already attached")
				attached, err := n.podStatus(p)
				n.check(err)
				expect.Equal(t, "the address", n.address(attached[0]), address)
				expect.Equal(t, "leases", n.Leases("net-b"), words(address))
				free()
				expect.Equal(t, "what is left", append(n.Leases("net-b"), n.cached()...), words(""))
				n.tearDown(p)
			}
		}
		if n.BinDir != debian { // Its bridge finds a masquerade rule only through the namespace, which GC lacked.
			wantClean()
		}
	})
}
