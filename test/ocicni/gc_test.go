package ocicni_test

import (
	"context"
	"errors"
	"strings"
	"testing"

	"github.com/cleatnet/cleat/internal/testkit/expect"
	"github.com/cleatnet/cleat/internal/testkit/nettest"
	"github.com/cleatnet/cleat/ocicni"
)

func TestGCKeepsLivePodsAfterTheDefaultChanged(t *testing.T) {
	n := newNode(t, nettest.Plugins)
	n.write("20-old.conflist", network("old", "1.1.0", 1))
	n.start()
	live, uncached, dead := n.newPod("live"), n.newPod("uncached"), n.newPod("dead")
	for _, p := range []pod{live, uncached, dead} {
		n.setUp(p)
	}
	n.Sh("rm %sold-uncached-eth0", results)
	n.write("10-new.conflist", network("new", "1.1.0", 2))
	n.start()

	valid := []*ocicni.PodNetwork{{ID: "live"}, nil, {}, {ID: "uncached"}}
	n.Must(func() error { return n.cni.GC(t.Context(), valid) })
	expect.Equal(t, "the caller's pods", valid, []*ocicni.PodNetwork{{ID: "live"}, nil, {}, {ID: "uncached"}})
	expect.Equal(t, "leases", n.Leases("old"), words("10.21.1.2 10.21.1.3"))
	attached, err := n.podStatus(live)
	n.check(err)
	expect.Equal(t, "the live pod's network", attached[0].Name, "old")
}

func TestGCKeepsAnInterfaceThatIsInNoCache(t *testing.T) {
	n := newNode(t, nettest.Plugins)
	n.write("a.conflist", network("a", "1.1.0", 1))
	n.write("b.conflist", network("b", "1.1.0", 2))
	n.start()
	live := n.newPod("live")
	live.Networks = []ocicni.NetAttachment{{Name: "a"}, {Name: "b", Ifname: "net1"}}
	n.setUp(live)
	for _, lost := range []string{"b-live-net1", "a-live-eth0"} {
		n.Sh("rm %s%s", results, lost)
		n.Must(func() error { return n.cni.GC(t.Context(), []*ocicni.PodNetwork{{ID: "live"}}) })
		expect.Equal(t, "leases", n.Leases("b"), words("10.21.2.2"))
	}
}

func TestGCFreesNetworksWhoseFileIsGone(t *testing.T) {
	withEachMaker(t, func(_ *testing.T, n *node) {
		n.write("a.conflist", network("a", "1.0.0", 1, portmap))
		n.start()
		live := n.newPod("live")
		n.setUp(live)
		dead := n.newPod("dead").publish("a", 8080)
		wantClean := n.baseline(dead)
		n.setUp(dead)
		n.Sh("touch %s.a-killed-eth0", results)
		n.remove("")
		n.start()
		n.check(n.gc(live))
		wantClean()
	})
}

func TestGCLeavesOtherRuntimesPods(t *testing.T) {
	n := newNode(t, nettest.Plugins)
	n.write("a.conflist", network("a", "1.1.0", 1))
	n.start()
	n.setUp(n.newPod("theirs"))
	viaLibcni, ended := n.newPod("libcni"), n.newPod("ended")
	n.libcniAdd("a.conflist", viaLibcni)
	n.libcniAdd("a.conflist", ended)
	ended.ns.Destroy()

	n.conf = t.TempDir()
	n.start()
	n.check(n.gc())
	expect.Equal(t, "the cache", n.cached(), words("a-libcni-eth0 a-theirs-eth0"))
	expect.Equal(t, "leases", n.Leases("a"), words("10.21.1.2 10.21.1.3"))

	t.Log("both runtimes have a network of that name")
	n.write("a.conflist", network("a", "1.1.0", 1))
	n.start()
	n.check(n.gc())
	expect.Equal(t, "leases", n.Leases("a"), words("10.21.1.2"))
}

func TestGCTellsPluginsWhatIsValid(t *testing.T) {
	n := newNode(t, nettest.Plugins)
	spies := map[string]spy{}
	for _, name := range words("a empty old off") {
		spies[name] = n.newSpy(name)
	}
	n.write("a.conflist", list("a", "1.1.0", spies["a"].plugin))
	n.write("empty.conflist", list("empty", "1.1.0", spies["empty"].plugin))
	n.write("old.conflist", list("old", "1.0.0", spies["old"].plugin))
	n.write("off.conflist", strings.Replace(list("off", "1.1.0", spies["off"].plugin), "{", `{"disableGC": true,`, 1))
	n.start()
	p := n.newPod("p")
	n.setUp(p)
	n.setUp(n.newPod("q", "off"))

	spies["a"].order("fail", "GC")
	n.wantError(n.gc(p), `network "a": plugin type="a" failed (gc)`)
	for _, key := range words("cni.dev/valid-attachments cni.dev/attachments") {
		expect.Equal(t, key, string(spies["a"].last("GC").Conf[key]), `[{"containerID":"p","ifname":"eth0"}]`)
		expect.Equal(t, key, string(spies["empty"].last("GC").Conf[key]), `[]`)
	}
	expect.Equal(t, "calls that must not be", len(spies["old"].calls("GC"))+len(spies["off"].calls("GC"))+len(spies["off"].calls("DEL")), 0)

	n.Sh("rm -r %[1]s; touch %[1]s", strings.TrimSuffix(results, "/"))
	n.wantError(n.gc(), "read the CNI cache")
}

func TestGCKeepsASetUpThatItWaitedFor(t *testing.T) {
	n := newNode(t, nettest.Plugins)
	s := n.newSpy("spy")
	n.write("a.conflist", network("a", "1.1.0", 1, s.plugin))
	n.start()
	p := n.newPod("p")
	unblock, done := s.order("block", "ADD"), make(chan error, 2)
	go func() { _, err := n.trySetUp(t.Context(), p); done <- err }()
	s.last("ADD")

	ended, cancel := context.WithCancel(t.Context())
	cancel()
	waits := func(p pod) bool {
		err := n.Do(func() error { _, err := n.cni.GetPodNetworkStatusWithContext(ended, p.PodNetwork); return err })
		return errors.Is(err, context.Canceled)
	}
	expect.Equal(t, "the same pod waits", waits(p), true)
	expect.Equal(t, "another pod waits", waits(pod{}), false)
	go func() { done <- n.gc() }()
	nettest.Eventually(t, "GC to hold back other pods", func() bool { return waits(pod{}) })
	unblock()
	n.check(errors.Join(<-done, <-done))
	expect.Equal(t, "leases", n.Leases("a"), words("10.21.1.2"))
}
