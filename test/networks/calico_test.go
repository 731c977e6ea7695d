package networks

import (
	"strings"
	"testing"

	"github.com/cleatnet/cleat/internal/testkit/expect"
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
func newCluster(t *testing.T, size int) (nodes []*nettest.Node) {
	t.Helper()
	t.Parallel()
	lan := nettest.NewLAN(t)
	lan.StartEtcd()
	lan.Configure(`{"Network":"10.244.0.0/16","EnableIPv6":true,"IPv6Network":"fd00:244::/56","Backend":{"Type":"vxlan"}}`)
	var agents []*nettest.Agent
	for range size {
		n := equip(lan.Join(nettest.Plugins))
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
	far := nodes[1].NewPod("0123456789abcdef", network).MustRun("STATUS", "ADD")
	expect.Equal(t, "the link of a container that is no pod", far.Result.Interfaces[0].Name, "cali0123456789a")
	n.NewPod("first", network).Ask(rateLimits).Publish(1).MustRun("ADD", "DEL")
	n.Clean = stateOf(n)

	p := n.NewPod("p", network).SandboxOf("default", "web", "").Ask(rateLimits).Publish(8080).MustRun("ADD", "CHECK")
	v4, v6 := p.Result.Addr(0), p.Result.Addr(1)
	expect.Contains(t, string(p.Result.Raw), `{"name":"`+webLink+`","mac":"ee:ee:ee:ee:ee:ee"}`, `"interface":1`, `!"gateway"`)
	expect.Contains(t, n.Sh("ip addr show %s", webLink), "ee:ee:ee:ee:ee:ee", "fe80::ecee:eeff:feee:eeee", "mtu 1430", "!inet ", "!master", "!tentative")
	expect.Contains(t, n.Sh("ip route; ip -6 route"), v4+" dev "+webLink+" scope link", v6+" dev "+webLink)
	expect.Equal(t, "sysctls", n.Sh("cd /proc/sys/net; cat ipv4/conf/%[1]s/proxy_arp ipv4/conf/%[1]s/forwarding ipv6/conf/%[1]s/forwarding ipv6/conf/%[1]s/accept_ra | xargs", webLink), "1 1 1 0")
	expect.Contains(t, p.Sh("ip addr show eth0; ip route; ip -6 route"), v4+"/32", v6+"/128", "mtu 1430", "!tentative",
		"169.254.1.1 dev eth0 scope link", "default via 169.254.1.1", "default via fe80::ecee:eeff:feee:eeee")
	for i := range 2 {
		expect.Equal(t, "the source", p.Reaches(far.ID, far.Result.Addr(i), 80), p.Result.Addr(i))
		far.Reaches("p", p.Result.Addr(i), 80)
	}
	nodes[1].Reaches("p", "192.0.2.1", 8080)
	expect.Contains(t, n.Sh("cat /var/log/calico/cni/cni.log"), v4, webLink)
	wantClean(n, p.MustRun("DEL", "DEL"))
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
	n.Clean = stateOf(n)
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
		p := n.NewPod("p", list("k8s-pod-network", plugin("calico", keys)))
		p.Sh("sysctl net.ipv4.ip_forward=1")
		expect.Contains(t, p.MustRun("ADD", "CHECK").Sh(look), want...)
		if keys != withRoutes {
			n.Reaches("p", p.Result.Addr(0), 80)
		}
		wantClean(n, p.MustRun("DEL"))
		p.Destroy()
	}

	// Another maker's link can have its addresses.
	n.Script("theirs", "exec "+n.BinDir+"/calico-ipam")
	p := n.NewPod("q", list("k8s-pod-network", plugin("theirs", bothFamilies))).MustRun("ADD", "CHECK")
	expect.Contains(t, string(p.Result.Raw), "/32", "/128")
	wantClean(n, p.MustRun("DEL"))
}

func TestCalicoMTUFile(t *testing.T) {
	n := newNode(t)
	p := n.NewPod("p", calico(leasing(1), `"require_mtu_file":true`))
	expect.Refused(t, p.Run("ADD"), 11, "require_mtu_file")
	n.WriteFile("/var/lib/calico/mtu", "\ufeff1440\r\n")
	expect.Contains(t, p.MustRun("ADD").Sh("ip link show eth0"), "mtu 1440")
	n.Sh("ip route del default")
	p.Sh("ip neigh flush all")
	n.Reaches("p", p.Result.Addr(0), 80)
}

func TestCalicoWithACorruptRecord(t *testing.T) {
	n := warmUp(newNode(t))
	p := n.NewPod("p", calico(leasing(1))).SandboxOf("default", "web", "")
	for _, loss := range []string{"truncate -s 9", "rm"} {
		p.Ask(rateLimits).Publish(8080).MustRun("ADD")
		n.Sh("%s /var/lib/cni/cleat/attachments/*", loss)
		n.Cleat("gc")
		n.Reaches("p", p.Result.Addr(0), 80)
		wantClean(n, p.MustRun("DEL"))
	}
}

// Calico's own plugin gives host-local a subnet that stands for any.
func TestCalicoDeletesWithoutThePodCIDR(t *testing.T) {
	n := newNode(t)
	p := n.NewPod("p", list("net", plugin("ref-ptp", `"ipam":{"type":"ref-host-local","subnet":"10.1.0.0/24"}`))).MustRun("ADD")
	p.Network, p.Call.Prev = list("net", plugin("calico", `"ipam":{"type":"ref-host-local","subnet":"usePodCidr"}`)), p.Result.Raw
	wantClean(n, p.MustRun("DEL"))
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
		for name, end := range map[string]func(n *nettest.Node, old *nettest.Pod){
			"DEL":    func(_ *nettest.Node, old *nettest.Pod) { old.MustRun("DEL", "DEL") },
			"GC":     func(n *nettest.Node, old *nettest.Pod) { sendGC(n, old.Network, "new") },
			"reaper": func(n *nettest.Node, old *nettest.Pod) { n.Kill(old.Container); n.Cleat("gc"); old.MustRun("DEL") },
		} {
			t.Run(maker+"/"+name, func(t *testing.T) {
				n := warmUp(newNode(t))
				if maker != "Cleat" {
					n.Script("calico", oneLink)
				}
				network := delegating(calico(leasing(1)))
				old := n.NewPod("old", network).SandboxOf("default", "web", "").Ask(rateLimits).Publish(8080).MustRun("ADD")
				p := n.NewPod("new", network).SandboxOf("default", "web", "").Ask(rateLimits).Publish(8080).MustRun("ADD")
				end(n, old)
				n.Outside.Reaches("new", nettest.HostV4, 8080)
				expect.Contains(t, n.Sh("tc qdisc show dev %s; tc filter show dev %[1]s ingress", p.MustRun("CHECK").Result.Interfaces[0].Name), "rate 80Mbit", "Redirect to device bwp")
				expect.Equal(t, "buckets", strings.Count(n.Sh("tc qdisc"), "tbf"), 2)
				expect.Equal(t, "leases", n.Leases("k8s-pod-network"), []string{p.Result.Addr(0)})
				wantClean(n, p.MustRun("DEL"))
			})
		}
	}
}

func TestSuccessorOfADeadSandboxGetsItsLinkName(t *testing.T) {
	n := newNode(t)
	old := n.NewPod("old", calico(leasing(1))).SandboxOf("default", "web", "").MustRun("ADD")
	old.Destroy()
	p := n.NewPod("new", old.Network).SandboxOf("default", "web", "").MustRun("ADD")
	old.MustRun("DEL")
	expect.Equal(t, "the link", p.MustRun("CHECK").Result.Interfaces[0].Name, webLink)

	// A second interface of the pod leaves the first alone.
	second := *p
	second.Network, second.Call.IfName = list("other", plugin("calico", `"ipam":{"type":"host-local","subnet":"10.2.0.0/24","routes":[{"dst":"10.2.0.0/16"}]}`)), "net1"
	second.MustRun("ADD", "CHECK", "DEL")
	wantClean(n, p.MustRun("CHECK", "DEL"))
}
