package firewall

import (
	"fmt"
	"strconv"
	"strings"
	"testing"

	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

// traced returns the system calls of a kind that a native network's ADD makes, with those of its children. Each line names its process.
func (h *host) traced(calls string, p *pod) string {
	h.t.Helper()
	h.Sh(`mkdir -p /run/traced; cd /run/traced
		printf '#!/bin/sh\nCNI_PATH=%[1]s exec strace -f -Y -qq -o /run/trace -e trace=%[2]s -e signal=none %[1]s/cleat\n' >cleat
		chmod +x cleat`, nettest.Plugins, calls)
	h.BinDir = "/run/traced"
	p.add()
	h.BinDir = nettest.Plugins
	return h.Sh("cat /run/trace")
}

// A call skims a table this large. Without the kernel's count of elements it must still notice all but the loss of one.
func TestLargeTableBesideAnotherWriter(t *testing.T) {
	t.Parallel()
	for _, without := range []string{"", "set-count"} {
		parallel(t, "without "+without, func(t *testing.T) {
			h, n := newHost(t, nft), network{native: true}
			h.Env = []string{"CLEAT_WITHOUT=" + without}
			var many []mapping
			for port := range 50 {
				many = append(many, tcp(9000+port))
			}
			big, gone := h.start("big", n, many...), h.start("gone", n, tcp(8080))
			h.saveRules()
			h.del(gone)

			h.loadNative("add table ip other")
			if trace := h.traced("sendmsg", h.newPod("small", n, tcp(8082))); !strings.Contains(trace, "NFT_MSG_GETRULE") || strings.Contains(trace, "NFT_MSG_GETSETELEM") {
				t.Errorf("another program's write must make ADD read the rules, and no elements:\n%s", trace)
			}

			for i, damage := range []string{
				`flush ruleset; include "/run/saved.nft"`, `flush table inet cleat; include "/run/saved.nft"`, `include "/run/saved.nft"`,
				"flush chain inet cleat ports", "add table inet cleat { flags dormant; }", "flush ruleset",
			} {
				h.Sh("nft '%s'", damage)
				h.start("pod"+strconv.Itoa(i), n)
				big.works(9049)
				if listing := h.ruleset(); strings.Contains(listing, "tcp . 8080") || !strings.Contains(listing, "tcp . 8082") {
					t.Fatalf("after %q the table is stale:\n%s", damage, listing)
				}
			}

			// A skim that missed a change must not hide it from the agent.
			mislead := fmt.Sprintf("delete element inet cleat any_address4 { tcp . 9000 }; add element inet cleat any_address4 { tcp . 9000 : %s }", gone.addr(v4))
			repaired := func() bool { return !strings.Contains(h.ruleset(), "9000 : "+gone.addr(v4)) }
			h.loadNative(mislead)
			h.start("last", n)
			h.StartAgent("--standalone").Await()
			nettest.Eventually(t, "the agent's first repair", repaired)
			h.loadNative(mislead)
			nettest.Eventually(t, "the agent's second repair", repaired)
			big.works(9000)
		})
	}
}
