package commands

import (
	"strings"
	"testing"

	"github.com/cleatnet/cleat/internal/testkit/expect"
)

func TestUsage(t *testing.T) {
	t.Parallel()
	n := newNode(t, native, "nft")
	wantUntouched(n, func() {
		for _, command := range []string{"ps", "inspect", "events", "doctor", "gc", "reaper", "repair", "run", "install", "uninstall"} {
			runCleat(n, 0, "--help", "\n  "+command+" ")
			runCleat(n, 0, command+" --help", "Usage:\n  cleat "+command)
			runCleat(n, 2, command+" --no-such-flag", "--no-such-flag", "cleat "+command+" --help")
		}
		for _, args := range []string{"pss", "completion bogus", "ps extra", "inspect", "run", "reaper off", "doctor extra", "uninstall --force --handover"} {
			runCleat(n, 2, args)
		}
		runCleat(n, 2, "ps --json=off", `"off" for "--json" flag: write true or false`)
		for _, shell := range []string{"bash", "zsh", "fish"} {
			runCleat(n, 0, "completion "+shell, "__complete")
		}
		for _, args := range []string{"ps", "events", "gc --dry-run"} {
			if out := runCleat(n, 0, args+" --json"); out != "[]" {
				t.Errorf("%s on an empty host: got %s, want []", args, out)
			}
		}
	})
	runCleat(n, 0, "install")
	startPod(n, "abc", 8080)
	runCleat(n, 0, "__complete inspect ''", "abc", "shop/pod-abc")
	runCleat(n, 0, "__complete run --network ''", "web")
	expect.Contains(t, runScript(n, 1, "setpriv --reuid 65534 /opt/cni/bin/cleat ps"), "run this as root")
}

func TestPS(t *testing.T) {
	t.Parallel()
	n := installed(t, native, "nft")
	startPod(n, strings.Repeat("ab12", 16), 8080)
	n.Kill(startPod(n, "gone").Container)

	lines := strings.Split(runCleat(n, 0, "ps", "!\x1b"), "\n")
	for i, want := range [][]string{
		{"CONTAINER", "POD", "NETWORK", "INTERFACE", "ADDRESSES", "PORTS", "AGE", "STATE"},
		{"ab12ab12ab12 ", "shop/pod-ab12", "web", "eth0", "10.89.0.2/28,fd00:89::2/64", "8080/tcp->80 ", "", "alive"},
		{"gone", "shop/pod-gone", "web", "eth0", "10.89.0.3/28,fd00:89::3/64", "-", "", "dead"},
	} {
		for column, title := range strings.Fields(lines[0]) {
			if cell := lines[i][strings.Index(lines[0], title):]; !strings.HasPrefix(cell, want[column]) {
				t.Errorf("line %d, under %s: got %q, want %q", i, title, cell, want[column])
			}
		}
	}
	const onTerminal = "script -qec '/opt/cni/bin/cleat ps' /dev/null"
	expect.Contains(t, runScript(n, 0, "TERM=xterm "+onTerminal), "\x1b[32malive", "\x1b[31mdead")
	expect.Contains(t, runScript(n, 0, "NO_COLOR=1 "+onTerminal), "!\x1b")
}

func TestUsersTextStaysText(t *testing.T) {
	t.Parallel()
	n := installed(t, native, "nft")
	p := newPod(n, "a")
	p.Call.Args = "IgnoreUnknown=1;K8S_POD_NAME=red\x1b[31m\nforged line"
	n.Add(native, p.Call)
	for _, args := range []string{"ps", "events", "inspect a"} {
		runCleat(n, 0, args, "forged line", "!\x1b", "!\nforged")
	}
}

func TestEventLogIsBounded(t *testing.T) {
	t.Parallel()
	n := installed(t, native, "nft")
	const fill = "yes '' | head -c 1100000 >>/var/lib/cni/cleat/events.log"
	startPod(n, "first")
	n.Sh(fill)
	startPod(n, "second")
	runCleat(n, 0, "events", "first", "second")
	n.Sh(fill)
	startPod(n, "third")
	startPod(n, "fourth")
	runCleat(n, 0, "events", "!first", "!second", "third", "fourth")
}

func TestInspect(t *testing.T) {
	onEachBackend(t, func(t *testing.T, backend string) {
		n := installed(t, chain, backend)
		p := startPod(n, "abc123", 8080)
		startPod(n, "8080def", 9090)
		wantUntouched(n, func() {
			for _, what := range []string{"abc", "abc123", "pod-abc123", "shop/pod-abc123", "10.89.0.2", "10.89.0.2/28", "FD00:89::2", "8080", "8080/tcp"} {
				runCleat(n, 0, "inspect "+what, "alive", "!8080def", "!DRIFT",
					p.Result.Interfaces[1].Name, p.Result.Interfaces[3].Name, "0.0.0.0/0 via 10.89.0.1",
					"/var/lib/cni/networks/web/fd00:89::2", "80000000 bit/s", `"mtu":1400`)
			}
			runCleat(n, 1, "inspect 8080/udp", "no container")
			runCleat(n, 1, "inspect ''", "no container")
		})

		type report struct{ Things []struct{ Kind, Text string } }
		rules := 0
		for _, thing := range expect.Decode[[]report](t, runCleat(n, 0, "inspect abc --json"))[0].Things {
			if thing.Kind == "rule" {
				rules++
			}
		}
		tag := n.Sh("grep -l abc123 /var/lib/cni/cleat/attachments/* | xargs basename -s .json")
		if want := strings.Count(n.Rules(), tag); rules != want || want == 0 {
			t.Errorf("it lists %d rules, and the kernel has %d", rules, want)
		}
		n.Sh("ip link set %s nomaster", p.Result.Interfaces[1].Name)
		runCleat(n, 0, "inspect abc", "DRIFT", "is not a port of bridge br0")
	})
}
