package recovery

import (
	"slices"
	"strings"
	"testing"
)

func (n *node) flush() {
	n.Sh(`nft flush ruleset; for tool in iptables-legacy ip6tables-legacy; do printf '*%%s\nCOMMIT\n' filter nat raw | $tool-restore -w; done`)
}

func TestReadOnlyDirectory(t *testing.T) {
	t.Parallel()
	for i, dirs := range []string{stateDir, "/run/cleat", stateDir + " /run/cleat"} {
		for j, driver := range drivers {
			if !*everyCell && (i+*seed)%2 != j {
				continue
			}
			t.Run([]string{"state", "run", "both"}[i]+"/"+driver, func(t *testing.T) {
				t.Parallel()
				n := newNode(t, driver, bridge, 2)
				n.flush() // It makes the empty tables that the next one would.
				n.prime(cleat)
				gone, living := n.start(cleat, n.newPod("gone", 0)), n.start(cleat, n.newPod("living", 1))
				n.Sh("for dir in %s; do mount --bind -o ro $dir $dir; if touch $dir/probe; then exit 1; fi; done", dirs)
				inKernel := func() []string {
					return slices.DeleteFunc(gone.traces(n.gained()), func(fact string) bool { return strings.Contains(fact, stateDir) })
				}

				// A runtime goes no further than the first plugin whose DEL fails.
				if _, err := n.Chain("DEL", n.Network, gone.Call); err != nil {
					t.Error(err)
				}
				n.none("DEL leaves", inKernel())
				if ifbs := n.Sh("ip -brief link show type ifb | wc -l"); ifbs != "1" {
					t.Errorf("DEL leaves %s ifb devices, want the living pod's alone", ifbs)
				}
				n.serves("after the other's DEL", living)
				n.kill(gone)

				n.flush()
				out, err := n.command("repair") // It may well tell of the disk.
				if n.serves("after a flush and `cleat repair`", living); t.Failed() {
					t.Fatalf("cleat repair: %v\n%s", err, out)
				}
				n.none("`cleat repair` brings back a deleted pod's", inKernel())

				n.Sh("umount %s", dirs)
				n.succeeds(n.gc())
				n.none("on a writable disk, `cleat gc` leaves", gone.traces(n.gained()))
				n.serves("on a writable disk", living)
				n.Del(n.Network, living.Call)
				n.none("in the end, the host has gained", n.gained())
			})
		}
	}
}

// Namespace IDs are counted there, and each ADD needs another.
func TestAddsWithAReadOnlyRunDirectory(t *testing.T) {
	t.Parallel()
	n := newNode(t, "nft", bridge, 2)
	n.prime(cleat)
	n.Sh("mount --bind -o ro /run/cleat /run/cleat")
	for i, id := range []string{"one", "two"} {
		n.serves("with /run/cleat read-only", n.start(cleat, n.newPod(id, i)))
	}
}
