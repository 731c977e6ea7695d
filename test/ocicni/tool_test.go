package ocicni_test

import (
	"bytes"
	"fmt"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/cleatnet/cleat/internal/testkit/expect"
	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

type outcome struct {
	Stdout, Stderr string
	Code           int
}

// toolCommand has nothing on its PATH, so neither nsenter nor ip.
func (n *node) toolCommand(args ...string) *exec.Cmd {
	cmd := exec.Command(filepath.Join(nettest.Plugins, "ocicnitool"), args...)
	cmd.Env = []string{"PATH=/nowhere", "CONF_PATH=" + n.conf, "BIN_PATH=" + n.BinDir}
	return cmd
}

func (n *node) tool(args ...string) outcome {
	var stdout, stderr bytes.Buffer
	cmd := n.toolCommand(args...)
	cmd.Stdout, cmd.Stderr = &stdout, &stderr
	if err := n.Do(cmd.Run); cmd.ProcessState == nil {
		n.t.Fatal(err)
	}
	return outcome{stdout.String(), stderr.String(), cmd.ProcessState.ExitCode()}
}

const single = `{"cniVersion": "0.2.0", "name": "first", "type": "bridge", "bridge": "br1", "isGateway": true, "ipMasq": true,
	"ipam": {"type": "host-local", "subnet": "10.21.1.0/24", "rangeStart": "10.21.1.14"}}`

func TestToolAddsAndDeletesWithDefaultDirectories(t *testing.T) {
	n := newNode(t, nettest.Plugins)
	n.write("10-first.conf", single)
	n.write("20-second.conflist", network("second", "1.0.0", 2, portmap))
	n.write("30-third.conflist", network("third", "0.3.1", 3))
	n.write("99-loopback.conf", `{"cniVersion": "0.3.1", "name": "lo", "type": "loopback"}`)
	n.Sh(`mount -t tmpfs tmpfs /etc/cni; mount -t tmpfs tmpfs /opt
		cp -r %s /etc/cni; %s/cleat install; ip netns add test0`, n.conf, n.BinDir)
	const path = "PATH=/opt/cni/bin; "

	expect.Equal(t, "add", n.Sh(path+`ocicnitool add ns pod0 id0 /var/run/netns/test0`), "IP: 10.21.1.14/24")
	n.Sh("ip -n test0 link show lo | grep -q LOOPBACK,UP")
	expect.Equal(t, "leases", n.Leases("first"), words("10.21.1.14"))
	if !strings.Contains(n.Rules(), "10.21.1.14") {
		t.Fatalf("no rule masquerades the pod:\n%s", n.Rules())
	}
	expect.Equal(t, "status", n.Sh(path+`ocicnitool status ns pod0 id0 /var/run/netns/test0`), "IP: 10.21.1.14/24")

	expect.Equal(t, "del", n.Sh(path+`ocicnitool del ns pod0 id0 "" 2>&1`), "")
	if left := strings.Join(n.Snapshot(), "\n"); strings.Contains(left, "10.21.1.14") || strings.Contains(left, "id0") {
		t.Errorf("the pod left something:\n%s", left)
	}
	expect.Equal(t, "the pod's links", n.Sh("ip -n test0 -brief link | cut -d' ' -f1"), "lo")
}

func TestToolNamesInterfacesOfSeveralNetworks(t *testing.T) {
	n := newNode(t, nettest.Plugins)
	n.write("a.conflist", network("a", "1.1.0", 1))
	n.write("b.conflist", network("b", "0.4.0", 2))
	p := n.newPod("id0")
	added := n.tool("-networks", "b,a", "add", "ns", "pod0", "id0", p.NetNS, "ignored")
	macs := words(p.ns.Sh("for link in eth0 eth1; do ip -brief link show $link | awk '{print $3}'; done"))
	want := outcome{Stdout: fmt.Sprintf("IP: 10.21.2.2/24 (eth0 %s)\nIP: 10.21.1.2/24 (eth1 %s)\n", macs[0], macs[1])}
	expect.Equal(t, "add", added, want)
	expect.Equal(t, "status", n.tool("-networks=b,a", "status", "ns", "pod0", "id0", p.NetNS), want)

	n.Sh("rm %s*", results)
	expect.Equal(t, "status with no cache", n.tool("-networks=b,a", "status", "ns", "pod0", "id0", p.NetNS), want)
	expect.Equal(t, "del", n.tool("-networks=b,a", "del", "ns", "pod0", "id0", p.NetNS), outcome{})
	expect.Equal(t, "leases", append(n.Leases("a"), n.Leases("b")...), words(""))
}

func TestToolExitCodes(t *testing.T) {
	n := newNode(t, nettest.Plugins)
	p := n.newPod("id0")
	want := func(code int, stderr, args string) {
		t.Helper()
		if got := n.tool(words(args)...); got.Code != code || got.Stdout != "" || !strings.Contains(got.Stderr, stderr) {
			t.Errorf("ocicnitool %s: got %+v, want code %d and %q on stderr", args, got, code, stderr)
		}
	}
	want(0, "Usage:", "-h")
	want(2, "Usage:", "")
	want(2, "Usage:", "add ns pod0 id0")
	want(2, "Usage:", "frob ns pod0 id0 "+p.NetNS)
	want(2, "Usage:", "-frob add ns pod0 id0 "+p.NetNS)
	want(1, "no CNI configuration file in "+n.conf+". Has your network provider started?", "add ns pod0 id0 "+p.NetNS)
	want(0, "", "del ns pod0 id0 "+p.NetNS)
	n.write("a.conflist", network("a", "1.0.0", 1))
	want(1, "failed to find requested network name b", "-networks a,b add ns pod0 id0 "+p.NetNS)
	want(1, "/run/netns/gone", "add ns pod0 id0 /run/netns/gone")
	want(1, "container ID", "add ns pod0 ../id0 "+p.NetNS)
	want(1, "is down", "status ns pod0 id0 "+p.NetNS)
	p.ns.Sh("ip link set lo up")
	want(1, "has no interface eth0", "status ns pod0 id0 "+p.NetNS)
	p.ns.Sh("ip addr add 192.0.2.9/32 dev lo")
	want(1, "not a loopback address", "add ns pod0 id0 "+p.NetNS)
	expect.Equal(t, "leases", n.Leases("a"), words(""))
}

func TestToolLoadsWindowsFilesAndNamesBrokenOnes(t *testing.T) {
	n := newNode(t, nettest.Plugins)
	n.write("01-broken.conflist", "{\n\"name\": \"broken\",\n\"plugins\": [,]\n}")
	n.write("02-empty.conf", "")
	n.write("03-absent.conflist", list("absent", "1.0.0", `{"type": "absent"}`))
	n.write("04-future.conflist", network("future", "9.0.0", 9))
	n.write("10-first.conf", "\uFEFF"+strings.ReplaceAll(single, "\n", "\r\n"))
	got := n.tool("add", "ns", "pod0", "id0", n.newPod("id0").NetNS)
	expect.Equal(t, "stdout", got.Stdout, "IP: 10.21.1.14/24\n")
	for _, want := range []string{
		"01-broken.conflist:3: invalid character ','", "02-empty.conf: it is empty",
		`03-absent.conflist: failed to find plugin "absent"`, `04-future.conflist: plugin bridge does not support config version "9.0.0"`,
	} {
		if !strings.Contains(got.Stderr, want) {
			t.Errorf("stderr lacks %q:\n%s", want, got.Stderr)
		}
	}
}
