package commands

import (
	"testing"

	"github.com/cleatnet/cleat/internal/testkit/expect"
	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

// wrapped is a host with no rules, whose iptables is the wrapper, on a read-only file system.
func wrapped(t *testing.T) *nettest.Node {
	n := &nettest.Node{Host: nettest.NewHost(t, nettest.Plugins), T: t}
	n.Sh(`mkdir /run/upper /run/work; mount -t overlay -o lowerdir=/usr/sbin,upperdir=/run/upper,workdir=/run/work overlay /usr/sbin
		cp %s/cleat /usr/sbin/iptables-wrapper
		iptables-wrapper install; iptables-wrapper install
		mount -o remount,ro /usr/sbin`, nettest.Plugins)
	return n
}

func TestWrapperFollowsTheHost(t *testing.T) {
	t.Parallel()
	const (
		legacyHint = "iptables-legacy -t mangle -N KUBE-IPTABLES-HINT;"
		nftHint    = "ip6tables-nft -t mangle -N KUBE-KUBELET-CANARY;"
		legacyRule = "iptables-legacy -A INPUT -s 192.0.2.9;"
		nftRule    = "iptables-nft -A INPUT -s 192.0.2.9;"
	)
	for name, test := range map[string]struct{ host, want string }{
		"nothing":                        {"", "nf_tables"},
		"legacy hint":                    {legacyHint + nftRule, "legacy"},
		"nft hint":                       {nftHint + legacyRule, "nf_tables"},
		"legacy host with no Kubernetes": {legacyRule, "legacy"},
		"stale nft hint":                 {nftHint + legacyHint + legacyRule, "legacy"},
		"more rules in nft":              {legacyRule + nftRule + nftRule, "nf_tables"},
	} {
		t.Run(name, func(t *testing.T) {
			n := wrapped(t)
			// An early call does not fix the choice.
			expect.Contains(t, n.Sh("iptables --version"), "nf_tables")
			n.Sh("%s", test.host)
			for _, name := range []string{"iptables", "ip6tables", "iptables-restore", "ip6tables-restore", "iptables-save", "ip6tables-save", "iptables-wrapper"} {
				expect.Contains(t, n.Sh("%s --version", name), "("+test.want+")")
			}
		})
	}
}

func TestWrapperAsAnAlternative(t *testing.T) {
	t.Parallel()
	n := newNode(t, native, "legacy")
	n.Sh(`cp %s/cleat /opt/iptables-wrapper; mkdir /opt/sbin /opt/alternatives /opt/admin
		update-alternatives --altdir /opt/alternatives --admindir /opt/admin --log /dev/null \
			--install /opt/sbin/iptables iptables /opt/iptables-wrapper 100`, nettest.Plugins)
	expect.Contains(t, n.Sh("/opt/sbin/iptables --version"), "(legacy)")
}

func TestWrapperPassesEverythingOn(t *testing.T) {
	t.Parallel()
	n := wrapped(t)
	expect.Contains(t, n.Sh("readlink /usr/sbin/ip6tables-save"), "iptables-wrapper")
	n.Sh("iptables-legacy -t mangle -N KUBE-IPTABLES-HINT")
	n.Sh(`for i in 1 2 3 4 5 6 7 8; do
		printf '*filter\n-A INPUT -s 192.0.2.%%s -m comment --comment "two words"\nCOMMIT\n' $i | iptables-restore -n -w 30 &
	done; wait`)
	if count := n.Sh(`iptables-save | grep -c '"two words"'; iptables-legacy-save | grep -c '"two words"'`); count != "8\n8" {
		t.Errorf("got %q rules, want 8 by either name", count)
	}
	runScript(n, 1, "iptables -C INPUT -s 192.0.2.99")
	runScript(n, 2, "iptables --no-such-option")
	if tables := n.Sh("nft list tables; cat /proc/thread-self/net/ip6_tables_names"); tables != "" {
		t.Errorf("looking made the tables %q", tables)
	}
	expect.Contains(t, runScript(n, 0, "setpriv --reuid 65534 iptables --version"), "iptables v")

	n.Sh("mount -o remount,rw /usr/sbin; ln -sf iptables-wrapper /usr/sbin/xtables-legacy-multi")
	expect.Contains(t, runScript(n, 1, "iptables -L"), "xtables-legacy-multi is not installed")
	expect.Contains(t, runScript(n, 1, "iptables-wrapper install"), "both back ends")
}
