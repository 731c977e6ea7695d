package netpol

import (
	"net/netip"
	"strings"
	"testing"

	"github.com/cleatnet/cleat/internal/policy"
)

func TestAMisspeltNetworkIsAnsweredWithThePodsOwn(t *testing.T) {
	for want, pod := range map[string]*policy.Pod{
		`"shop/lna", nor on any other`:              {},
		`"shop/lna", only on infra/san, shop/lan; `: {Secondary: map[string][]netip.Addr{"shop/lan": nil, "infra/san": nil}},
	} {
		if got := noAddressOn("shop/lna", pod).Error(); !strings.Contains(got, want) {
			t.Errorf("%q lacks %q", got, want)
		}
	}
}
