package networks

import (
	"strings"
	"testing"

	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

const (
	bothFamilies = `"ipam":{"type":"calico-ipam","assign_ipv4":"true","assign_ipv6":"true"}`
	ownIPAM      = `"ipam":{"type":"calico-ipam"}`
	// webLink is Calico's name for the link of default/web.
	webLink = "cali68caf03a5f4"
)

func calico(keys ...string) string {
	return listAt("1.1.0", "k8s-pod-network", plugin("calico", keys...), plugin("portmap"), plugin("bandwidth"))
}

// newCluster returns nodes whose agents share etcd, and have routes to each other.
func newCluster(t *testing.T, size int) (nodes []*node) {
	t.Helper()
	t.Parallel()
	lan := nettest.NewLAN(t)
	lan.StartEtcd()
	lan.Configure(`{"Network":"10.244.0.0/16","EnableIPv6":true,"IPv6Network":"fd00:244::/56","Backend":{"Type":"vxlan"}}`)
	var agents []*nettest.Agent
	for range size {
		n := equip(t, lan.Join(nettest.Plugins).Host)
		nodes, agents = append(nodes, n), append(agents, n.StartAgent("--etcd-endpoints="+nettest.EtcdURL, "--cni-conf-dir=/var/lib/net.d", "--ip-masq"))
	}
	for _, agent := range agents {
		agent.Await()
		nettest.Eventually(t, "the peers", func() bool { return agent.Metric(`cleat_peers{state="routed"}`) == float64(size-1) })
	}
	return nodes
}

func TestCalicoAcrossNodes(t *testing.T) {
	nodes := newCluster(t, 2)
	n, network := nodes[0], calico(bothFamilies, `"log_level":"INFO","log_file_path":"/var/log/calico/cni/cni.log"`)
	far := nodes[1].pod("0123456789abcdef", network).must("STATUS", "ADD")
	equal(t, "the link of a container that is no pod", far.result.Interfaces[0].Name, "cali0123456789a")
	n.pod("first", network).wanting(1).must("ADD", "DEL")
	n.clean = n.state()

	p := n.pod("p", network).named("default", "web").wanting(8080).must("ADD", "CHECK")
	v4, v6 := p.result.Addr(0), p.result.Addr(1)
	says(t, string(p.result.Raw), `{"name":"`+webLink+`","mac":"ee:ee:ee:ee:ee:ee"}`, `"interface":1`, `!"gateway"`)
	says(t, n.Sh("ip addr show %s", webLink), "ee:ee:ee:ee:ee:ee", "fe80::ecee:eeff:feee:eeee", "mtu 1430", "!inet ", "!master", "!tentative")
	says(t, n.Sh("ip route; ip -6 route"), v4+" dev "+webLink+" scope link", v6+" dev "+webLink)
	equal(t, "sysctls", n.Sh("cd /proc/sys/net; cat ipv4/conf/%[1]s/proxy_arp ipv4/conf/%[1]s/forwarding ipv6/conf/%[1]s/forwarding ipv6/conf/%[1]s/accept_ra | xargs", webLink), "1 1 1 0")
	says(t, p.Sh("ip addr show eth0; ip route; ip -6 route"), v4+"/32", v6+"/128", "mtu 1430", "!tentative",
		"169.254.1.1 dev eth0 scope link", "default via 169.254.1.1", "default via fe80::ecee:eeff:feee:eeee")
	for i := range 2 {
		equal(t, "the source", p.Reaches(far.ID, far.result.Addr(i), 80), p.result.Addr(i))
		far.Reaches("p", p.result.Addr(i), 80)
	}
	nodes[1].Reaches("p", "192.0.2.1", 8080)
	says(t, n.Sh("cat /var/log/calico/cni/cni.log"), v4, webLink)
	n.isClean(p.must("DEL", "DEL"))
}

func TestCalicoKeys(t *testing.T) {
	n := newCluster(t, 1)[0]
	const (
		look        = "ip -details addr show eth0; ip route; ip -6 route; sysctl net.ipv4.ip_forward net.ipv6.conf.all.forwarding"
		podCIDRs    = `"ranges":[[{"subnet":"usePodCidr"}],[{"subnet":"USEPODCIDRIPV6"}]]`
		withRoutes  = `"ipam":{"type":"host-local","subnet":"usePodCidr","routes":[{"dst":"10.96.0.0/12","gw":"10.0.0.1"}]}`
		inSubnet    = "inet 10.244."
		inSubnet6   = "inet6 fd00:244:"
		noIPv6, off = "!" + inSubnet6, "ip_forward = 0"
	)
	n.clean = n.state()
	for keys, want := range map[string][]string{
		ownIPAM: {inSubnet, noIPv6, off},
		ownIPAM + `,"mtu":1300,"num_queues":3,"device_type":"netkit"`:              {"mtu 1300", "numtxqueues 3", "veth"},
		bothFamilies + `,"container_settings":{"allow_ip_forwarding":true}`:        {"ip_forward = 1", "all.forwarding = 1"},
		`"IPAM":{"TYPE":"calico-ipam","assign_ipv4":"False","assign_ipv6":"TRUE"}`: {"!inet ", inSubnet6, "!169.254"},
		`"ipam":{"type":"calico-ipam","ipv4_pools":["10.244.0.0/16"]}`:             {inSubnet},
		`"ipam":{"type":"host-local",` + podCIDRs + `}`:                            {inSubnet, inSubnet6, "/32", "/128", "default via 169.254.1.1"},
		`"ipam":{"type":"ref-host-local",` + podCIDRs + `}`:                        {inSubnet, inSubnet6, "/32", "/128"},
		withRoutes: {"10.96.0.0/12 via 169.254.1.1", "!default via"},
		withRoutes + `,"include_default_routes":true`:                                  {"10.96.0.0/12 via 169.254.1.1", "default via 169.254.1.1"},
		ownIPAM + `,"nodename_file":"/no","policy_setup_timeout_seconds":9,"qps":1000`: {inSubnet},
	} {
		p := n.pod("p", list("k8s-pod-network", plugin("calico", keys)))
		p.Sh("sysctl net.ipv4.ip_forward=1")
		says(t, p.must("ADD", "CHECK").Sh(look), want...)
		if keys != withRoutes {
			n.Reaches("p", p.result.Addr(0), 80)
		}
		n.isClean(p.must("DEL"))
		p.Destroy()
	}

	// Another maker's link can have its addresses.
	n.Script("theirs", "exec "+n.BinDir+"/calico-ipam")
	p := n.pod("q", list("k8s-pod-network", plugin("theirs", bothFamilies))).must("ADD", "CHECK")
	says(t, string(p.result.Raw), "/32", "/128")
	n.isClean(p.must("DEL"))
}

func TestCalicoMTUFile(t *testing.T) {
	n := newNode(t)
	p := n.pod("p", calico(leasing(1), `"require_mtu_file":true`))
	refused(t, p.try("ADD"), 11, "require_mtu_file")
	n.write("/var/lib/calico/mtu", "\ufeff1440\r\n")
	says(t, p.must("ADD").Sh("ip link show eth0"), "mtu 1440")
	n.Sh("ip route del default")
	p.Sh("ip neigh flush all")
	n.Reaches("p", p.result.Addr(0), 80)
}

func TestCalicoWithATornRecord(t *testing.T) {
	n := newNode(t).warm()
	p := n.pod("p", calico(leasing(1))).named("default", "web")
	for _, loss := range []string{"truncate -s 9", "rm"} {
		p.wanting(8080).must("ADD")
		n.Sh("%s /var/lib/cni/cleat/attachments/*", loss)
		n.Cleat("gc")
		n.Reaches("p", p.result.Addr(0), 80)
		n.isClean(p.must("DEL"))
	}
}

// Calico's own plugin gives host-local a subnet that stands for any.
func TestCalicoDeletesWithoutThePodCIDR(t *testing.T) {
	n := newNode(t)
	p := n.pod("p", list("net", plugin("ref-ptp", `"ipam":{"type":"ref-host-local","subnet":"10.1.0.0/24"}`))).must("ADD")
	p.network, p.call.Prev = list("net", plugin("calico", `"ipam":{"type":"ref-host-local","subnet":"usePodCidr"}`)), p.result.Raw
	n.isClean(p.must("DEL"))
}

// oneLink is a calico that, like the real one, takes the link's name and address from whoever has them.
const oneLink = `input=$(cat | jq '.cniVersion = "1.0.0"'); inside="nsenter --net=$CNI_NETNS"
	case $CNI_COMMAND in
	ADD) address=$(echo "$input" | ` + reference + `/host-local | jq -r '.ips[0].address | sub("/.*"; "")')
		ip link del ` + webLink + ` 2>/dev/null
		ip link add ` + webLink + ` address ee:ee:ee:ee:ee:ee up type veth peer name eth0 netns $CNI_NETNS
		ip route add $address dev ` + webLink + `
		$inside sh -c "ip addr add $address/32 dev eth0; ip link set eth0 up; ip route add default via 169.254.1.1 dev eth0 onlink
			ip neigh add 169.254.1.1 lladdr ee:ee:ee:ee:ee:ee dev eth0"
		echo '{"cniVersion":"1.1.0","interfaces":[{"name":"` + webLink + `"}],"ips":[{"address":"'$address'/32"}]}';;
	DEL) test -z "$CNI_NETNS" || $inside ip link del eth0 2>/dev/null
		echo "$input" | ` + reference + `/host-local;;
	esac`

func TestSuccessorOfTheSameName(t *testing.T) {
	t.Parallel()
	for _, maker := range []string{"Cleat", "third party"} {
		for name, end := range map[string]func(n *node, old *pod){
			"DEL":    func(_ *node, old *pod) { old.must("DEL", "DEL") },
			"GC":     func(n *node, old *pod) { n.gc(old.network, "new") },
			"reaper": func(n *node, old *pod) { n.Kill(old.Container); n.Cleat("gc"); old.must("DEL") },
		} {
			t.Run(maker+"/"+name, func(t *testing.T) {
				n := newNode(t).warm()
				if maker != "Cleat" {
					n.Script("calico", oneLink)
				}
				network := delegating(calico(leasing(1)))
				old := n.pod("old", network).named("default", "web").wanting(8080).must("ADD")
				p := n.pod("new", network).named("default", "web").wanting(8080).must("ADD")
				end(n, old)
				n.outside.Reaches("new", nettest.HostV4, 8080)
				says(t, n.Sh("tc qdisc show dev %s; tc filter show dev %[1]s ingress", p.must("CHECK").result.Interfaces[0].Name), "rate 80Mbit", "Redirect to device bwp")
				equal(t, "buckets", strings.Count(n.Sh("tc qdisc"), "tbf"), 2)
				equal(t, "leases", n.Leases("k8s-pod-network"), []string{p.result.Addr(0)})
				n.isClean(p.must("DEL"))
			})
		}
	}
}

func TestSuccessorOfADeadSandboxGetsItsLinkName(t *testing.T) {
	n := newNode(t)
	old := n.pod("old", calico(leasing(1))).named("default", "web").must("ADD")
	old.Destroy()
	p := n.pod("new", old.network).named("default", "web").must("ADD")
	old.must("DEL")
	equal(t, "the link", p.must("CHECK").result.Interfaces[0].Name, webLink)

	// A second interface of the pod leaves the first alone.
	second := *p
	second.network, second.call.IfName = list("other", plugin("calico", `"ipam":{"type":"host-local","subnet":"10.2.0.0/24","routes":[{"dst":"10.2.0.0/16"}]}`)), "net1"
	second.must("ADD", "CHECK", "DEL")
	n.isClean(p.must("CHECK", "DEL"))
}
