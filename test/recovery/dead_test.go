package recovery

import (
	"fmt"
	"strings"
	"testing"
)

func TestADeadReferenceContainerGoesWhole(t *testing.T) {
	t.Parallel()
	for i, k := range []kind{bridge, ptp} {
		for j, wanted := range []string{"address", "port"} {
			t.Run(fmt.Sprintf("%s/for its %s", k, wanted), func(t *testing.T) {
				t.Parallel()
				n := newNode(t, drivers[(i+j)%2], k, 3)
				living := n.start(reference, n.newPod("living", 2))
				// The dead one then comes after Cleat's first ADD, which looks at everything.
				n.prime(cleat)
				dead := n.start(reference, n.newPod("dead", 0))
				for _, rule := range []string{`-A CNI-FORWARD -s 10\.89\.0\.2/`, `-A POSTROUTING -s 10\.89\.0\.2/`} {
					if len(matching(strings.Split(n.Sh("iptables-save"), "\n"), rule)) == 0 {
						t.Fatalf("the reference plugins made no rule like %s", rule)
					}
				}
				n.kill(dead)
				n.ageLeases()
				successor := n.newPod("heir", j)
				successor.Publish([]int{8100, dead.Ports[0]}[j])
				n.serves("after the ADD", n.start(cleat, successor), living)
				// A DEL may take along rules that know only its address, so look before it.
				n.none("the ADD leaves", matching(strings.Split(n.Sh("iptables-save; ip6tables-save"), "\n"),
					`id: \\"dead\\"|-A CNI-FORWARD .*(10\.89\.0\.2|fd00:89::2)/`))
				n.Del(n.Network, successor.Call)
				n.none("the host has gained", n.gained())
				n.serves("in the end", living)
			})
		}
	}
}

func TestGCRemovesWhatADeletedRecordNamed(t *testing.T) {
	t.Parallel()
	for i, k := range []kind{bridge, ptp} {
		for j, files := range []string{records + "/*", records + "/* " + leases + "/*[.:]2"} {
			t.Run(fmt.Sprint(k, "/", []string{"record", "record and leases"}[j]), func(t *testing.T) {
				t.Parallel()
				n := newNode(t, drivers[(i+j)%2], k, 1)
				n.prime(cleat)
				dead := n.start(cleat, n.newPod("dead", 0))
				for _, thing := range []string{"link bwp", "/cleat/localnet/"} {
					if len(matching(n.gained(), thing)) == 0 {
						t.Fatalf("ADD made no %s", thing)
					}
				}
				n.Sh("rm %s", files)
				n.kill(dead)
				n.ageLeases()
				n.succeeds(n.gc())
				n.none("`cleat gc` leaves", n.gained())
			})
		}
	}
}

// A ruleset that was saved while a pod ran is loaded after its DEL.
func TestStaleSpoofChecksGo(t *testing.T) {
	t.Parallel()
	for _, command := range []string{"gc --conf-dir " + confDir, "repair"} {
		for _, others := range []int{0, 1} {
			t.Run(fmt.Sprintf("%s/beside %d", strings.Fields(command)[0], others), func(t *testing.T) {
				t.Parallel()
				n := newNode(t, "nft", bridge, 2, `"macspoofchk": true`)
				n.prime(cleat)
				var living []*pod
				for i := range others {
					living = append(living, n.start(cleat, n.newPod("living", i+1)))
				}
				checks := func(p *pod) []string {
					return p.traces(strings.Split(n.Sh("nft list ruleset bridge"), "\n"))
				}
				gone := n.start(cleat, n.newPod("gone", 0))
				n.Sh("(echo flush ruleset bridge; nft list ruleset bridge) >/run/saved")
				n.Del(n.Network, gone.Call)
				n.kill(gone)
				if n.Sh("nft -f /run/saved"); len(checks(gone)) == 0 {
					t.Fatal("the saved ruleset has no check for the pod")
				}
				n.succeeds(n.command(command))
				n.none("stale checks stay", checks(gone))
				for _, p := range living {
					if n.serves("afterwards", p); len(checks(p)) == 0 {
						t.Error("the living pod has lost its check")
					}
					n.Del(n.Network, p.Call)
				}
				n.none("the host has gained", n.gained())
			})
		}
	}
}
