package ocicni_test

import (
	"os"
	"testing"

	"github.com/containernetworking/cni/pkg/types"

	"github.com/cleatnet/cleat/internal/testkit/expect"
	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

// CRI-O takes each pod's addresses from its status when it restarts. A pod that has none then is recreated.
func TestPodStatusOutlastsTroubleOnTheHost(t *testing.T) {
	t.Parallel()
	for name, trouble := range map[string]func(*node, spy){
		"rules flushed":       func(n *node, _ spy) { n.Sh("nft flush ruleset") },
		"ledger gone":         func(n *node, _ spy) { n.Sh("rm -r /var/lib/cni/cleat /run/cleat") },
		"a plugin is away":    func(_ *node, s spy) { s.order("fail", "CHECK") },
		"a plugin is missing": func(n *node, s spy) { n.check(os.Remove(s.path)) },
		"a plugin crashes":    func(n *node, s spy) { n.check(os.WriteFile(s.path, []byte("#!/bin/sh\nkill -KILL $$"), 0)) },
		"cache unreadable":    func(n *node, _ spy) { n.Sh("rm -r %[1]s; touch $(dirname %[1]sx)", results) },
		"cache corrupt, and no configuration": func(n *node, _ spy) {
			n.Sh("truncate -s 9 %s*", results)
			n.remove("a.conflist")
		},
		"no cache, and no configuration": func(n *node, _ spy) {
			n.Sh("rm -r %s", results)
			n.remove("a.conflist")
		},
	} {
		t.Run(name, func(t *testing.T) {
			n := newNode(t, nettest.Plugins)
			s := n.newSpy("spy")
			n.write("a.conflist", network("a", "1.1.0", 1, s.plugin))
			n.start()
			p := n.newPod("p")
			address := n.address(n.setUp(p)[0])
			trouble(n, s)
			n.start()
			attached, err := n.podStatus(p)
			n.check(err)
			expect.Equal(t, "the address", n.address(attached[0]), address)

			p.ns.Sh("ip addr flush dev eth0")
			_, err = n.podStatus(p)
			n.wantError(err, "eth0", "address")
		})
	}
}

func TestPodStatusPassesOnAVerdict(t *testing.T) {
	n := newNode(t, nettest.Plugins)
	n.write("a.conflist", list("a", "1.1.0", `{"type": "bridge", "isDefaultGateway": true, "ipam": {"type": "host-local", "subnet": "10.21.1.0/24"}}`))
	n.start()
	p := n.newPod("p")
	n.setUp(p)
	p.ns.Sh("ip route del default")
	_, err := n.podStatus(p)
	n.wantError(err, "lacks its route")
}

func TestStatusPassesOnAPluginsCode(t *testing.T) {
	n := newNode(t, nettest.Plugins)
	s := n.newSpy("spy")
	n.write("a.conflist", network("a", "1.1.0", 1, s.plugin))
	n.start()
	s.order("fail", "STATUS")
	if refusal, ok := n.status().(*types.Error); !ok || refusal.Code != 50 { //nolint:errorlint // It must be bare.
		t.Fatalf("the status is %v; want code 50", n.status())
	}
}

// CRI-O takes the first result for the pod's address. The cache lists its files by the networks' names.
func TestPodStatusBeginsWithTheFirstInterface(t *testing.T) {
	t.Parallel()
	for name, tc := range map[string]struct {
		ifNames [3]string
		// after is a script that follows set-up, and withoutA makes b the default then.
		after    string
		withoutA bool
	}{
		"the default is another network":     {},
		"the default is a further interface": {withoutA: true},
		"the caller named the interfaces":    {ifNames: [3]string{"wan", "eth0", "data"}},
		"libcni wrote the entries":           {after: `sed -i 's/"cleat":/"unknown":/' ` + results + "*"},
	} {
		t.Run(name, func(t *testing.T) {
			n := newNode(t, nettest.Plugins)
			for i, name := range words("a b c d") {
				n.write(name+".conflist", network(name, "1.1.0", i+1))
			}
			n.start()
			p := n.newPod("p", "d", "b", "c")
			for i, ifName := range tc.ifNames {
				p.Networks[i].Ifname = ifName
			}
			address := n.address(n.setUp(p)[0])
			n.Sh("%s", tc.after)
			if tc.withoutA {
				n.remove("a.conflist")
			}
			n.start()
			p.Networks = nil
			attached, err := n.podStatus(p)
			n.check(err)
			var networks []string
			for _, one := range attached {
				networks = append(networks, one.Name)
			}
			expect.Equal(t, "the networks", networks, words("d b c"))
			expect.Equal(t, "the address", n.address(attached[0]), address)
		})
	}
}
