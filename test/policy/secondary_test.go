package policy

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/cleatnet/cleat/internal/agent/netpol/enforce"
	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/host/firewall/ruleset"
	"github.com/cleatnet/cleat/internal/policy"
	"github.com/cleatnet/cleat/internal/policy/nft"
	"github.com/cleatnet/cleat/internal/policy/source"
	"github.com/cleatnet/cleat/internal/testkit/nettest"
	"github.com/cleatnet/cleat/internal/testkit/policytest"
)

// secondaryLab is a lab whose pods have more interfaces. The definitions red/lan and blue/lan are both for the nodes' own LAN.
// red/bridge has the same addresses as those, red/clash the same as the pod network, and blue/ptp is routed.
// On red/clash, the pods choose their own IPv6 addresses.
type secondaryLab struct {
	*lab
	// links has the ends that can reach each other.
	links  map[string][]secondaryEnd
	tables map[int]*podTable
	// sandboxes has the pods' own, and then two more.
	sandboxes []*nettest.Container
}

type secondaryEnd struct {
	policytest.End
	Interface policy.Interface
	Network   string
}

func (e secondaryEnd) modelled() policytest.SecondaryEnd {
	return policytest.SecondaryEnd{Pod: e.Interface.Pod, Network: e.Network}
}

// podTable is the table inside a pod.
type podTable struct {
	node       *node
	inside     *nettest.Namespace
	interfaces []policy.Interface
	compiler   *nft.PodCompiler
	tables     ruleset.Tables
}

var networkLists = [][]string{
	{"red/lan"}, {"blue/lan"}, {"red/lan", "blue/lan"}, {"red/bridge"}, {"red/lan", "red/bridge"}, {"red/bridge", "red/clash"},
	{"blue/ptp"}, {"blue/ptp", "red/lan", "blue/lan"}, {"red/unused"},
}

// newSecondaryLab takes the plugin that puts a pod on the LAN.
func newSecondaryLab(t *testing.T, plugin string) *secondaryLab {
	l := &secondaryLab{lab: newLab(t, 3), links: map[string][]secondaryEnd{}, tables: map[int]*podTable{}}
	for _, n := range l.nodes {
		n.secondary = true
		n.restart()
	}
	for i, pod := range l.pods {
		l.sandboxes = append(l.sandboxes, &nettest.Container{Namespace: l.ends[i].Namespace, Path: "/run/netns/" + pod.Name})
	}
	l.outside.Sh("ip addr add 172.16.0.254/24 dev lan; ip addr add fd16::254/64 dev lan nodad")
	machine := policytest.End{Namespace: l.outside.Namespace, Addresses: policytest.Addresses("172.16.0.254", "fd16::254")}
	machine.Answer(policytest.Ports...)
	l.links["lan"] = []secondaryEnd{{End: machine, Network: "red/lan"}}
	onLAN := fmt.Sprintf(`"type": %q, "master": "eth0"`, plugin)
	l.attach(0, "red/lan", onLAN, "172.16.0.10/24", "fd16::10/64")
	l.attach(1, "blue/lan", onLAN, "172.16.0.11/24", "fd16::11/64")
	l.attach(3, "red/lan", onLAN, "172.16.0.13/24", "fd16::13/64")
	for i, pod := range []int{4, 5} {
		l.attach(pod, "red/bridge", `"type": "bridge", "bridge": "side"`, fmt.Sprintf("172.16.0.1%d/24", i),
			fmt.Sprintf("fd16::1%d/64", i))
		l.attach(pod-3, "blue/ptp", `"type": "ptp"`, fmt.Sprintf("172.17.0.1%d/24", i), fmt.Sprintf("fd17::1%d/64", i))
		// These are more sandboxes of the same pods, since one cannot have two links to the same addresses.
		container := l.nodes[1].NewContainer(fmt.Sprint("clash", i))
		l.sandboxes = append(l.sandboxes, container)
		l.attachIn(6+i, pod, "red/clash", `"type": "bridge", "bridge": "clash"`, l.ends[5-i].Addresses[0].String()+"/24")
	}
	for _, n := range l.nodes {
		nettest.Eventually(t, "the links' own addresses", func() bool { return n.Sh("ip -6 addr show tentative") == "" })
	}
	return l
}

