package firewall

import (
	"strings"
	"testing"
)

// wantQuietDoctor requires that a probe gets through, and that nothing at all is remarked on but the empty configuration.
func (h *host) wantQuietDoctor() {
	h.t.Helper()
	said := h.Cleat("doctor --conf-dir /run/none --probe --outside " + v4.outside + ":80 --outside [" + v6.outside + "]:80 || true")
	if !strings.HasSuffix(said, "Problems found: 0") || strings.Count(said, "\nnote") != 1 || strings.Count(said, "from another link") != 2 {
		h.t.Fatalf("the doctor says:\n%s", said)
	}
}

func TestDoctorIsQuietBehindAFirewall(t *testing.T) {
	t.Parallel()
	for name, start := range map[string]func(*host){
		"firewalld": func(h *host) { h.startFirewalld("nftables") },
		"nftables.conf": func(h *host) {
			h.Sh(`nft 'add table inet filter; add chain inet filter forward { type filter hook forward priority 0; policy drop; }'`)
		},
		"kill switch": func(h *host) {
			h.Sh(`nft 'add table inet mullvad; add chain inet mullvad forward { type filter hook forward priority 0; policy drop; }
				add rule inet mullvad forward ct state new,established accept'`)
		},
		"ufw": func(h *host) {
			h.iptables(append([]string{
				"-P INPUT DROP", "-A INPUT -i lo -j ACCEPT", "-A INPUT -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT",
				"-A INPUT -m conntrack --ctstate INVALID -j DROP", "-A INPUT -p 1 -j ACCEPT", "-A INPUT -p 58 -j ACCEPT",
			}, drops["ufw"]...)...)
		},
	} {
		parallel(t, name, func(t *testing.T) {
			h := newHost(t, nft)
			start(h)
			h.start("a", network{native: true}, tcp(8080)).works(8080)
			h.wantQuietDoctor()
		})
	}
}
