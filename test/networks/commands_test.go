package networks

import (
	"strings"
	"testing"

	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

const dirs = " --conf-dir /run/net.d --bin-dir /var/lib/plugins"

func TestLookingAtFamilies(t *testing.T) {
	n := newNode(t).warm()
	network := delegating(primary, secondary, list("theirs", plugin("ref-ptp", `"ipam":{"type":"ref-host-local","subnet":"10.3.0.0/24"}`)))
	n.write("/run/net.d/00-multi.conflist", network)
	p := n.pod("p", network).named("default", "web").wanting(8080).must("ADD")

	ps := n.Cleat("ps")
	says(t, ps, "default/web", "primary", "secondary", "theirs", "10.1.0.2/24", "198.51.100.2/24", "10.3.0.2/24", "8080/tcp->80", "!multi")
	equal(t, "living rows", strings.Count(ps, "alive"), 3)
	for _, what := range []string{"default/web", "8080", "198.51.100.2", "10.3.0.2"} {
		says(t, n.Cleat("inspect "+what+dirs), "secondary on net1", "a macvlan on uplink", "the plugin ref-ptp", "!DRIFT")
	}
	says(t, n.Cleat("gc"+dirs), "Nothing to remove")
	says(t, n.Cleat("doctor --json"+dirs+" || true"), `!"problem"`, "!has no effect")

	n.Kill(p.Container)
	equal(t, "states", n.States(), map[string]string{"p": "dead"})
	says(t, n.Cleat("gc --dry-run"+dirs), "would remove", "secondary")
	says(t, n.Cleat("gc"+dirs), "removed", "!failed", "!kept")
	n.isClean()

	p = n.pod("q", network).must("ADD")
	n.Cleat("gc --force q")
	n.isClean(p)
}

func TestDoctorLooksBehindMultus(t *testing.T) {
	n := newNode(t)
	n.write("/run/behind/typo.conflist", list("typo", plugin("macvlan", `"mastr":"uplink"`), plugin("absent")))
	for network, words := range map[string][]string{
		multus(): {"clusterNetwork", "missing"},
		multus(`"clusterNetwork":"/host/run/none.conflist"`):        {"/run/none.conflist", "!start the agent"},
		multus(`"clusterNetwork":"/host/run/behind/typo.conflist"`): {"network typo", "mastr", "absent"},
		multus(`"clusterNetwork":"defined-in-the-cluster"`):         {"with no errors"},
		delegating(list("a", plugin("ptp"))):                        {"network a", "ipam: it is missing"},
	} {
		n.write("/run/net.d/00-multi.conflist", network)
		says(t, n.Cleat("doctor"+dirs+" || true"), words...)
	}
}

func TestUninstallWithFamilies(t *testing.T) {
	n := newNode(t)
	n.spy("theirs", reference+"/ptp")
	p := n.pod("p", delegating(primary, secondary, list("c", plugin("theirs", leasing(3))), calico(leasing(4)))).wanting(8080).must("ADD")
	const uninstall = "uninstall --conf-dir /run/net.d --bin-dir /opt/none"
	says(t, n.Cleat(uninstall+" 2>&1 || true"), "still attached")
	says(t, n.Cleat(uninstall+" --force"), "!delete ifb", "!delete veth")
	n.isClean(p)
	says(t, n.calls(), "DEL theirs net2")
}

func TestBundleHasNoCredentialsOfAFamily(t *testing.T) {
	n := newNode(t)
	n.spy("vault", "")
	network := delegating(list("a", plugin("ptp", leasing(1)), plugin("vault", `"apiToken":"hunter2-token"`)))
	n.write("/run/net.d/00-multi.conflist", network)
	n.cluster(map[string]string{"lan": secondary}).wish(`[{"name":"lan","cni-args":{"password":"hunter2-annotation"}}]`)
	p := n.pod("p", network).named("default", "web")
	p.call.Args += ";PASSWORD=hunter2-argument"
	n.before("vault", "CHECK", `echo '{"code":7,"msg":"bad hunter2-token"}'; exit 1`)
	nettest.Logged(t, p.must("ADD").try("CHECK"), "bad hunter2-token")
	n.Cleat("doctor --bundle=/run/report.tgz" + dirs + " || true")
	says(t, n.Sh("tar xzOf /run/report.tgz"), "!hunter2", "apiToken", "10.1.0.0/24", "failed (check): (withheld)")
}