func (l *secondaryLab) attach(pod int, network, keys string, addresses ...string) {
	l.attachIn(pod, pod, network, keys, addresses...)
}

func (l *secondaryLab) attachIn(sandbox, pod int, network, keys string, addresses ...string) {
	n, end := l.nodes[pod/3], policytest.End{Namespace: l.sandboxes[sandbox].Namespace}
	table := l.tables[sandbox]
	if table == nil {
		table = &podTable{node: n}
		l.tables[sandbox] = table
		l.Cleanup(table.tables.Close)
	}
	_, name, _ := strings.Cut(network, "/")
	// Each duplicate address check would take a second.
	end.Sh("echo 0 >/proc/sys/net/ipv6/conf/default/dad_transmits")
	i := policy.Interface{Pod: l.pods[pod].Pod, Sandbox: fmt.Sprint("sandbox", sandbox), Name: name + "0", Network: network}
	var static []map[string]any
	for _, text := range addresses {
		prefix := netip.MustParsePrefix(text)
		i.Addresses, static = append(i.Addresses, prefix.Addr()),
			append(static, map[string]any{"address": text, "gateway": prefix.Masked().Addr().Next()})
	}
	result := n.Add(fmt.Sprintf(`{"cniVersion": "1.1.0", "name": %q, "plugins": [{%s, "ipam": {"type": "static", "addresses": %s}}]}`,
		name, keys, cni.JSON(static)), nettest.Call{ID: i.Sandbox, Netns: l.sandboxes[sandbox].Path, IfName: i.Name})
	if name == "ptp" {
		i.HostLink = result.Interfaces[0].Name
	} else if name != "lan" {
		mac, _ := net.ParseMAC(result.Interfaces[2].Mac)
		i.HostLink, i.Bridges, i.MACs, i.Separate = result.Interfaces[1].Name, []string{result.Interfaces[0].Name},
			[]net.HardwareAddr{mac}, true
	}
	if end.Addresses = i.Addresses; name == "clash" {
		own := fmt.Sprint("fd18::", pod)
		end.Sh("echo 0 >/proc/sys/net/ipv6/conf/clash0/disable_ipv6; ip addr add %s/64 dev clash0 nodad", own)
		end.Addresses = slices.Concat(i.Addresses, policytest.Addresses(own))
	}
	nettest.Eventually(l, "the pod's addresses", func() bool { return end.Sh("ip -6 addr show tentative") == "" })
	end.Answer(policytest.Ports...)
	if l.pods[pod].Secondary == nil {
		l.pods[pod].Secondary = map[string][]netip.Addr{}
	}
	l.pods[pod].Secondary[network], table.interfaces = i.Addresses, append(table.interfaces, i)
	l.links[name] = append(l.links[name], secondaryEnd{end, i, network})
	table.inside = end.Namespace
	n.cluster.SetInterfaces(append(slices.Clone(n.cluster.Interfaces()), i))
}

// load loads the nodes' tables and the pods', and cuts as the agent does.
func (l *secondaryLab) load(world policytest.World) {
	l.lab.load(world)
	for _, n := range l.nodes {
		n.Must(func() error { return enforce.CutBesideVeths(n.cluster.Interfaces(), n.owns, n.cluster.ForbidsThrough) })
	}
	for _, t := range l.tables {
		if t.compiler == nil {
			t.compiler = nft.NewPodCompiler(policy.Settings{})
		}
		t.inside.Must(func() error { return t.tables.Write(t.compiler.Compile(t.node.cluster, t.interfaces)) })
		t.inside.Must(func() error { _, err := enforce.CutInPod(t.interfaces, t.node.cluster.ForbidsThrough); return err })
	}
}

