package agent

import (
	"fmt"
	"net"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/cleatnet/cleat/internal/testkit/expect"
	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

func TestReadyMeansRoutesAreInPlace(t *testing.T) {
	t.Parallel()
	s := newLAN(t)
	n := s.node()
	var systemd *net.UnixConn
	n.Must(func() (err error) {
		systemd, err = net.ListenUnixgram("unixgram", &net.UnixAddr{Net: "unixgram", Name: "/run/notify"})
		return err
	})
	defer systemd.Close()
	notification := func(timeout time.Duration) string {
		text := make([]byte, 100)
		_ = systemd.SetDeadline(time.Now().Add(timeout))
		size, _ := systemd.Read(text)
		return string(text[:max(size, 0)])
	}
	n.Env = []string{"NOTIFY_SOCKET=/run/notify"}
	n.start("--ip-masq", "--write-conflist").awaitUnready("routes")
	s.StartEtcd()
	n.awaitUnready("etcd has no key /coreos.com/network/config")
	expect.Contains(t, n.soleProblem(), "etcd has no key")
	for path, want := range map[string]int{"/healthz": http.StatusOK, "/readyz": http.StatusServiceUnavailable} {
		status, _ := n.Get("127.0.0.1:8081", path)
		expect.Equal(t, path, status, want)
	}
	expect.Equal(t, "cleat_ready", n.agent.Metric("cleat_ready"), 0)
	expect.Equal(t, "what systemd is told", notification(10*time.Millisecond), "")
	n.Sh("test ! -e /run/flannel/subnet.env; test ! -e %s", confDir)
	expect.Refused(t, n.newPod("p", routed).Run("ADD"), tryAgainLater, "cleatd has not given this node a subnet")

	const peers = 100
	var puts strings.Builder
	for i := range peers {
		fmt.Fprintf(&puts, `put %s10.244.%d.0-24 {"PublicIP":"192.0.2.%[2]d","BackendType":"vxlan","BackendData":{"VNI":1,"VtepMAC":"02:00:00:00:00:%02[2]x"}}`+"\n", subnetKeys, i+10)
	}
	s.Etcdctl("txn <<'EOF'\n\n" + puts.String() + "\n\nEOF")
	s.Configure(ipv4(vxlan))
	expect.Equal(t, "what systemd is told", notification(30*time.Second), "READY=1")
	expect.Equal(t, "routes", n.Sh("ip route | grep -c onlink"), fmt.Sprint(peers))
	expect.Contains(t, n.Rules(), "masquerade")
	expect.Equal(t, "cleat_ready", n.agent.Await().Metric("cleat_ready"), 1)
}

func TestOneAgentToAHost(t *testing.T) {
	t.Parallel()
	n := standalone(t)
	second := n.Start(nil, nettest.AgentProgram, "--standalone", "--cni-conf-dir="+confDir, "--cni-bin-dir="+n.BinDir)
	expect.Equal(t, "the exit code", second.Wait(), 1)
	expect.Contains(t, second.Log(), "running")
	expect.Contains(t, n.findings("agent"), "ok: cleatd is ready")
}

func TestWriteConflist(t *testing.T) {
	t.Parallel()
	s := newSite(t, ipv4(hostGW))
	fresh, taken := s.node(), s.node()
	fresh.WriteFile(confDir+"/87-podman.conflist", conflist("podman", `{"type": "bridge"}`))
	fresh.WriteFile(confDir+"/99-loopback.conf", `{"cniVersion": "1.0.0", "name": "lo", "type": "loopback"}`)
	taken.WriteFile(confDir+"/20-flannel.conflist", bridged)
	meet(fresh.start("--ip-masq", "--write-conflist"), taken.start("--write-conflist"))

	p := fresh.pod("p", fresh.Sh("cat %s/10-cleat.conflist", confDir), 8080)
	wantMasquerade(p)
	wantPublished(p, 8080)
	expect.Equal(t, "the other node's networks", taken.Sh("ls %s", confDir), "20-flannel.conflist")
	expect.Contains(t, taken.agent.Log(), "the node has the primary network "+confDir+"/20-flannel.conflist")
	expect.Lacks(t, taken.agent.Log(), "level=WARN")
}
