package networks

import (
	"strings"
	"testing"

	"github.com/cleatnet/cleat/internal/testkit/expect"
	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

const dirs = " --conf-dir /run/net.d --bin-dir /var/lib/plugins"

func TestLookingAtFamilies(t *testing.T) {
	n := warmUp(newNode(t))
	network := delegating(primary, secondary, list("theirs", plugin("ref-ptp", `"ipam":{"type":"ref-host-local","subnet":"10.3.0.0/24"}`)))
	n.WriteFile("/run/net.d/00-multi.conflist", network)
	p := n.NewPod("p", network).SandboxOf("default", "web", "").Ask(rateLimits).Publish(8080).MustRun("ADD")

	ps := n.Cleat("ps")
	expect.Contains(t, ps, "default/web", "primary", "secondary", "theirs", "10.1.0.2/24", "198.51.100.2/24", "10.3.0.2/24", "8080/tcp->80", "!multi")
	expect.Equal(t, "living rows", strings.Count(ps, "alive"), 3)
	for _, what := range []string{"default/web", "8080", "198.51.100.2", "10.3.0.2"} {
		expect.Contains(t, n.Cleat("inspect "+what+dirs), "secondary on net1", "a macvlan on uplink", "the plugin ref-ptp", "!DRIFT")
	}
	expect.Contains(t, n.Cleat("gc"+dirs), "Nothing to remove")
	expect.Contains(t, n.Cleat("doctor --json"+dirs+" || true"), `!"problem"`, "!has no effect")

	n.Kill(p.Container)
	expect.Equal(t, "states", n.States(), map[string]string{"p": "dead"})
	expect.Contains(t, n.Cleat("gc --dry-run"+dirs), "would remove", "secondary")
	expect.Contains(t, n.Cleat("gc"+dirs), "removed", "!failed", "!kept")
	wantClean(n)

	p = n.NewPod("q", network).MustRun("ADD")
	n.Cleat("gc --force q")
	wantClean(n, p)
}

func TestDoctorLooksBehindMultus(t *testing.T) {
	n := newNode(t)
	n.WriteFile("/run/behind/typo.conflist", list("typo", plugin("macvlan", `"mastr":"uplink"`), plugin("absent")))
	for network, words := range map[string][]string{
		multus(): {"clusterNetwork", "missing"},
		multus(`"clusterNetwork":"/host/run/none.conflist"`):        {"/run/none.conflist", "!start the agent"},
		multus(`"clusterNetwork":"/host/run/behind/typo.conflist"`): {"network typo", "mastr", "absent"},
		multus(`"clusterNetwork":"defined-in-the-cluster"`):         {"with no errors"},
		delegating(list("a", plugin("ptp"))):                        {"network a", "ipam: it is missing"},
	} {
		n.WriteFile("/run/net.d/00-multi.conflist", network)
		expect.Contains(t, n.Cleat("doctor"+dirs+" || true"), words...)
	}
}

func TestUninstallWithFamilies(t *testing.T) {
	n := newNode(t)
	addSpy(n, "theirs", reference+"/ptp")
	p := n.NewPod("p", delegating(primary, secondary, list("c", plugin("theirs", leasing(3))), calico(leasing(4)))).Ask(rateLimits).Publish(8080).MustRun("ADD")
	const uninstall = "uninstall --conf-dir /run/net.d --bin-dir /opt/none"
	expect.Contains(t, n.Cleat(uninstall+" 2>&1 || true"), "still attached")
	expect.Contains(t, n.Cleat(uninstall+" --force"), "!delete ifb", "!delete veth")
	wantClean(n, p)
	expect.Contains(t, takeCalls(n), "DEL theirs net2")
}

func TestBundleHasNoCredentialsOfANetworkGroup(t *testing.T) {
	n := newNode(t)
	addSpy(n, "vault", "")
	network := delegating(list("a", plugin("ptp", leasing(1)), plugin("vault", `"apiToken":"hunter2-token"`)))
	n.WriteFile("/run/net.d/00-multi.conflist", network)
	setUpCluster(n, map[string]string{"lan": secondary}).annotate(`[{"name":"lan","cni-args":{"password":"hunter2-annotation"}}]`)
	p := n.NewPod("p", network).SandboxOf("default", "web", "")
	p.Call.Args += ";PASSWORD=hunter2-argument"
	beforeCall(n, "vault", "CHECK", `echo '{"code":7,"msg":"bad hunter2-token"}'; exit 1`)
	nettest.Logged(t, p.MustRun("ADD").Run("CHECK"), "bad hunter2-token")
	n.Cleat("doctor --bundle=/run/report.tgz" + dirs + " || true")
	expect.Contains(t, n.Sh("tar xzOf /run/report.tgz"), "!hunter2", "apiToken", "10.1.0.0/24", "failed (check): (withheld)")
}
