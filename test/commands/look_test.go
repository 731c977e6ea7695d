package commands

import (
	"strings"
	"testing"
)

func TestUsage(t *testing.T) {
	t.Parallel()
	n := newNode(t, native, "nft")
	n.untouched(func() {
		for _, command := range []string{"ps", "inspect", "events", "doctor", "gc", "reaper", "repair", "run", "install", "uninstall"} {
			n.cleat(0, "--help", "\n  "+command+" ")
			n.cleat(0, command+" --help", "Usage:\n  cleat "+command)
			n.cleat(2, command+" --no-such-flag", "--no-such-flag", "cleat "+command+" --help")
		}
		for _, args := range []string{"pss", "completion bogus", "ps extra", "inspect", "run", "reaper off", "doctor extra", "uninstall --force --handover"} {
			n.cleat(2, args)
		}
		n.cleat(2, "ps --json=off", `"off" for "--json" flag: write true or false`)
		for _, shell := range []string{"bash", "zsh", "fish"} {
			n.cleat(0, "completion "+shell, "__complete")
		}
		for _, args := range []string{"ps", "events", "gc --dry-run"} {
			if out := n.cleat(0, args+" --json"); out != "[]" {
				t.Errorf("%s on an empty host: got %s, want []", args, out)
			}
		}
	})
	n.cleat(0, "install")
	n.start("abc", 8080)
	n.cleat(0, "__complete inspect ''", "abc", "shop/pod-abc")
	n.cleat(0, "__complete run --network ''", "web")
	says(t, n.exits(1, "setpriv --reuid 65534 /opt/cni/bin/cleat ps"), "run this as root")
}

func TestPS(t *testing.T) {
	t.Parallel()
	n := installed(t, native, "nft")
	n.start(strings.Repeat("ab12", 16), 8080)
	n.Kill(n.start("gone").Container)

	lines := strings.Split(n.cleat(0, "ps", "!\x1b"), "\n")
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
	says(t, n.exits(0, "TERM=xterm "+onTerminal), "\x1b[32malive", "\x1b[31mdead")
	says(t, n.exits(0, "NO_COLOR=1 "+onTerminal), "!\x1b")
}

func TestUsersTextStaysText(t *testing.T) {
	t.Parallel()
	n := installed(t, native, "nft")
	p := n.newPod("a")
	p.call.Args = "IgnoreUnknown=1;K8S_POD_NAME=red\x1b[31m\nforged line"
	n.Add(native, p.call)
	for _, args := range []string{"ps", "events", "inspect a"} {
		n.cleat(0, args, "forged line", "!\x1b", "!\nforged")
	}
}

func TestEventLogIsBounded(t *testing.T) {
	t.Parallel()
	n := installed(t, native, "nft")
	const fill = "yes '' | head -c 1100000 >>/var/lib/cni/cleat/events.log"
	n.start("first")
	n.Sh(fill)
	n.start("second")
	n.cleat(0, "events", "first", "second")
	n.Sh(fill)
	n.start("third")
	n.start("fourth")
	n.cleat(0, "events", "!first", "!second", "third", "fourth")
}

func TestInspect(t *testing.T) {
	onEachBackend(t, func(t *testing.T, backend string) {
		n := installed(t, chain, backend)
		p := n.start("abc123", 8080)
		n.start("8080def", 9090)
		n.untouched(func() {
			for _, what := range []string{"abc", "abc123", "pod-abc123", "shop/pod-abc123", "10.89.0.2", "10.89.0.2/28", "FD00:89::2", "8080", "8080/tcp"} {
				n.cleat(0, "inspect "+what, "alive", "!8080def", "!DRIFT",
					p.result.Interfaces[1].Name, p.result.Interfaces[3].Name, "0.0.0.0/0 via 10.89.0.1",
					"/var/lib/cni/networks/web/fd00:89::2", "80000000 bit/s", `"mtu":1400`)
			}
			n.cleat(1, "inspect 8080/udp", "no container")
			n.cleat(1, "inspect ''", "no container")
		})

		type report struct{ Things []struct{ Kind, Text string } }
		rules := 0
		for _, thing := range decode[[]report](t, n.cleat(0, "inspect abc --json"))[0].Things {
			if thing.Kind == "rule" {
				rules++
			}
		}
		tag := n.Sh("grep -l abc123 /var/lib/cni/cleat/attachments/* | xargs basename -s .json")
		if want := strings.Count(n.Rules(), tag); rules != want || want == 0 {
			t.Errorf("it lists %d rules, and the kernel has %d", rules, want)
		}
		n.Sh("ip link set %s nomaster", p.result.Interfaces[1].Name)
		n.cleat(0, "inspect abc", "DRIFT", "is not a port of bridge br0")
	})
}
