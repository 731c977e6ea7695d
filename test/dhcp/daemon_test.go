package dhcp_test

import (
	"encoding/json"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

func TestDaemonsFiles(t *testing.T) {
	s := newSite(t)
	flags := []string{"-socketpath", "/run/own/dhcp.sock", "-pidfile", "/run/dhcp.pid"}
	s.daemon(flags...).Kill()
	daemon := s.daemon(flags...)
	if second := s.Start(nil, filepath.Join(s.BinDir, "dhcp"), append([]string{"daemon"}, flags...)...); second.Wait() != 1 || !strings.Contains(second.Log(), "another daemon") {
		t.Errorf("a second daemon said: %s", second.Log())
	}
	if pid := s.Sh("cat /run/dhcp.pid"); pid != strconv.Itoa(daemon.PID()) {
		t.Errorf("the pidfile has %s, want %d", pid, daemon.PID())
	}
	s.passes("STATUS", network(macvlan, `,"daemonSocketPath":"/run/own/dhcp.sock"`), nettest.Call{})
	if code := daemon.Stop(); code != 0 {
		t.Errorf("it ended with %d: %s", code, daemon.Log())
	}
	s.Sh("test ! -e /run/dhcp.pid; test ! -e /run/own/dhcp.sock")
	if _, err := s.Try(s.BinDir + "/dhcp daemon -pidfile dhcp.pid"); err == nil || !strings.Contains(err.Error(), "not an absolute path") {
		t.Errorf("a relative pidfile: %v", err)
	}
}

func TestSocketActivation(t *testing.T) {
	s := newSite(t)
	s.serve()
	daemon := exec.Command("/bin/sh", "-c", `LISTEN_PID=$$ LISTEN_FDS=1 exec "$0" daemon`, filepath.Join(s.BinDir, "dhcp"))
	s.Must(func() error {
		listener, err := net.ListenUnix("unix", &net.UnixAddr{Net: "unix", Name: "/run/passed.sock"})
		if err != nil {
			return err
		}
		listener.SetUnlinkOnClose(false)
		defer listener.Close()
		file, err := listener.File()
		if err != nil {
			return err
		}
		defer file.Close()
		daemon.ExtraFiles = []*os.File{file}
		return daemon.Start()
	})
	t.Cleanup(func() { _ = daemon.Process.Kill() })
	s.Add(network(macvlan, `,"daemonSocketPath":"/run/passed.sock"`), s.NewContainer("a").Call())
	if err := daemon.Process.Signal(syscall.SIGTERM); err != nil || daemon.Wait() != nil {
		t.Fatalf("it did not end well: %v, %v", err, daemon.ProcessState)
	}
	s.Sh("test -S /run/passed.sock; test ! -e %s", socket)
}

func TestHostPrefix(t *testing.T) {
	s := newSite(t)
	s.serve(everyFew)
	a := s.NewContainer("a")
	// The daemon has other namespaces, and sees the host's directories only below the prefix.
	prefix := t.TempDir()
	daemon := s.Start(nil, "unshare", "--mount", "--net", "sh", "-ec", `mkdir -p $1/run $1/var/lib
		mount --rbind /run $1/run; mount --bind /var/lib $1/var/lib; mount -t tmpfs tmpfs /run; mount -t tmpfs tmpfs /var/lib
		exec $0 daemon -hostprefix $1`, filepath.Join(s.BinDir, "dhcp"), prefix)
	awaitLog(t, daemon, "msg=started", 1)
	_, addr := s.attach(network(macvlan, ""), a.Call())
	awaitLog(t, daemon, "renewed "+addr, 1)
}

func TestSwitchFromTheReferenceDaemon(t *testing.T) {
	s := newSite(t)
	dnsmasq, conflist := s.serve(), older(macvlan)
	s.withReference("macvlan", "dhcp")
	reference := s.referenceDaemon()
	a := s.NewContainer("a")
	call, addr := s.attach(conflist, a.Call())
	early, _ := s.attach(conflist, s.NewContainer("early").Call())
	id := dnsmasq.awaitLease(t, addr)[4]
	// A runtime's libcni leaves this.
	cached, err := json.Marshal(struct {
		ContainerID string          `json:"containerId"`
		IfName      string          `json:"ifName"`
		NetworkName string          `json:"networkName"`
		Config      []byte          `json:"config"`
		Result      json.RawMessage `json:"result"`
	}{"a", "eth0", "lan", []byte(conflist), call.Prev})
	if err != nil {
		t.Fatal(err)
	}
	s.Sh("mkdir -p /var/lib/cni/results; echo '%s' >/var/lib/cni/results/lan-a-eth0", cached)

	s.Cleat("install --replace --bin-dir " + s.BinDir)
	s.refuses("ADD", conflist, s.NewContainer("b").Call(), "reference plugin's daemon", "systemctl restart cni-dhcp")
	s.passes("CHECK", conflist, call)
	s.Del(conflist, early)
	awaitLog(t, reference, "early/lan/eth0: releasing lease", 1)

	reference.Kill()
	awaitLog(t, s.daemon(), fmt.Sprintf("rebound %s/24", addr), 1)
	if now := dnsmasq.awaitLease(t, addr)[4]; now != id || addressesOf(a) != addr+"/24" {
		t.Errorf("the client identifier was %s and is %s, and the container has %s", id, now, addressesOf(a))
	}
	s.passes("CHECK", conflist, call)
	s.Del(conflist, call)
	dnsmasq.awaitRelease(t, addr)
	s.leftNothing()
	if _, err := a.Try("ip link show eth0"); err == nil {
		t.Error("the interface is left")
	}
}

// The ledger says whom the reference daemon served, where Cleat's link plugin called it.
func TestAgentAdoptsWhatItsLinkPluginDelegated(t *testing.T) {
	s := newSite(t)
	dnsmasq, conflist := s.serve(), older(macvlan)
	s.withReference("dhcp")
	reference := s.referenceDaemon()
	call, addr := s.attach(conflist, s.NewContainer("a").Call())
	reference.Kill()
	s.Cleat("install --replace --bin-dir " + s.BinDir)

	awaitLog(t, s.StartAgent("--standalone").Daemon, "rebound "+addr, 1)
	s.passes("CHECK", conflist, call)
	s.Del(conflist, call)
	dnsmasq.awaitRelease(t, addr)
	s.leftNothing()
}

func (s *site) referenceDaemon() *nettest.Daemon {
	s.t.Helper()
	d := s.Start(nil, "/usr/lib/cni/dhcp", "daemon")
	nettest.Eventually(s.t, "the reference daemon", func() bool { _, err := s.Try("test -S " + socket); return err == nil })
	return d
}
