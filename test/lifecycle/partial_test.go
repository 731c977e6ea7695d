package lifecycle

import (
	"fmt"
	"strings"
	"testing"

	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

func TestFailedAddLeavesNothing(t *testing.T) {
	t.Parallel()
	for name, test := range map[string]struct {
		network, damage, repair string
		legacy                  bool
	}{
		"interface exists":   {native, "ip -n a link add eth0 type veth peer name other", "ip -n a link del eth0", false},
		"port is taken":      {native, "", "", false},
		"firewall refuses":   {native, "mount --bind /bin/false /usr/sbin/xtables-legacy-multi", "umount /usr/sbin/xtables-legacy-multi", true},
		"route is refused":   {strings.Replace(chain, `"ranges"`, `"routes": [{"dst": "10.1.0.0/16", "gw": "10.2.0.1"}], "ranges"`, 1), "", "", false},
		"IPAM is missing":    {strings.Replace(chain, "host-local", "absent", 1), "", "", false},
		"IPAM refuses":       {strings.Replace(chain, "host-local", "refuser", 1), "", "", false},
		"IPAM gives nothing": {strings.Replace(chain, "host-local", "mute", 1), "", "", false},
		"gateway conflicts":  {strings.Replace(chain, "10.89.0.0/29", "10.90.0.0/29", 1), "", "", false},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			n := newNode(t, native, test.legacy)
			n.WithPlugins()
			n.Script("refuser", `echo '{"code": 7, "msg": "no"}'; exit 1`)
			n.Script("mute", `echo '{"cniVersion": "1.1.0"}'`)
			p := newPod(n, "a", 8080)
			if name == "port is taken" {
				startPod(n, "holder", 8080)
			}
			before := n.Snapshot()
			n.Sh("%s", test.damage)
			for i := range 50 {
				if _, err := n.Chain("ADD", test.network, p.Call); err == nil {
					t.Fatal("ADD succeeded")
				}
				if i%2 == 0 {
					n.Del(test.network, p.Call)
				}
			}
			n.Sh("%s", test.repair)
			n.Unchanged(before)
			wantEvent(n, "failure", "a", "ADD")
		})
	}
}

func TestChainWhoseLastPluginIsMissing(t *testing.T) {
	everywhere(t, func(t *testing.T, n *nettest.Node) {
		broken := strings.TrimSuffix(n.Network, "]}") + `, {"type": "absent"}]}`
		// The runtime's DEL stops at the same plugin, and each retry is a new sandbox.
		for i := range 12 {
			p := newPod(n, fmt.Sprint("a", i), 8080)
			for _, verb := range []string{"ADD", "DEL"} {
				if _, err := n.Chain(verb, broken, p.Call); err == nil || !strings.Contains(err.Error(), verb+" absent") {
					t.Fatalf("got %v, want only the last plugin to fail", err)
				}
			}
			p.Destroy()
		}
		n.Finish(startPod(n, "b", 8080))
	})
}

// runAndKill runs one call of the native type, and kills it as it enters the nth
// such system call. It reports whether there was one.
func runAndKill(n *nettest.Node, verb string, p *nettest.Pod, syscall string, nth int) bool {
	call := p.Call
	call.Kill = &nettest.Kill{Plugin: "cleat", Syscall: syscall, Nth: nth}
	_, err := n.Chain(verb, native, call)
	if err != nil && !nettest.Killed(err) {
		n.T.Fatalf("%s under strace: %v\n%s", verb, err, n.Cleat("events"))
	}
	return err != nil
}

func TestKilledCalls(t *testing.T) {
	t.Parallel()
	recoveries := []func(*nettest.Node, *nettest.Pod){
		func(n *nettest.Node, p *nettest.Pod) { n.Del(native, p.Call) },
		func(n *nettest.Node, p *nettest.Pod) { n.Add(native, p.Call); n.Serves(p); n.Del(native, p.Call) },
		func(n *nettest.Node, p *nettest.Pod) { n.Kill(p.Container); n.GC(n.Network, "") },
	}
	for _, syscall := range nettest.Writes {
		t.Run(syscall, func(t *testing.T) {
			t.Parallel()
			n := newNode(t, native, false)
			bystander := startPod(n, "bystander", 9000)
			before, round := n.Snapshot(), 0
			for _, verb := range []string{"ADD", "DEL"} {
				for nth, more := 1, true; more; nth++ {
					round++
					p := newPod(n, fmt.Sprint("a", round), 8080)
					if verb == "DEL" {
						n.Add(native, p.Call)
					}
					more = runAndKill(n, verb, p, syscall, nth)
					recoveries[round%len(recoveries)](n, p)
					n.Unchanged(before)
				}
			}
			n.Serves(bystander)
		})
	}
}

