package agent

import (
	"fmt"
	"net/netip"
	"regexp"
	"strings"
	"testing"

	"github.com/cleatnet/cleat/internal/testkit/expect"
	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

// stockMAC is the VtepMAC of a node that stock makes.
const stockMAC = "02:f1:a0:00:00:01"

// stock makes by hand what flanneld leaves on a node that has 10.244.7.0/24, but for its rules.
func (n *node) stock() *node {
	n.t.Helper()
	n.Sh(`ip link add flannel.1 address %s mtu 1450 up type vxlan id 1 local %s dev eth0 dstport 8472 nolearning
		ip addr add 10.244.7.0/32 dev flannel.1; echo 1 >/proc/sys/net/ipv4/ip_forward`, stockMAC, n.V4)
	n.WriteFile("/run/flannel/subnet.env", "FLANNEL_NETWORK=10.244.0.0/16\nFLANNEL_SUBNET=10.244.7.1/24\nFLANNEL_MTU=1450\nFLANNEL_IPMASQ=true\n")
	lease := strings.Fields(n.site.Etcdctl("lease grant 86400"))[1]
	n.site.Etcdctl(fmt.Sprintf(`put --lease=%s %s10.244.7.0-24 '{"PublicIP":"%s","PublicIPv6":null,"BackendType":"vxlan","BackendData":{"VNI":1,"VtepMAC":"%s"}}'`,
		lease, subnetKeys, n.V4, stockMAC))
	return n
}

// stockLearns adds the entries that flanneld would for each of the other keys in etcd.
func (n *node) stockLearns() {
	n.t.Helper()
	for name, key := range n.site.keys() {
		value := expect.Decode[struct {
			PublicIP    string
			BackendData struct{ VtepMAC string }
		}](n.t, string(key.Value))
		if subnet := netip.MustParsePrefix(strings.Replace(name, "-", "/", 1)); value.PublicIP != n.V4 {
			n.Sh(`ip neigh replace %[1]s lladdr %[2]s dev flannel.1 nud permanent; bridge fdb replace %[2]s dev flannel.1 dst %[3]s self permanent
				ip route replace %[4]s via %[1]s dev flannel.1 onlink`, subnet.Addr(), value.BackendData.VtepMAC, value.PublicIP, subnet)
		}
	}
}

// stockDelegate is what Flannel's own plugin gives the reference bridge on that node.
const stockDelegate = `{"cniVersion":"0.3.1","hairpinMode":true,"ipMasq":false,"ipam":{"ranges":[[{"subnet":"10.244.7.0/24"}]],` +
	`"routes":[{"dst":"10.244.0.0/16"}],"type":"host-local"},"isDefaultGateway":true,"isGateway":true,"mtu":1450,"name":"cbr0","type":"bridge"}`

// stockPod attaches a pod as that plugin does, with Debian's plugins. Cleat's get its later calls.
func (n *node) stockPod(id string) *nettest.Pod {
	n.t.Helper()
	p := n.newPod(id, strings.Replace(bridged, "1.1.0", "0.3.1", 1))
	n.WriteFile("/var/lib/cni/flannel/"+id, stockDelegate)
	out := n.Sh("CNI_COMMAND=ADD CNI_PATH=/usr/lib/cni CNI_CONTAINERID=%[1]s CNI_NETNS=%s CNI_IFNAME=eth0 /usr/lib/cni/bridge </var/lib/cni/flannel/%[1]s", id, p.Path)
	p.Result = expect.Decode[nettest.Result](n.t, out)
	p.Result.Raw = []byte(out)
	return p
}

func TestStockPeer(t *testing.T) {
	t.Parallel()
	s := newSite(t, ipv4(vxlan))
	old := s.node().stock()
	ours := s.node().up("--ip-masq")
	old.stockLearns()
	theirs, mine := old.stockPod("theirs"), ours.pod("mine", routed)
	mine.TalksTo(theirs)
	theirs.TalksTo(mine)
	old.Reaches("mine", mine.Result.Addr(0), 80)
	expect.Contains(t, ours.Sh("ip route; ip neigh; bridge fdb; ip -d link show flannel.1"),
		"10.244.7.0/24 via 10.244.7.0 dev flannel.1", "10.244.7.0 dev flannel.1 lladdr "+stockMAC+" PERMANENT",
		stockMAC+" dev flannel.1 dst 192.0.2.1 self permanent", "vxlan id 1 local 192.0.2.2 dev eth0", "dstport 8472", "nolearning")
	expect.Contains(t, ours.findings("peers"), "ok: full-size packets reach 1 other node over vxlan")
}

func TestPublishedFormats(t *testing.T) {
	type row struct{ netConf, value, env string }
	const (
		one  = `{"Network": "10.244.0.0/16", "SubnetMin": "10.244.5.0", "SubnetMax": "10.244.5.0", `
		both = one + `"EnableIPv6": true, "IPv6Network": "fc00::/48", "IPv6SubnetMin": "fc00:0:0:1::", "IPv6SubnetMax": "fc00:0:0:1::", `
		env4 = "FLANNEL_NETWORK=10.244.0.0/16\nFLANNEL_SUBNET=10.244.5.1/24\n"
		env6 = env4 + "FLANNEL_IPV6_NETWORK=fc00::/48\nFLANNEL_IPV6_SUBNET=fc00:0:0:1::1/64\n"
	)
	each(t, map[string]row{
		"vxlan": {one + `"Backend": {"Type": "vxlan"}}`,
			`{"PublicIP":"192.0.2.1","PublicIPv6":null,"BackendType":"vxlan","BackendData":{"VNI":1,"VtepMAC":"MAC"}}`, env4 + "FLANNEL_MTU=1450"},
		"vxlan dual": {both + `"Backend": {"Type": "vxlan"}}`,
			`{"PublicIP":"192.0.2.1","PublicIPv6":"2001:db8::1","BackendType":"vxlan","BackendData":{"VNI":1,"VtepMAC":"MAC"},"BackendV6Data":{"VNI":1,"VtepMAC":"MAC"}}`, env6 + "FLANNEL_MTU=1430"},
		"host-gw": {one + `"Backend": {"Type": "host-gw"}}`, `{"PublicIP":"192.0.2.1","PublicIPv6":null,"BackendType":"host-gw"}`, env4 + "FLANNEL_MTU=1500"},
		"udp":     {one + `"Backend": {"Type": "udp"}}`, `{"PublicIP":"192.0.2.1","PublicIPv6":null}`, env4 + "FLANNEL_MTU=1472"},
		"wireguard dual": {both + `"Backend": {"Type": "wireguard"}}`,
			`{"PublicIP":"192.0.2.1","PublicIPv6":"2001:db8::1","BackendType":"wireguard","BackendData":{"PublicKey":"KEY","Port":51820},"BackendV6Data":{"PublicKey":"KEY","Port":51821}}`, env6 + "FLANNEL_MTU=1420"},
	}, func(t *testing.T, r row) {
		s := newSite(t, r.netConf)
		n := s.node().up("--ip-masq")
		name := "10.244.5.0-24"
		if strings.HasPrefix(r.netConf, both) {
			name += "&fc00:0:0:1::-64"
		}
		key := s.keys()[name]
		value := regexp.MustCompile(`([0-9a-f]{2}:){5}[0-9a-f]{2}`).ReplaceAllString(string(key.Value), "MAC")
		expect.Equal(t, "the value of "+name, regexp.MustCompile(`[A-Za-z0-9+/]{43}=`).ReplaceAllString(value, "KEY"), r.value)
		expect.Contains(t, s.Etcdctl(fmt.Sprintf("lease timetolive %x", key.Lease)), "TTL(86400s)")
		expect.Equal(t, "subnet.env", n.Sh("cat /run/flannel/subnet.env; stat -c %%a /run/flannel/subnet.env"), r.env+"\nFLANNEL_IPMASQ=true\n644")

		n.restart()
		after := s.keys()[name]
		expect.Equal(t, "the key's revision after a restart", after.Revision, key.Revision)
	})
}
