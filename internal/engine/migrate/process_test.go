package migrate

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func TestCalicoNodeProcesses(t *testing.T) {
	for command, want := range map[string]struct{ node, bgp bool }{
		"calico-node -felix":   {node: true},
		"calico-node -startup": {node: true},
		"calico-node -confd":   {node: true, bgp: true},
		"calico-felix":         {node: true},
		"/opt/cni/bin/install": {node: true},
		"bird6 -R -s /var/run/calico/bird6.ctl -d -c /etc/calico/confd/config/bird6.cfg": {node: true, bgp: true},
		"calico component felix":                {node: true},
		"calico component node node-services":   {node: true},
		"/usr/bin/calico component cni install": {node: true},
		"calico component confd":                {node: true, bgp: true},

		"/opt/cni/bin/calico":               {},
		"calico component typha":            {},
		"calico component kube-controllers": {},
		"calico-typha":                      {},
		"calicoctl node status":             {},
		"/usr/sbin/bird -f -u bird":         {},
		"/usr/bin/install -m 755 a b":       {},
	} {
		args := strings.Fields(command)
		p := process{dir: t.TempDir(), name: filepath.Base(args[0])}
		if err := os.WriteFile(p.dir+"/cmdline", []byte(strings.Join(args, "\x00")+"\x00"), 0o600); err != nil {
			t.Fatal(err)
		}
		if node, bgp := p.isCalicoNode(), p.isCalicoBGP(); node != want.node || bgp != want.bgp {
			t.Errorf("%s: got %t and %t, want %+v", command, node, bgp, want)
		}
	}
}
