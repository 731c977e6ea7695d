package commands

import (
	"path/filepath"
	"testing"

	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

func TestInstallLeavesNamesToTheirMakers(t *testing.T) {
	t.Parallel()
	n := newNode(t, chain, "nft")
	n.Sh("cd /opt/cni/bin; for name in calico calico-ipam macvlan multus-shim; do cp %s/ptp $name; done", reference)
	theirs := pluginsOf(n)
	wantUntouched(n, func() {
		runCleat(n, 1, "install --except cleat", "--except")
		runCleat(n, 1, "install --except calicoo", "calicoo", "calico-ipam")
	})
	runCleat(n, 0, "install --except flannel,static", "Left as they were", "calico, calico-ipam, macvlan, multus-shim")
	runScript(n, 1, "test -e /opt/cni/bin/flannel -o -e /opt/cni/bin/static")
	runCleat(n, 0, "install --replace", ".cleat-replaced: macvlan, multus-shim", "): calico, calico-ipam")
	n.Sh("cmp /opt/cni/bin/calico %s/ptp", reference)
	runCleat(n, 0, "install --replace-calico", ".cleat-replaced: calico, calico-ipam", "!Left")
	n.Sh("cd /opt/cni/bin; for name in *; do cmp $name cleat; done")
	runCleat(n, 0, "uninstall")
	if now := pluginsOf(n); now != theirs {
		t.Errorf("got:\n%s\nwant:\n%s", now, theirs)
	}
}

func TestAnotherInstallerBreaksNoOtherPlugin(t *testing.T) {
	t.Parallel()
	n := installed(t, chain, "nft")
	n.Sh("cd /opt/cni/bin; for name in flannel multus-shim whereabouts; do cp -f %s/static $name; done", reference)
	n.Serves(startPod(n, "a", 8080))
	runCleat(n, 0, "uninstall --force")
	if left := n.Sh("ls -A /opt/cni/bin | xargs"); left != "flannel multus-shim whereabouts" {
		t.Errorf("got %q, want the other makers' three", left)
	}
}

func TestInstallTakesTheAgentAlong(t *testing.T) {
	t.Parallel()
	n := newNode(t, chain, "nft")
	// Any program of Cleat's will do for the agent.
	n.Sh("mkdir /opt/from; cp %[1]s /opt/from/cleat; cp %[1]s /opt/from/cleatd", filepath.Join(nettest.Plugins, "cleat"))
	n.Sh("/opt/from/cleat install; /opt/cni/bin/cleat install; cmp /opt/from/cleatd /opt/cni/bin/cleatd")
	runCleat(n, 0, "uninstall", "remove /opt/cni/bin/cleatd")
	if left := pluginsOf(n); left != "" {
		t.Errorf("left over:\n%s", left)
	}
}
