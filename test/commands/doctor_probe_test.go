package commands

import (
	"bytes"
	"fmt"
	"net"
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/cleatnet/cleat/internal/testkit/expect"
	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

const toOutside = "--probe --outside " + farV4 + " --outside [" + farV6 + "]:80"

// runProbe returns a line for each step, such as "IPv4 gateway stopped host note: MESSAGE => FIX".
func runProbe(n *nettest.Node, args string) string {
	n.T.Helper()
	out, _ := n.Try(nettest.Plugins + "/cleat doctor --json " + args)
	var text strings.Builder
	for _, f := range expect.Decode[[]struct {
		finding
		Probe *struct{ Network, Step, From, Result, StoppedAt string }
	}](n.T, out) {
		if p := f.Probe; p != nil {
			family := map[bool]string{false: "IPv4", true: "IPv6"}[strings.Contains(p.From, ":")]
			fmt.Fprintf(&text, "%s: %s => %s\n", strings.Join(strings.Fields(fmt.Sprintln(p.Network, family, p.Step, p.Result, p.StoppedAt, f.Level)), " "), f.Message, f.Fix)
		}
	}
	return text.String()
}

// allPass has the words of a probe in which every step of a dual-stack network passes.
var allPass = []string{
	"IPv4 gateway passed", "IPv4 from-host passed", "IPv4 port-from-host passed", "IPv4 port-on-loopback passed", "IPv4 port-forwarded passed",
	"IPv4 outside passed", "IPv4 outside-full-size passed", "IPv6 gateway passed", "IPv6 from-host passed", "IPv6 port-from-host passed",
	"IPv6 port-forwarded passed", "IPv6 outside passed", "!stopped", "!skipped",
}

func TestProbeLeavesALivingContainerAlone(t *testing.T) {
	t.Parallel()
	routed := strings.NewReplacer(`"type": "bridge", "bridge": "br0", "isDefaultGateway": true`, `"type": "ptp"`, `"hairpinMode": true,`, "",
		`"host-local",`, `"host-local", "routes": [{"dst": "0.0.0.0/0"}, {"dst": "::/0"}],`).Replace(chain)
	for name, network := range map[string]string{"cleat": native, "ptp": routed} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			n, a := connected(t, network)
			n.Del(network, a.Call)
			b := n.NewContainer("b")
			n.Add(network, b.Call().Publish(8081))
			expect.Contains(t, runProbe(n, "--probe"), "IPv4 port-forwarded stopped container note", "nothing listens", "!outside")

			var listener *net.TCPListener
			b.Must(func() (err error) { listener, err = net.ListenTCP("tcp", &net.TCPAddr{Port: 80}); return err })
			defer listener.Close()
			wantUntouched(n, func() { expect.Contains(t, runProbe(n, toOutside), allPass...) })
			runCleat(n, 0, "doctor "+toOutside, "ok       probe", "is answered", "!note")
			_ = listener.SetDeadline(time.Now().Add(10 * time.Millisecond))
			if conn, err := listener.Accept(); err == nil {
				t.Errorf("the container's program got a connection from %s", conn.RemoteAddr())
			}
			expect.Contains(t, b.Sh("ss -Htan"), "!SYN-RECV")
		})
	}
}

