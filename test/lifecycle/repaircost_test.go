package lifecycle

import (
	"fmt"
	"strings"
	"testing"

	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

// A listing costs as much as there are pods, so one for each pod would make the repair quadratic.
func TestRepairListsTheHostAFixedNumberOfTimes(t *testing.T) {
	t.Parallel()
	n := newNode(t, list(`{"type": "bridge", "bridge": "br0", "isDefaultGateway": true, "macspoofchk": true, "portIsolation": true,
		"ipam": {"type": "host-local", "subnet": "10.89.0.0/24"}}`, `{"type": "portmap", `+capabilities+`}`, `{"type": "bandwidth", `+capabilities+`}`), false)
	var pods []*nettest.Pod
	listings := func(count int) map[string]int {
		for len(pods) < count {
			pods = append(pods, startPod(n, fmt.Sprint("p", len(pods)), 8000+len(pods)))
		}
		n.Sh(`ip link del br0; nft flush ruleset
			for v in $(ip -o link | grep -o 'veth[0-9a-f]\{11\}' | uniq); do tc qdisc del dev $v root; done`)
		trace, counts := n.Sh("strace -f -e trace=sendto,sendmsg -o /run/trace %s/cleat repair >/dev/null; cat /run/trace", n.BinDir), map[string]int{}
		for line := range strings.Lines(trace) {
			for _, kind := range []string{"RTM_GETLINK", "RTM_GETADDR", "RTM_GETROUTE", "RTM_GETQDISC", "NFT_MSG_GETSETELEM"} {
				if strings.Contains(line, kind) && strings.Contains(line, "NLM_F_DUMP") {
					counts[kind]++
				}
			}
		}
		n.Serves(pods...)
		return counts
	}
	few, many := listings(1), listings(7)
	if len(many) != 5 {
		t.Errorf("strace saw only %v", many)
	}
	for kind := range many {
		// The kernel can interrupt a listing, which is then repeated.
		if many[kind] >= few[kind]+6 {
			t.Errorf("%s: %d listings for one pod, and %d for seven", kind, few[kind], many[kind])
		}
	}
}
