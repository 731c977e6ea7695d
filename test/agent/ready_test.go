package agent

import (
	"fmt"
	"net"
	"net/http"
	"strings"
	"testing"
	"time"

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
	notice := func(patience time.Duration) string {
		text := make([]byte, 100)
		_ = systemd.SetDeadline(time.Now().Add(patience))
		size, _ := systemd.Read(text)
		return string(text[:max(size, 0)])
	}
	n.Env = []string{"NOTIFY_SOCKET=/run/notify"}
	n.start("--ip-masq", "--write-conflist").awaitUnready("routes")
	s.StartEtcd()
	n.awaitUnready("etcd has no key /coreos.com/network/config")
	wantIn(t, n.soleProblem(), "etcd has no key")
	for path, want := range map[string]int{"/healthz": http.StatusOK, "/readyz": http.StatusServiceUnavailable} {
		status, _ := n.Get("127.0.0.1:8081", path)
		wantEqual(t, path, status, want)
	}
	wantEqual(t, "cleat_ready", n.agent.Metric("cleat_ready"), 0)
	wantEqual(t, "what systemd is told", notice(10*time.Millisecond), "")
	n.Sh("test ! -e /run/flannel/subnet.env; test ! -e %s", confDir)
	wantRefusal(t, n.newPod("p", routed).run("ADD"), tryAgainLater, "cleatd has not given this node a subnet")

	const peers = 100
	var puts strings.Builder
	for i := range peers {
		fmt.Fprintf(&puts, `put %s10.244.%d.0-24 {"PublicIP":"192.0.2.%[2]d","BackendType":"vxlan","BackendData":{"VNI":1,"VtepMAC":"02:00:00:00:00:%02[2]x"}}`+"\n", subnetKeys, i+10)
	}
	s.Etcdctl("txn <<'EOF'\n\n" + puts.String() + "\n\nEOF")
	s.Configure(ipv4(vxlan))
	wantEqual(t, "what systemd is told", notice(30*time.Second), "READY=1")
	wantEqual(t, "routes", n.Sh("ip route | grep -c onlink"), fmt.Sprint(peers))
	wantIn(t, n.Rules(), "masquerade")
	wantEqual(t, "cleat_ready", n.agent.Await().Metric("cleat_ready"), 1)
}

func TestOneAgentToAHost(t *testing.T) {
	t.Parallel()
	n := standalone(t)
	second := n.Start(nil, nettest.AgentProgram, "--standalone", "--cni-conf-dir="+confDir, "--cni-bin-dir="+n.BinDir)
	wantEqual(t, "the exit code", second.Wait(), 1)
	wantIn(t, second.Log(), "running")
	wantIn(t, n.findings("agent"), "ok: cleatd is ready")
}

func TestWriteConflist(t *testing.T) {
	t.Parallel()
	s := newSite(t, ipv4(hostGW))
	fresh, taken := s.node(), s.node()
	fresh.write(confDir+"/87-podman.conflist", conflist("podman", `{"type": "bridge"}`))
	fresh.write(confDir+"/99-loopback.conf", `{"cniVersion": "1.0.0", "name": "lo", "type": "loopback"}`)
	taken.write(confDir+"/20-flannel.conflist", bridged)
	meet(fresh.start("--ip-masq", "--write-conflist"), taken.start("--write-conflist"))

	p := fresh.pod("p", fresh.Sh("cat %s/10-cleat.conflist", confDir), 8080)
	p.leaves()
	p.isPublished(8080)
	wantEqual(t, "the other node's networks", taken.Sh("ls %s", confDir), "20-flannel.conflist")
	wantIn(t, taken.agent.Log(), "the node has the primary network "+confDir+"/20-flannel.conflist")
	wantNotIn(t, taken.agent.Log(), "level=WARN")
}