// removeTables does what a pod with NET_ADMIN can.
func (l *secondaryLab) removeTables() {
	for _, t := range l.tables {
		t.inside.Sh("nft delete table inet cleat_policy")
		t.compiler = nil
	}
}

func (l *secondaryLab) randomWorld(seed uint64) policytest.World {
	world, dice := l.lab.randomWorld(seed), policytest.NewDice(seed+1000, namespaces...)
	for _, link := range []string{"lan", "ptp", "clash"} {
		for _, end := range l.links[link] {
			dice.Addresses = append(dice.Addresses, end.Addresses...)
		}
	}
	for i := range 4 + dice.IntN(12) {
		world.MultiPolicies = append(world.MultiPolicies, dice.MultiPolicy(fmt.Sprint("policy", i), networkLists...))
	}
	return world
}

// probesOn returns the probes between all ends of some links, and requires each node's judge to agree with the model.
func (l *secondaryLab) probesOn(world policytest.World, links ...string) (probes []policytest.Probe) {
	l.Helper()
	for _, link := range links {
		for i, from := range l.links[link] {
			for j, to := range l.links[link] {
				for _, probe := range world.Probes(from.End, to.End) {
					if i == j {
						break
					}
					probe.Allowed = world.AllowsBetween(from.modelled(), to.modelled(), probe.Flow)
					l.judge(from, to, probe, world)
					probes = append(probes, probe)
				}
			}
		}
	}
	return probes
}

// judge requires the nodes to agree with the model. Only a pod's own node can judge an address that the pod has chosen.
func (l *secondaryLab) judge(from, to secondaryEnd, probe policytest.Probe, world policytest.World) {
	l.Helper()
	flow := agentapi.Flow{From: agentapi.End{Address: probe.From}, To: agentapi.End{Address: probe.To},
		Protocol: probe.Protocol, Port: probe.Port}
	for _, n := range l.nodes {
		client, server := policy.SecondaryEnd{Network: from.Network, Address: probe.From},
			policy.SecondaryEnd{Network: to.Network, Address: probe.To}
		allowed := n.cluster.JudgeBetween(client, server, probe.Protocol, probe.Port).Allowed
		if from.Network == "red/clash" && probe.From.Is6() {
			home := l.nodes[1].cluster
			allowed = !home.ForbidsThrough(from.Interface, flow, policy.Egress) &&
				!home.ForbidsThrough(to.Interface, flow, policy.Ingress)
		}
		if allowed != probe.Allowed {
			l.Fatalf("%s on %s: only the model says allowed = %t, with %s", probe.Flow, to.Network, probe.Allowed, cni.JSON(world))
		}
	}
}

// agree compares the model, the judge and the kernel, on the secondary networks and the pod network together.
func (l *secondaryLab) agree(seeds uint64) {
	verdicts := map[bool]int{}
	for seed := range seeds {
		world := l.randomWorld(seed)
		if seed%10 == 9 {
			l.nodes[seed/10%2].restart()
		}
		l.load(world)
		what, probes := fmt.Sprintf("seed %d with %s", seed, cni.JSON(world)), l.probesOn(world, "lan", "bridge", "clash", "ptp")
		for _, probe := range probes {
			verdicts[probe.Allowed]++
		}
		if err := policytest.Send(probes); err != nil {
			l.Fatalf("%s: %v", what, err)
		} else if seed%3 != 0 {
			continue
		}
		l.compare(what, l.probes(world))
		l.removeTables()
		if err := policytest.Send(l.probesOn(world, "bridge", "clash", "ptp")); err != nil {
			l.Fatalf("with no tables in the pods, %s: %v", what, err)
		}
	}
	l.Logf("%d were allowed and %d denied", verdicts[true], verdicts[false])
	if min(verdicts[true], verdicts[false]) < (verdicts[true]+verdicts[false])/5 {
		l.Error("the dice are too one-sided to prove much")
	}
}

func TestModelJudgeAndKernelAgreeOnSecondaryNetworks(t *testing.T) {
	t.Parallel()
	newSecondaryLab(t, "macvlan").agree(*seeds / 3)
}