func TestProbeSaysWherePacketsStop(t *testing.T) {
	t.Parallel()
	drop := func(hook, match string) string {
		return fmt.Sprintf("nft 'add table inet t; add chain inet t c { type filter hook %s priority 0; }; add rule inet t c %s drop'", hook, match)
	}
	for name, test := range map[string]struct {
		host, container, outside string
		words                    []string
	}{
		"forward": {host: drop("forward", "ct state new"), words: []string{
			"IPv4 port-forwarded stopped host problem", "IPv6 port-forwarded stopped host problem", "IPv6 outside stopped host problem",
			"does not forward it", "IPv4 port-from-host passed", "IPv6 gateway passed", "!full-size",
		}},
		"replies": {host: drop("forward", "ct direction reply") + ";" + strings.Replace(drop("input", "icmp type echo-request"), "inet t", "ip t", 3), words: []string{
			"but its reply stops in the host", "is answered, but the reply stops in the host", "IPv4 gateway stopped host note",
		}},
		"flush": {host: "nft flush ruleset", words: []string{
			"IPv4 port-from-host stopped host problem", "refused by the host", "IPv4 outside stopped beyond", "by uplink with the container's own address",
		}},
		"link": {host: "ip link set br0 arp off", container: "ip neigh flush all", words: []string{"IPv4 gateway stopped link problem", "does not answer ARP"}},
		"container": {container: "ip route del default;" + drop("input", "meta nfproto ipv6 tcp dport 80"), words: []string{
			"IPv4 outside stopped container problem", "IPv4 port-forwarded stopped container problem", "IPv6 port-forwarded stopped container problem", "IPv6 outside passed",
		}},
		"beyond": {outside: drop("input", "tcp dport 80") + ";" + drop("input", "meta length > 1400"), words: []string{
			"IPv6 outside stopped beyond problem", "leaves the host by uplink, and nothing", "IPv4 outside passed", "IPv4 outside-full-size stopped beyond problem",
		}},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			n, a := connected(t, native)
			n.Sh("%s", test.host)
			a.Sh("%s", test.container)
			n.Outside.Sh("%s", test.outside)
			expect.Contains(t, runProbe(n, toOutside), test.words...)
		})
	}
}

func TestProbeOfANetworkWithNoContainer(t *testing.T) {
	t.Parallel()
	n := installed(t, native, "nft")
	n.Outside.Sh("ip addr add %s/32 dev lo; ip addr add %s/128 dev lo", farV4, farV6)
	n.Outside.Serve("outside", 80)
	n.WriteFile("/etc/cni/net.d/20-wire.conf", `{"cniVersion": "1.0.0", "name": "wire", "type": "host-device", "device": "uplink"}`)
	wantUntouched(n, func() {
		expect.Contains(t, runProbe(n, toOutside), "web IPv4 attach skipped note", "would leave its bridge", "wire IPv4 attach skipped note", "may take what something else uses")
	})
	n.Sh("rm /etc/cni/net.d/20-wire.conf")
	n.Del(native, startPod(n, "a", 8080).Call)
	before := n.Snapshot()
	expect.Contains(t, runProbe(n, toOutside), append(allPass, "container probe-")...)
	n.Unchanged(before)

	// With no answer from outside, the probe is still at work when the signal comes.
	n.Outside.Sh("ip addr del %s/32 dev lo", farV4)
	for _, signal := range []os.Signal{os.Interrupt, os.Kill} {
		var out bytes.Buffer
		doctor := exec.Command(nettest.Plugins+"/cleat", "doctor", "--probe", "--outside", farV4)
		doctor.Stdout = &out
		n.Must(doctor.Start)
		nettest.Eventually(t, "the probe's container", func() bool { return len(n.Leases("web")) > 0 })
		_, _ = doctor.Process.Signal(signal), doctor.Wait()
		if signal == os.Interrupt {
			expect.Contains(t, out.String(), "interrupted")
			n.Unchanged(before)
			continue
		}
		// A process that is killed leaves a dead attachment, like any runtime that crashes.
		nettest.Eventually(t, "the reaper", func() bool {
			_, _ = n.Try(nettest.Plugins + "/cleat gc")
			return slices.Equal(n.Snapshot(), before)
		})
	}
}

func TestProbeRefusesBadArguments(t *testing.T) {
	t.Parallel()
	n := installed(t, native, "nft")
	runCleat(n, 2, "doctor --outside "+farV4, "needs --probe")
	for _, address := range []string{"outside", farV4 + ":0", farV4 + ":65536", "127.0.0.1", "224.0.0.1"} {
		runCleat(n, 2, "doctor --probe --outside "+address, "invalid argument")
	}
}
