//go:build vm

package policy

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"testing"
	"time"

	"github.com/cleatnet/cleat/internal/agent/netpol/enforce"
	"github.com/cleatnet/cleat/internal/policy/nft"
	"github.com/cleatnet/cleat/internal/policy/source"
	"github.com/cleatnet/cleat/internal/testkit/nettest"
	"github.com/cleatnet/cleat/internal/testkit/policytest"
)

// serviceOf is the address of the Service that leads to one of the lab's ends.
func serviceOf(end int) policytest.End {
	return policytest.End{Addresses: policytest.Addresses(fmt.Sprint("10.96.0.", 1+end), fmt.Sprintf("fd00:96::%x", 1+end))}
}

// proxy sets a node up as kube-proxy's IPVS mode does, with a Service for each server.
func (n *node) proxy(servers []policytest.End) {
	var addresses, rules string
	for i, server := range servers {
		for family, address := range serviceOf(i).Addresses {
			addresses += fmt.Sprintf("addr add %s dev kube-ipvs0\n", address)
			for _, port := range policytest.Ports {
				for _, protocol := range []string{"-t", "-u"} {
					front, back := netip.AddrPortFrom(address, port), netip.AddrPortFrom(server.Addresses[family], port)
					rules += fmt.Sprintf("-A %[1]s %[2]s -s rr\n-a %[1]s %[2]s -r %s -m\n", protocol, front, back)
				}
			}
		}
	}
	n.Sh("modprobe -a ip_vs ip_vs_rr; echo 1 >/proc/sys/net/ipv4/vs/conntrack; ip link add kube-ipvs0 type dummy\n"+
		"ip -batch - <<EOF\n%sEOF\nipvsadm --restore <<EOF\n%sEOF", addresses, rules)
}

// A connection to a Service has the verdict of one to its server, be that a pod of either node, a node or a machine outside.
func TestServicesOfIPVSFollowThePolicies(t *testing.T) {
	l := newLab(t, 2)
	servers := slices.Concat(l.ends, []policytest.End{l.outside, l.nodes[0].end, l.nodes[1].end})
	for _, n := range l.nodes {
		n.proxy(servers)
	}
	// The machine outside enters by the second node, as it would by a node port.
	l.outside.Sh("ip route add 10.96.0.0/24 via %s; ip route add fd00:96::/64 via %s", l.nodes[1].V4, l.nodes[1].V6)

	egress := &policytest.NetworkPolicy{Namespace: "blue", Name: "egress", Spec: source.NetworkPolicy{PolicyTypes: []string{"Egress"}, Egress: []source.Rule{{Ports: []source.Port{numbered("TCP", 80), numbered("UDP", 81)}}}}}
	verdicts := map[bool]int{}
	for i, world := range []policytest.World{l.fixed(), l.fixed(onlyFrom("open", "pod1", numbered("TCP", 80)), egress), l.randomWorld(1), l.randomWorld(2), l.randomWorld(3)} {
		l.load(world)
		var probes []policytest.Probe
		add := func(client policytest.End, server int) {
			for _, probe := range world.Probes(client, servers[server]) {
				probe.To = serviceOf(server).Addresses[slices.Index(servers[server].Addresses, probe.To)]
				probes = append(probes, probe)
				verdicts[probe.Allowed]++
			}
		}
		for client := range l.ends {
			for server := range servers {
				if client != server {
					add(l.ends[client], server)
				}
			}
		}
		add(l.outside, 2)
		add(l.outside, 3)
		if err := policytest.Send(probes); err != nil {
			t.Fatalf("cluster %d: %v", i, err)
		}
		l.compare(fmt.Sprint("cluster ", i, ", with no Service"), l.probes(world))
	}
	if min(verdicts[true], verdicts[false]) < 100 {
		t.Errorf("%d were allowed and %d denied, which proves too little", verdicts[true], verdicts[false])
	}
}

