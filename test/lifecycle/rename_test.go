package lifecycle

import (
	"strings"
	"testing"

	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

// renameLink renames the only pod's veth, and returns its name.
func renameLink(n *nettest.Node) string {
	n.T.Helper()
	return n.Sh(`v=$(ip -o link show type veth | grep -o 'veth[0-9a-f]\{11\}' | head -n 1)
		ip link set $v down; ip link set $v name other0 up; echo $v`)
}

func TestRenamedHostLink(t *testing.T) {
	t.Parallel()
	spoofChecked := strings.Replace(chain, `"ipMasq"`, `"macspoofchk": true, "ipMasq"`, 1)
	routed := list(`{"type": "ptp", "ipMasq": true, "ipam": {"type": "host-local", "subnet": "10.89.0.0/29", "routes": [{"dst": "0.0.0.0/0"}]}}`, `{"type": "portmap", `+capabilities+`}`)
	for kind, network := range map[string]string{"bridged": spoofChecked, "routed": routed} {
		t.Run(kind, func(t *testing.T) {
			t.Parallel()
			n := newNode(t, network, false)
			p := startPod(n, "a", 8080)
			for _, repair := range []func(){func() { n.Cleat("repair") }, func() { _, _ = n.Chain("CHECK", network, p.Call) }} {
				name := renameLink(n)
				n.Cleat("gc")
				wantStates(n, map[string]string{"a": "alive"})
				repair()
				n.Sh("ip link show %s up | grep -q UP", name)
				n.Serves(p)
			}
			wantEvent(n, "restore", "a", "has been renamed to other0")

			const records = "/var/lib/cni/cleat/attachments/*"
			for _, damage := range []string{"true", `sed -i -E 's/("mac":"fe:[^"]*"),"index":[0-9]+/\1/g' ` + records, "truncate -s 9 " + records} {
				t.Log("DEL after:", damage)
				renameLink(n)
				n.Sh("%s", damage)
				n.Finish(p)
				n.Add(network, p.Call)
			}
		})
	}
}
