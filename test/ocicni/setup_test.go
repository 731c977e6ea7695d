package ocicni_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strings"
	"syscall"
	"testing"

	"github.com/cleatnet/cleat/internal/testkit/expect"
	"github.com/cleatnet/cleat/internal/testkit/nettest"
	"github.com/cleatnet/cleat/ocicni"
)

func TestSetUpRollsBack(t *testing.T) {
	withEachMaker(t, func(t *testing.T, n *node) {
		s := n.newSpy("spy")
		n.write("a.conflist", network("a", "1.0.0", 1, portmap, bandwidth))
		n.write("b.conflist", network("b", "1.0.0", 2, s.plugin))
		n.start()
		p := n.newPod("p", "a", "b").publish("a", 8080)
		wantClean := n.baseline(p)

		t.Log("the last plugin of the second network fails")
		repair := s.order("fail", "ADD")
		for range 3 {
			n.failSetUp(p, `add eth1 of pod default/pod-p on network "b": plugin type="spy" failed (add): the spy refuses`)
		}
		wantClean()

		t.Log("so does its DEL")
		repairDel := s.order("fail", "DEL")
		n.failSetUp(p, "roll back")
		expect.Equal(t, "what is left", append(append(n.Leases("a"), n.Leases("b")...), n.cached()...), words("b-p-eth1"))
		repair()
		repairDel()
		n.tearDown(p)
		wantClean()

		t.Log("the caller gives up")
		ctx, cancel := context.WithCancel(t.Context())
		defer cancel()
		unblock := s.order("block", "ADD")
		adds, done := len(s.calls("ADD")), make(chan error)
		go func() { _, err := n.trySetUp(ctx, p); done <- err }()
		nettest.Eventually(t, "the blocked ADD", func() bool { return len(s.calls("ADD")) > adds })
		cancel()
		if err := <-done; !errors.Is(err, context.Canceled) {
			t.Fatalf("got %v, want the context's error", err)
		}
		unblock()
		wantClean()

		t.Log("the last plugin is missing")
		n.check(os.Remove(s.path))
		n.failSetUp(p, `failed to find plugin "spy"`)
		wantClean()
	})
}

func TestKilledSetUpIsUndone(t *testing.T) {
	withEachMaker(t, func(t *testing.T, n *node) {
		s := n.newSpy("spy")
		n.write("a.conflist", network("a", "1.0.0", 1, s.plugin))
		n.start()
		p := n.newPod("p")
		wantClean := n.baseline(p)
		for name, undo := range map[string]func(){
			"teardown": func() { n.tearDown(p.bare("")) },
			"GC":       func() { n.check(n.gc()) },
			"retry":    func() { n.setUp(p); expect.Equal(t, "leases", len(n.Leases("a")), 1); n.tearDown(p) },
		} {
			t.Log(name)
			unblock, adds := s.order("block", "ADD"), len(s.calls("ADD"))
			runtime := n.toolCommand("add", p.Namespace, p.Name, p.ID, p.NetNS)
			runtime.Env = append(runtime.Env, "PATH="+os.Getenv("PATH"), "BIN_PATH="+n.extra)
			n.Sh("ln -sf %[1]s/bridge %[1]s/host-local %[2]s", n.BinDir, n.extra)
			n.Must(runtime.Start)
			nettest.Eventually(t, "the blocked ADD", func() bool { return len(s.calls("ADD")) > adds })
			_, _ = runtime.Process.Kill(), runtime.Wait()
			n.check(syscall.Kill(s.last("ADD").PID, syscall.SIGKILL))
			unblock()
			_, err := n.podStatus(p)
			n.wantError(err, "never finished")
			undo()
			wantClean()
		}
	})
}

func TestRepairingAConfigurationFreesThePodItBroke(t *testing.T) {
	n := newNode(t, debian)
	n.write("a.conflist", network("a", "1.0.0", 999))
	n.start()
	p := n.newPod("p")
	n.failSetUp(p, "roll back")
	n.wantError(n.tryTearDown(p), "10.21.999.0")
	n.write("a.conflist", network("a", "1.0.0", 1))
	n.start()
	n.tearDown(p)
	expect.Equal(t, "the cache", n.cached(), words(""))
}

func TestFailedSetUpKeepsAnExistingInterface(t *testing.T) {
	withEachMaker(t, func(t *testing.T, n *node) {
		n.write("a.conflist", network("a", "1.0.0", 1))
		n.write("b.conflist", network("b", "1.0.0", 2))
		n.start()
		p := n.newPod("p")
		address := n.address(n.setUp(p)[0])
		p.ns.Serve("p", 80)

		n.failSetUp(p, "already attached")
		onB := p
		onB.Networks = []ocicni.NetAttachment{{Name: "b"}}
		n.failSetUp(onB, "eth0")
		n.tearDown(onB)
		n.Reaches("p", address, 80)
		expect.Equal(t, "what is on record", append(n.Leases("a"), n.cached()...), words(address+" a-p-eth0"))
	})
}

