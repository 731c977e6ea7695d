package networks

import (
	"fmt"
	"net/netip"
	"regexp"
	"testing"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/ledger"
	"github.com/cleatnet/cleat/internal/testkit/expect"
	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

// The two files of a node with Multus's thick plugin in front of Calico.
const (
	multusConf = `{"cniVersion": "0.3.1", "name": "multus-cni-network", "type": "multus-shim",
 "capabilities": {"bandwidth": true, "portMappings": true}, "logLevel": "verbose", "logToStderr": true,
 "clusterNetwork": "/host/etc/cni/net.d/10-calico.conflist"}`
	calicoConflist = `{"name": "k8s-pod-network", "cniVersion": "0.3.1", "plugins": [
  {"type": "calico", "log_level": "info", "log_file_path": "/var/log/calico/cni/cni.log",
   "datastore_type": "kubernetes", "nodename": "n1", "mtu": 0, "ipam": {"type": "calico-ipam"},
   "policy": {"type": "k8s"}, "kubernetes": {"kubeconfig": "/etc/cni/net.d/calico-kubeconfig"}},
  {"type": "portmap", "snat": true, "capabilities": {"portMappings": true}},
  {"type": "bandwidth", "capabilities": {"bandwidth": true}}]}`
)

var (
	shim = listAt("0.3.1", "multus-cni-network", multusConf)
	// translation is a host port that leads to a pod, as either driver writes it.
	translation = regexp.MustCompile(`(tcp \. \d+ comment "\w+" : |--to-destination )10\.9\.0\.`)
)

// keepCalico makes calico a third party: Debian's ptp and host-local.
func keepCalico(n *nettest.Node) {
	n.Script("calico", `jq '.ipam = {type: "ref-host-local", subnet: "10.9.0.0/24", routes: [{dst: "0.0.0.0/0"}]}' | `+reference+"/ptp")
}

// replaceCalico leaves the node as an agent does that has got a subnet.
func replaceCalico(n *nettest.Node) {
	n.Must(func() error {
		host, err := kernel.OwnIdentity()
		if err != nil {
			return err
		}
		book := &ledger.Ledger{RunDir: "/run/cleat"}
		return book.SetNode(&ledger.Node{Host: host, Subnets: []netip.Prefix{netip.MustParsePrefix("10.9.0.0/24")}, MTU: 1450})
	})
}

func TestRestartsWithNoDel(t *testing.T) {
	t.Parallel()
	for maker, prepare := range map[string]func(*nettest.Node){"kept": keepCalico, "replaced": replaceCalico} {
		for _, driver := range []string{"nft", "iptables"} {
			t.Run(maker+"/"+driver, func(t *testing.T) {
				n := newNode(t)
				n.PrivateEtc()
				n.WriteFile("/etc/cni/net.d/00-multus.conf", multusConf)
				n.WriteFile("/etc/cni/net.d/10-calico.conflist", calicoConflist)
				if prepare(n); driver == "iptables" {
					n.Sh("iptables-legacy -t mangle -N KUBE-IPTABLES-HINT")
				}
				api := setUpCluster(n, nil)
				n.NewPod("first", shim).SandboxOf("ingress", "first", "").Ask(rateLimits).Publish(80).MustRun("ADD", "DEL")
				n.Clean = stateOf(n)

				var sandboxes []*nettest.Pod
				for i := range 7 {
					if i > 0 {
						n.Kill(sandboxes[i-1].Container)
					}
					p := n.NewPod(fmt.Sprint("sandbox", i), shim).SandboxOf("ingress", "controller", "").Ask(rateLimits).Publish(80, 443).MustRun("ADD")
					n.Outside.Reaches(p.ID, nettest.HostV4, 80)
					sandboxes = append(sandboxes, p)
				}
				live := sandboxes[6]
				hasOneOfEach := func() {
					t.Helper()
					n.Outside.Reaches(live.ID, nettest.HostV4, 80)
					n.Outside.Reaches(live.ID, nettest.HostV4, 443)
					expect.Equal(t, "leases", n.Leases("k8s-pod-network"), []string{live.Result.Addr(0)})
					expect.Equal(t, "buckets, one each way", n.Sh("tc qdisc | grep -c tbf"), "2")
					expect.Equal(t, "states", n.States(), map[string]string{live.ID: "alive"})
					rules := n.Rules()
					expect.Equal(t, "mappings", len(translation.FindAllString(rules, -1)), 2)
					for _, old := range sandboxes[:6] {
						expect.Contains(t, rules, "!"+old.Result.Addr(0))
					}
				}
				hasOneOfEach()
				for _, old := range sandboxes[:6] {
					old.MustRun("DEL")
				}
				hasOneOfEach()

				_ = api.Close()
				n.Sh("rm /etc/cni/net.d/10-calico.conflist")
				live.Call.Runtime = ""
				wantClean(n, live.MustRun("DEL"))
			})
		}
	}
}
