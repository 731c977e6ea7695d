package commands

import (
	"fmt"
	"os/exec"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/cleatnet/cleat/internal/testkit/expect"
	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

func TestRun(t *testing.T) {
	t.Parallel()
	n := newNode(t, chain, "nft")
	// The built-in network needs nothing installed.
	runCleat(n, 0, "run -- ip -brief addr", "10.213.0.2/22", "127.0.0.1")
	runScript(n, 0, "cp "+nettest.Plugins+"/cleat /run/cleat-linux; /run/cleat-linux run true")
	expect.Contains(t, runScript(n, 0, "nohup /run/cleat-linux run sh -c 'kill -HUP $PPID $$; echo survived'"), "survived")
	runCleat(n, 0, "install")
	runCleat(n, 0, "run --network web ip route", "default via 10.89.0.1")
	before := n.Snapshot()

	expect.Contains(t, runScript(n, 0, "echo piped | /opt/cni/bin/cleat run cat"), "piped")
	runCleat(n, 7, "run -p 8080:80 -p '[2001:db8::1]:53:53/UDP' --network web -- sh -c 'exit 7'")
	runCleat(n, 137, "run -- sh -c 'kill -9 $$'")
	runCleat(n, 127, "run no-such-command", "not found")
	runCleat(n, 127, "run /no/such/command")
	runCleat(n, 126, "run /etc/passwd", "permission denied")
	runCleat(n, 125, "run --network db true", `no network "db"`, "web")
	runCleat(n, 125, "run -p 8080:80 -p 8080:81 true", "8080")
	for _, port := range []string{"80", "0:80", "70000:80", "80:80/icmp", "host:80:80"} {
		runCleat(n, 2, "run -p "+port+" true", "8080:80")
	}
	n.WriteFile("/etc/cni/net.d/20-bare.conf", `{"cniVersion": "1.0.0", "name": "bare", "type": "bridge"}`)
	runCleat(n, 125, "run --network bare -p 8080:80 true", "cannot publish ports")
	n.Unchanged(before)
}

func TestRunBesideSystemdResolved(t *testing.T) {
	t.Parallel()
	n := newNode(t, native, "nft")
	n.Sh(`mkdir -p /run/systemd/resolve; echo nameserver 192.0.2.2 >/run/systemd/resolve/resolv.conf
		rm -f /etc/resolv.conf; echo nameserver 127.0.0.53 >/etc/resolv.conf`)
	runCleat(n, 0, "run cat /etc/resolv.conf", "192.0.2.2")
	expect.Contains(t, n.Sh("cat /etc/resolv.conf"), "127.0.0.53")
}

func TestRunPassesOnSignals(t *testing.T) {
	t.Parallel()
	n := installed(t, native, "nft")
	runCleat(n, 0, "run true")
	before := n.Snapshot()
	for signal, status := range map[syscall.Signal]int{syscall.SIGTERM: 15, syscall.SIGINT: 2, syscall.SIGUSR1: 10, syscall.SIGKILL: -1} {
		cmd := exec.Command("/opt/cni/bin/cleat", "run", "-p", "8080:80", "--", "/bin/sh", "-c",
			fmt.Sprintf(`trap 'kill $!; exit %d' TERM INT USR1
				/usr/bin/setpriv --pdeathsig KILL /bin/busybox nc -ll -p 80 -e echo inside & wait`, max(status, 0)))
		n.Must(cmd.Start)
		nettest.Eventually(t, "an answer", func() bool {
			reply, _ := n.Outside.Fetch("tcp", nettest.HostV4, 8080, time.Second)
			return reply.Name == "inside\n"
		})
		_, _ = cmd.Process.Signal(signal), cmd.Wait()
		if got := cmd.ProcessState.ExitCode(); got != status {
			t.Errorf("%v: exit status %d, want %d", signal, got, status)
		}
		if signal == syscall.SIGKILL {
			nettest.Eventually(t, "its death", func() bool { return strings.Contains(n.Cleat("gc"), "removed") })
		}
		n.Unchanged(before)
	}
}