// With no bystander, the killed call is also the first or last user of what attachments share.
func TestKilledCallsWhoseRecordIsCorrupt(t *testing.T) {
	t.Parallel()
	for _, syscall := range nettest.Writes {
		t.Run(syscall, func(t *testing.T) {
			t.Parallel()
			n := newNode(t, native, false)
			for _, verb := range []string{"ADD", "DEL"} {
				for nth, more := 1, true; more; nth++ {
					p := newPod(n, fmt.Sprint(verb, nth), 8080)
					if verb == "DEL" {
						n.Add(native, p.Call)
					}
					more = runAndKill(n, verb, p, syscall, nth)
					n.Corrupt("half", "/var/lib/cni/cleat/attachments")
					n.Del(native, p.Call)
					// A lease that has no name in it yet is nobody's to DEL.
					n.Sh("find /var/lib/cni -path '*/networks/web/*' ! -name lock -empty -delete")
					n.Unchanged(n.Clean)
				}
			}
		})
	}
}

// The next call rebuilds the rules from what the killed one left.
func TestKilledDelNeverLeavesLocalnetUnfiltered(t *testing.T) {
	t.Parallel()
	n := newNode(t, native, false)
	for nth, more := 1, true; more; nth++ {
		p, portless := startPod(n, fmt.Sprint("a", nth), 8080), n.NewContainer(fmt.Sprint("b", nth)).Call()
		more = runAndKill(n, "DEL", p, "unlinkat", nth)
		n.Add(native, portless)
		n.Sh("grep -q 0 /proc/sys/net/ipv4/conf/br0/route_localnet || nft list set inet cleat localnet | grep -q br0")
		n.Del(native, portless)
		n.Finish(p)
	}
}

// Only a claim that changes hands is written as a draft.
func TestKilledTakeover(t *testing.T) {
	t.Parallel()
	n := newNode(t, native, false)
	for nth, more := 1, true; more; nth++ {
		earlier, later := newPod(n, fmt.Sprint("a", nth), 8080), newPod(n, fmt.Sprint("b", nth), 8080)
		earlier.Call.Args = "IgnoreUnknown=1;K8S_POD_NAMESPACE=shop;K8S_POD_NAME=web"
		later.Call.Args = earlier.Call.Args
		n.Add(native, earlier.Call)
		more = runAndKill(n, "ADD", later, "?renameat,?renameat2", nth)
		n.Finish(later, earlier)
	}
}

func TestUnfinishedStepRemovesOnlyItself(t *testing.T) {
	t.Parallel()
	bare := list(`{"type": "bridge", "bridge": "br0", "isDefaultGateway": true, "ipam": {"type": "host-local", "subnet": "10.89.0.0/29"}}`)
	n := newNode(t, bare, false)
	p := startPod(n, "a", 8080)
	linked := n.Snapshot()

	conf := fmt.Sprintf(`{"cniVersion": "1.1.0", "name": "web", "runtimeConfig": %s, "prevResult": %s}`, p.Call.Runtime, p.Result.Raw)
	p.Call.Kill = &nettest.Kill{Plugin: "portmap", Syscall: "symlinkat", Nth: 2}
	if _, err := n.Exec("portmap", "ADD", []byte(conf), p.Call); !nettest.Killed(err) {
		t.Fatal("portmap was not killed")
	}
	n.GC(n.Network, "")
	wantEvent(n, "reap", "a", "a call of portmap ended")
	n.Unchanged(linked)
	n.Reaches("a", p.Result.Addr(0), 80)
}

func TestAddPastItsDeadline(t *testing.T) {
	t.Parallel()
	n := newNode(t, chain, false)
	n.WithPlugins()
	n.Script("slow", `"$(dirname "$0")/host-local"; test $CNI_COMMAND = DEL || { touch /run/stuck; exec sleep 60; }`)
	p := newPod(n, "a", 8080)
	cmd := n.Command("bridge", "ADD", []byte(`{"cniVersion": "1.1.0", "name": "web", "bridge": "br0", "ipam": {"type": "slow", "subnet": "10.89.0.0/29"}}`), p.Call)
	n.Must(cmd.Start)
	nettest.Eventually(t, "the lease", func() bool { _, err := n.Try("test -e /run/stuck"); return err == nil })

	// In flight it is safe from every reaper.
	n.GC(n.Network, "null")
	if len(n.Leases("web")) != 1 {
		t.Fatal("GC freed the lease of an ADD in flight")
	}
	_, _ = cmd.Process.Kill(), cmd.Wait()
	n.GC(n.Network, "")
	n.Unchanged(n.Clean)
}
