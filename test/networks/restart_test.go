package networks

import (
	"fmt"
	"net/netip"
	"regexp"
	"testing"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/ledger"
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
func (n *node) keepCalico() {
	n.Script("calico", `jq '.ipam = {type: "ref-host-local", subnet: "10.9.0.0/24", routes: [{dst: "0.0.0.0/0"}]}' | `+reference+"/ptp")
}

// replaceCalico leaves the node as an agent does that has got a subnet.
func (n *node) replaceCalico() {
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
	for maker, prepare := range map[string]func(*node){"kept": (*node).keepCalico, "replaced": (*node).replaceCalico} {
		for _, driver := range []string{"nft", "iptables"} {
			t.Run(maker+"/"+driver, func(t *testing.T) {
				n := newNode(t)
				n.PrivateEtc()
				n.write("/etc/cni/net.d/00-multus.conf", multusConf)
				n.write("/etc/cni/net.d/10-calico.conflist", calicoConflist)
				if prepare(n); driver == "iptables" {
					n.Sh("iptables-legacy -t mangle -N KUBE-IPTABLES-HINT")
				}
				api := n.cluster(nil)
				n.pod("first", shim).named("ingress", "first").wanting(80).must("ADD", "DEL")
				n.clean = n.state()

				var sandboxes []*pod
				for i := range 7 {
					if i > 0 {
						n.Kill(sandboxes[i-1].Container)
					}
					p := n.pod(fmt.Sprint("sandbox", i), shim).named("ingress", "controller").wanting(80, 443).must("ADD")
					n.outside.Reaches(p.ID, nettest.HostV4, 80)
					sandboxes = append(sandboxes, p)
				}
				live := sandboxes[6]
				hasOneOfEach := func() {
					t.Helper()
					n.outside.Reaches(live.ID, nettest.HostV4, 80)
					n.outside.Reaches(live.ID, nettest.HostV4, 443)
					equal(t, "leases", n.Leases("k8s-pod-network"), []string{live.result.Addr(0)})
					equal(t, "buckets, one each way", n.Sh("tc qdisc | grep -c tbf"), "2")
					equal(t, "states", n.States(), map[string]string{live.ID: "alive"})
					rules := n.Rules()
					equal(t, "mappings", len(translation.FindAllString(rules, -1)), 2)
					for _, old := range sandboxes[:6] {
						says(t, rules, "!"+old.result.Addr(0))
					}
				}
				hasOneOfEach()
				for _, old := range sandboxes[:6] {
					old.must("DEL")
				}
				hasOneOfEach()

				_ = api.Close()
				n.Sh("rm /etc/cni/net.d/10-calico.conflist")
				live.call.Runtime = ""
				n.isClean(live.must("DEL"))
			})
		}
	}
}