// Nothing keeps the servers, a pod of each node and the client's own node, from starting a flow to the client.
func TestARevokedFlowThroughIPVSStaysCut(t *testing.T) {
	l := newLab(t, 2)
	n, client := l.nodes[1], l.ends[2]
	servers := []policytest.End{l.ends[1], l.ends[3], n.end}
	n.proxy(servers)
	l.load(l.fixed())

	type flow struct{ client, server *net.UDPConn }
	var flows []flow
	for i, server := range servers {
		var f flow
		front, back := netip.AddrPortFrom(serviceOf(i).Addresses[0], 90), netip.AddrPortFrom(server.Addresses[0], 90)
		n.Sh("ipvsadm -A -u %[1]s -s rr; ipvsadm -a -u %[1]s -r %s -m", front, back)
		server.Must(func() (err error) { f.server, err = net.ListenUDP("udp", net.UDPAddrFromAddrPort(back)); return err })
		client.Must(func() (err error) {
			f.client, err = net.DialUDP("udp", nil, net.UDPAddrFromAddrPort(front))
			return err
		})
		t.Cleanup(func() { _, _ = f.client.Close(), f.server.Close() })
		flows = append(flows, f)
	}
	arrives := func(at *net.UDPConn, wait time.Duration) bool {
		_ = at.SetReadDeadline(time.Now().Add(nettest.Scaled(wait)))
		_, err := at.Read(make([]byte, 1))
		return err == nil
	}
	require := func(passes bool, wait time.Duration) {
		for i, f := range flows {
			_, _ = f.client.Write([]byte("."))
			forth := arrives(f.server, wait)
			_, _ = f.server.WriteTo([]byte("."), f.client.LocalAddr())
			if back := arrives(f.client, wait); forth != passes || back != passes {
				t.Fatalf("server %d: the flow carries %t forth and %t back, want %t", i, forth, back, passes)
			}
		}
	}
	require(true, 5*time.Second)

	l.fixed(&policytest.NetworkPolicy{Namespace: "red", Name: "sealed", Spec: source.NetworkPolicy{PolicyTypes: []string{"Egress"}}}).Tell(n.cluster)
	n.load()
	n.Must(func() error {
		var revoked []nft.Revoked
		entries, err := enforce.Select(func(c enforce.Connection) bool {
			forbidden := n.cluster.Forbids(c.Flow, n.owns)
			if forbidden {
				revoked = append(revoked, c.Revoked(n.owns)...)
			}
			return forbidden
		})
		return errors.Join(err, n.tables.Write(enforce.Revoking(revoked)), entries.Delete())
	})
	for range 2 {
		require(false, 50*time.Millisecond)
	}
}

// The resolver is on the bridged pod's own bridge, and on another node than the routed pod.
func TestAnswersCountThroughIPVS(t *testing.T) {
	service := serviceOf(0).Addresses
	l := newDNSLab(t, service...)
	resolver := l.ends[3]
	policytest.Zone(sites).Serve(t, resolver)
	l.load(l.allowing("*.ok.test"))
	for i, pod := range []policytest.End{l.routed, l.bridged} {
		l.nodes[i].proxy([]policytest.End{resolver})
		for family, addr := range service {
			l.nodes[i].Sh("for p in -t -u; do ipvsadm -A $p %[1]s -s rr; ipvsadm -a $p %[1]s -r %s -m; done",
				netip.AddrPortFrom(addr, 53), netip.AddrPortFrom(resolver.Addresses[family], 53))
		}
		l.askEveryWay(pod, service)
	}
}

// IPVS sends a Service's packets through the output hook, where the link that they came by is no longer known.
func TestHostEndpointsTakeWhatIPVSProxiesAsForwarded(t *testing.T) {
	l := newHostLab(t)
	const pod = policytest.PodLink
	links := []string{pod, "eth0", "eth1"}
	l.hosts["eth0"].Answer(policytest.Ports...)
	l.hosts["eth1"].Answer(policytest.Ports...)
	l.proxy([]policytest.End{l.hosts[pod], l.hosts["eth0"], l.hosts["eth1"]})
	through := func(from, to string, port uint16, allowed bool) []policytest.Probe {
		return l.hosts[from].Probes(serviceOf(slices.Index(links, to)), port, allowed)
	}
	only := func(link, direction string, port int) string {
		return fmt.Sprintf(`{"selector": "host == '%s'", "applyOnForward": true, "types": [%q], %[2]q: [
			{"action": "Allow", "protocol": "TCP", "destination": {"ports": [%[3]d]}},
			{"action": "Allow", "protocol": "UDP", "destination": {"ports": [%[3]d]}}]}`, link, direction, port)
	}
	// The endpoints have no profile, so a packet that counted as the node's own would be denied.
	endpoints := []policytest.HostEndpoint{{Link: "*"}, {Link: "eth1"}}
	l.tell(l.written(endpoints, only("*", "ingress", 80), only("eth1", "ingress", 81)))
	l.send(through("eth0", pod, 80, true), through("eth0", pod, 81, false), through("eth1", pod, 81, true), through("eth1", pod, 80, false),
		through(pod, "eth1", 80, true), through(pod, "eth1", 81, false), through("", pod, 81, true), through("", "eth1", 80, false))

	l.tell(l.written(endpoints, only("eth1", "egress", 80), only("*", "ingress", 81),
		`{"selector": "host == '*'", "preDNAT": true, "applyOnForward": true, "types": ["Ingress"],
			"ingress": [{"action": "Allow", "source": {"nets": ["192.0.2.0/24"]}}, {"action": "Allow", "source": {"nets": ["2001:db8::/32"]}}]}`))
	l.send(through("eth0", "eth1", 80, true), through("eth0", "eth1", 81, false), through(pod, "eth1", 80, false), through("eth1", pod, 80, true))

	// The mark has no number left for eth1.
	policies := []string{only("eth0", "ingress", 80), only("eth1", "ingress", 80)}
	endpoints = []policytest.HostEndpoint{{Link: "eth0"}, {Link: "eth1"}}
	for i := range 5 {
		link := fmt.Sprint("bond", i)
		endpoints, policies = append(endpoints, policytest.HostEndpoint{Link: link}), append(policies, only(link, "ingress", 81))
	}
	l.tell(l.written(endpoints, policies...))
	l.send(through("eth0", pod, 80, true), through("eth0", pod, 81, false), through("eth1", pod, 80, false), l.probes("eth1", pod, 80, true))
}