func TestFullDisk(t *testing.T) {
	n := newNode(t, nettest.Plugins)
	n.write("a.conflist", network("a", "1.0.0", 1))
	n.Sh("mkdir -p %[1]s; mount -t tmpfs -o size=64k tmpfs %[1]s", results)
	n.start()
	early, late := n.newPod("early"), n.newPod("late")
	address := n.address(n.setUp(early)[0])
	n.Sh("head -c 100000 /dev/zero >%sfill 2>/dev/null || true", results)
	for range 20 {
		n.failSetUp(late, "no space left on device")
	}
	expect.Equal(t, "what is on record", append(n.Leases("a"), n.cached()...), words(address+" a-early-eth0 fill"))
	n.tearDown(early)
	n.failSetUp(late, "no space left on device") // There is room for the first write only.
	expect.Equal(t, "what is on record", append(n.Leases("a"), n.cached()...), words("fill"))
	n.Sh("rm %sfill", results)
	n.setUp(late)
}

func TestInterfaceNames(t *testing.T) {
	n := newNode(t, nettest.Plugins)
	n.write("a.conflist", network("a", "1.0.0", 1))
	n.start()
	p := n.newPod("p")
	asked := func() []ocicni.NetAttachment {
		return []ocicni.NetAttachment{{Name: "a"}, {Name: "a", Ifname: "eth0"}, {Name: "a"}, {Name: "a", Ifname: "side"}}
	}
	p.Networks = asked()
	var names []string
	for _, attached := range n.setUp(p) {
		names = append(names, attached.Ifname)
	}
	expect.Equal(t, "names", names, words("eth1 eth0 eth2 side"))
	_, err := n.podStatus(p)
	n.check(err)
	n.check(n.gc(p))
	n.tearDown(p)
	expect.Equal(t, "the caller's slice", p.Networks, asked())
	expect.Equal(t, "leases", n.Leases("a"), words(""))

	p.Networks = append(p.Networks, p.Networks[3])
	n.failSetUp(p, `"side"`)
}

func TestWhatPluginsAreTold(t *testing.T) {
	// Not parallel, since it sets the environment.
	n := &node{Host: nettest.NewHost(t, nettest.Plugins), t: t, conf: t.TempDir(), extra: t.TempDir()}
	t.Setenv("CNI_ARGS", "OWN=1;")
	s := n.newSpy("spy")
	n.write("a.conflist", list("a", "1.1.0", `{"type": "spy", "big": 18446744073709551615, "capabilities": {
		"portMappings": true, "bandwidth": true, "ipRanges": true, "aliases": true, "cgroupPath": true,
		"io.kubernetes.cri.pod-annotations": true, "ips": true, "mac": true}}`))
	n.start()
	p := n.newPod("p")
	p.Aliases = map[string][]string{"a": {"web"}}
	config := ocicni.RuntimeConfig{
		IP: "10.0.0.9", MAC: "02:00:00:00:00:09", CgroupPath: "/pods/p", PodAnnotations: &map[string]string{"k": "v"},
		PortMappings: []ocicni.PortMapping{{HostPort: 1, ContainerPort: 2, Protocol: "udp"}},
		Bandwidth:    &ocicni.BandwidthConfig{IngressRate: 1, IngressBurst: 2, EgressRate: 3, EgressBurst: 1<<64 - 1},
		IpRanges:     [][]ocicni.IpRange{{{Subnet: "10.0.0.0/24"}}},
	}
	p.RuntimeConfig = map[string]ocicni.RuntimeConfig{"a": config}
	n.setUp(p)
	_, err := n.podStatus(p.bare(p.NetNS))
	n.check(err)
	n.tearDown(p.bare(p.NetNS))
	for _, verb := range words("ADD CHECK DEL") {
		call := s.last(verb)
		expect.Equal(t, verb+" CNI_ARGS", call.Args, "IgnoreUnknown=1;K8S_POD_NAMESPACE=default;K8S_POD_NAME=pod-p;"+
			"K8S_POD_INFRA_CONTAINER_ID=p;K8S_POD_UID=uid-p;OWN=1;IP=10.0.0.9;MAC=02:00:00:00:00:09")
		expect.Equal(t, verb+" CNI_NETNS", call.Netns, p.NetNS)
		expect.Equal(t, verb+" a large number", string(call.Conf["big"]), "18446744073709551615")
		expect.Equal(t, verb+" has prevResult", call.Conf["prevResult"] != nil, verb != "ADD")
		mapping := `"containerPort":2,"hostIP":"","hostPort":1,"protocol":"udp"`
		if verb == "ADD" {
			mapping = `"hostPort":1,"containerPort":2,"protocol":"udp","hostIP":""`
		}
		expect.Equal(t, verb+" runtimeConfig", string(call.Conf["runtimeConfig"]), fmt.Sprintf(strings.Join(words(`{"aliases":{"a":["web"]},
			"bandwidth":{"egressBurst":18446744073709551615,"egressRate":3,"ingressBurst":2,"ingressRate":1},
			"cgroupPath":"/pods/p","io.kubernetes.cri.pod-annotations":{"k":"v"},
			"ipRanges":[[{"subnet":"10.0.0.0/24"}]],"portMappings":[{%s}]}`), ""), mapping))
	}

	p.RuntimeConfig["a"] = ocicni.RuntimeConfig{IP: "10.0.0.9/24"}
	n.failSetUp(p, "IP address")
	p.RuntimeConfig["a"] = ocicni.RuntimeConfig{MAC: "02"}
	n.failSetUp(p, "MAC address")
	p.RuntimeConfig, p.Name = nil, "p;IP=10.0.0.1"
	n.failSetUp(p, "CNI_ARGS")
	expect.Equal(t, "ADDs", len(s.calls("ADD")), 1)
}