// multi returns the lab's pods under one policy in each namespace, for all networks.
func (l *secondaryLab) multi(spec source.NetworkPolicy) policytest.World {
	world := l.fixed()
	for _, namespace := range namespaces {
		world.MultiPolicies = append(world.MultiPolicies, &policytest.MultiPolicy{
			NetworkPolicy: policytest.NetworkPolicy{Namespace: namespace, Name: "all", Spec: spec},
			Networks:      []string{"red/lan", "blue/lan", "red/bridge", "red/clash", "blue/ptp"},
		})
	}
	return world
}

func TestSecondaryRulesListAndLeaveNothing(t *testing.T) {
	t.Parallel()
	l := newSecondaryLab(t, "macvlan")
	l.load(l.fixed())
	empty := l.nodes[1].listing()

	world := l.randomWorld(3)
	world.MultiPolicies = append(world.MultiPolicies, l.multi(source.NetworkPolicy{}).MultiPolicies...)
	l.load(world)
	for _, n := range l.nodes {
		before := n.listing()
		n.Sh("nft list ruleset >/run/saved; nft flush ruleset; nft -f /run/saved")
		if diff := cmp.Diff(before, n.listing()); diff != "" {
			t.Fatalf("the listing has changed:\n%s", diff)
		}
	}
	l.tables[0].inside.Sh("saved=$(nft list ruleset); nft flush ruleset; echo \"$saved\" | nft -f -")
	l.send(l.probesOn(world, "lan", "bridge", "clash", "ptp"))

	l.load(l.fixed())
	if diff := cmp.Diff(empty, l.nodes[1].listing()); diff != "" {
		t.Errorf("the policies have left:\n%s", diff)
	}
}

func TestAnIsolatedInterfaceStillGetsAddresses(t *testing.T) {
	t.Parallel()
	l := newSecondaryLab(t, "macvlan")
	l.load(l.multi(source.NetworkPolicy{PolicyTypes: []string{"Ingress", "Egress"}}))
	machine, pod := l.links["lan"][0], l.links["lan"][1]
	machine.Advertise("lan", nettest.Advertisement{Prefix: netip.MustParsePrefix("fd99::/64")})
	nettest.Eventually(t, "an address from the router",
		func() bool { return strings.Contains(pod.Sh("ip -6 addr show dev lan0"), "fd99:") })

	for family, ports := range map[kernel.Family][2]int{kernel.IPv4: {68, 67}, kernel.IPv6: {546, 547}} {
		at := kernel.Pick(family, 0, 1)
		client, server := netip.AddrPortFrom(pod.Addresses[at], uint16(ports[0])),
			netip.AddrPortFrom(machine.Addresses[at], uint16(ports[1]))
		machine.ServeAt("dhcp", server.String())
		pod.Must(func() error { return exchange(client, server) })
	}
}

// exchange sends a datagram, and waits for an answer.
func exchange(from, to netip.AddrPort) error {
	conn, err := net.DialUDP("udp", net.UDPAddrFromAddrPort(from), net.UDPAddrFromAddrPort(to))
	if err != nil {
		return err
	}
	defer conn.Close()
	_, writeErr := conn.Write([]byte("?"))
	_ = conn.SetReadDeadline(time.Now().Add(nettest.Scaled(15 * time.Second)))
	_, err = conn.Read(make([]byte, 100))
	return errors.Join(writeErr, err)
}

