package probe

import (
	"testing"

	"github.com/cleatnet/cleat/internal/agentapi"
)

func TestVerdict(t *testing.T) {
	// The letters are the answers: to a small and a full ping at the peer's own address, and then in the tunnel.
	for answers, want := range map[string]agentapi.Verdict{
		"sFsF": agentapi.Reachable,
		"--sF": agentapi.Reachable, // The peer's firewall drops pings to its own address.
		"sF--": agentapi.Blocked,
		"s---": agentapi.Blocked,
		"s-s-": agentapi.SmallMTU,
		"s-sF": agentapi.SmallMTU, // The tunnel's packets arrive in fragments.
		"--s-": agentapi.SmallMTU,
		"----": agentapi.Silent,
	} {
		var echoes [4]echo
		for i := range echoes {
			echoes[i].answered.Store(answers[i] != '-')
		}
		if got := (peerPings{outerSmall: &echoes[0], outerFull: &echoes[1], innerSmall: &echoes[2], innerFull: &echoes[3]}).verdict(); got != want {
			t.Errorf("%s: got %s, want %s", answers, got, want)
		}
	}
}
