package agent

import (
	"net/http"
	"strings"
	"testing"

	"github.com/cleatnet/cleat/internal/testkit/expect"
	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

func TestAStandaloneAgentStandsByForAClusters(t *testing.T) {
	t.Parallel()
	n := newSite(t, ipv4(vxlan)).node()
	packaged := n.Start(nil, nettest.AgentProgram, "--standalone", "--healthz-ip=127.0.0.1", "--healthz-port=8082", "--cni-conf-dir="+confDir, "--cni-bin-dir="+n.BinDir)
	serves := func() bool {
		_, err := n.Try(n.BinDir + "/cleat peers")
		return err != nil && strings.Contains(err.Error(), "--standalone")
	}
	nettest.Eventually(t, "the standalone agent to answer", serves)

	n.start("--ip-masq").agent.Await()
	expect.Contains(t, n.Cleat("peers"), "self")
	status, _ := n.Get("127.0.0.1:8082", "/readyz")
	expect.Equal(t, "/readyz of the agent that stands by", status, http.StatusOK)
	expect.Contains(t, packaged.Log(), "standing by")
	p := n.pod("p", routed, 8080)

	n.agent.Stop()
	nettest.Eventually(t, "the standalone agent to answer again", serves)
	n.Sh("nft flush ruleset")
	nettest.Eventually(t, "the cluster's rules", func() bool { return strings.Contains(n.Rules(), "masquerade") })
	wantMasquerade(p)
	n.start("--ip-masq").agent.Await()
	expect.Equal(t, "the standalone agent's exit code", packaged.Stop(), 0)
	expect.Contains(t, n.Cleat("peers"), "self")
}

func TestTheSocketAndTheLockComeBack(t *testing.T) {
	t.Parallel()
	n := newSite(t, ipv4(vxlan)).node()
	n.start("--ip-masq").agent.Await()
	for _, damage := range []string{"mv /run/cleat /run/gone; rm -r /run/gone", "rm /run/cleat/agent.sock", "rm /run/cleat/agent.lock"} {
		n.Sh("%s", damage)
		nettest.Eventually(t, "the files after "+damage, func() bool {
			_, err := n.Try("cd /run/cleat; ls agent.lock node.json; " + n.BinDir + "/cleat peers")
			return err == nil
		})
		second := n.Start(nil, nettest.AgentProgram, "--etcd-endpoints="+nettest.EtcdURL)
		expect.Equal(t, "a second agent's exit code after "+damage, second.Wait(), 1)
		expect.Contains(t, second.Log(), "another cleatd is running")
	}
	wantMasquerade(n.pod("p", routed))
}

func TestTheNodeAndTheCacheComeBack(t *testing.T) {
	t.Parallel()
	s := newSite(t, ipv4(vxlan))
	a, b := s.pair()
	near, far := a.pod("near", routed), b.pod("far", routed)
	const files = "cd /run/cleat; grep -qF '\"%s\"' cluster.memo; cat node.json cluster.memo"
	a.awaitThat(files, b.V4)
	want := a.Sh(files, b.V4)
	loseFiles := func(damage string) {
		t.Helper()
		a.Sh("%s", damage)
		a.awaitThat(files, b.V4)
		expect.Equal(t, "the files after "+damage, a.Sh(files, b.V4), want)
	}
	const all = "mv /run/cleat /run/gone; rm -r /run/gone"
	loseFiles(all)

	// Each agent goes by the files that the one before has put back.
	a.cutOff()
	for _, damage := range []string{all, "rm /run/cleat/node.json /run/cleat/cluster.memo"} {
		a.stop()
		a.start(a.flags...).awaitPeers(1, 0)
		loseFiles(damage)
	}
	a.heals("firewall", 1, "nft flush ruleset")
	a.heals("overlay", 1, "ip link del flannel.1")
	wantMasquerade(near)
	near.TalksTo(far)
}