func TestASecondaryVethSendsOnlyFromItsOwnAddresses(t *testing.T) {
	t.Parallel()
	l := newSecondaryLab(t, "macvlan")
	open := l.multi(source.NetworkPolicy{Ingress: []source.Rule{{}}})
	for link, others := range map[string][]string{"bridge": {"172.16.0.99", "fd16::99"}, "ptp": {"172.17.0.99", "fd17::99"}} {
		client, server := l.links[link][1], l.links[link][0]
		l.load(open)
		l.send(client.Probes(server.End, 80, true))
		client.Sh("ip addr add %s dev %[3]s0; ip addr add %[2]s dev %[3]s0 nodad", others[0], others[1], link)
		arrived := server.Count(80)
		l.send(policytest.End{Namespace: client.Namespace, Addresses: policytest.Addresses(others...)}.Probes(server.End, 80, false))
		if count := arrived(); count != 0 {
			t.Errorf("on %s, %d datagrams came from addresses that are not the pod's", link, count)
		}
	}

	// The client on red/bridge is in the namespace blue. Only a policy of one of those two may affect it.
	foreign := open
	foreign.MultiPolicies = []*policytest.MultiPolicy{{NetworkPolicy: policytest.NetworkPolicy{Namespace: "green",
		Name: "all"}, Networks: []string{"red/bridge"}}}
	l.load(foreign)
	client := policytest.End{Namespace: l.links["bridge"][1].Namespace, Addresses: policytest.Addresses("172.16.0.99")}
	l.send(client.Probes(l.links["bridge"][0].End, 81, true))
}

// With no IPAM, the host knows a bridged pod only by its MAC address.
func TestTheHostHoldsAPodThatHasChosenItsAddress(t *testing.T) {
	t.Parallel()
	l := newSecondaryLab(t, "macvlan")
	client, server := l.links["clash"][0].End, l.links["clash"][1].End
	client.Addresses = client.Addresses[1:]
	from, to := netip.AddrPortFrom(client.Addresses[0], 5000), netip.AddrPortFrom(server.Addresses[1], 80)
	l.load(l.fixed())
	client.Must(func() error { return exchange(from, to) })

	l.load(l.multi(source.NetworkPolicy{PolicyTypes: []string{"Egress"}}))
	l.removeTables()
	arrived := server.Count(80)
	client.Must(func() error {
		conn, err := net.DialUDP("udp", net.UDPAddrFromAddrPort(from), net.UDPAddrFromAddrPort(to))
		if err == nil {
			defer conn.Close()
			_, err = conn.Write([]byte("?"))
		}
		return err
	})
	own, theirs := l.links["clash"][0].Interface.MACs[0], l.links["clash"][1].Interface.MACs[0]
	before := l.nodes[1].forged()
	sendOn(client, "clash0", slices.Concat([]byte(theirs), own, []byte{0x81, 0, 0, 5}, unhandledFrame))
	nettest.Eventually(t, "the denial of a tagged frame", func() bool { return l.nodes[1].forged() > before })
	client.Sh("ip link set clash0 address 02:00:00:00:00:99; ip neigh replace %s dev clash0 lladdr %s", to.Addr(), theirs)
	l.send(client.Probes(server, 80, false))
	if count := arrived(); count != 0 {
		t.Errorf("%d datagrams arrived, of an open flow or from another MAC address", count)
	}
}

func TestAPodCannotShedItsPoliciesByAskingForANeighboursAddress(t *testing.T) {
	t.Parallel()
	l := newSecondaryLab(t, "macvlan")
	// The pods 3 and 4 then have the same address on one bridge, through two definitions.
	l.attach(3, "blue/bridge", `"type": "bridge", "bridge": "side"`, "172.16.1.10/24")
	l.attachIn(6, 4, "red/twin", `"type": "bridge", "bridge": "side"`, "172.16.1.10/24")
	l.attachIn(7, 5, "red/twin", `"type": "bridge", "bridge": "side"`, "172.16.1.11/24")
	client, server := l.links["twin"][0], l.links["twin"][1]
	world := l.multi(source.NetworkPolicy{Egress: []source.Rule{{Ports: []source.Port{numbered("TCP", 80), numbered("UDP", 80)}}}})
	world.MultiPolicies = world.MultiPolicies[:1]
	world.MultiPolicies[0].Networks = []string{"red/twin"}
	l.load(world)
	l.removeTables()
	l.send(client.Probes(server.End, 80, true), client.Probes(server.End, 81, false))
}
