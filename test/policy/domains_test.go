package policy

import (
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"golang.org/x/net/dns/dnsmessage"

	"github.com/cleatnet/cleat/internal/agent/netpol/snoop"
	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/base/kernel"
	hostnft "github.com/cleatnet/cleat/internal/host/firewall/nft"
	"github.com/cleatnet/cleat/internal/host/firewall/ruleset"
	"github.com/cleatnet/cleat/internal/policy"
	"github.com/cleatnet/cleat/internal/policy/nft"
	"github.com/cleatnet/cleat/internal/testkit/expect"
	"github.com/cleatnet/cleat/internal/testkit/nettest"
	"github.com/cleatnet/cleat/internal/testkit/policytest"
)

// site returns the nth of the addresses that the machine outside has for servers, in each family.
func site(n int) []netip.Addr {
	return policytest.Addresses(fmt.Sprintf("198.18.%d.%d", n/250, 1+n%250), fmt.Sprintf("2001:db8:18::%x", 1+n))
}

// sites answers for a name such as "7.ok.test" with that site. "7-300.ok.test" has 300 sites from there on, "7.brief.ok.test" has
// no TTL, "7.alias.ok.test" has a chain, and "7.stray.ok.test" has the site under another name.
func sites(name string) (all []dnsmessage.Resource) {
	labels := strings.Split(strings.ToLower(name), ".")
	start, size, _ := strings.Cut(labels[0], "-")
	first, _ := strconv.Atoi(start)
	count, _ := strconv.Atoi(size)
	switch labels[1] {
	case "brief":
		return recordsOf(name, 0, site(first)...)
	case "alias":
		return append(recordsOf("EDGE.cdn.test", time.Hour, site(first)...),
			policytest.AliasRecord("Middle.test", "edge.CDN.test", 3600), policytest.AliasRecord(name, "middle.test", 3600))
	case "stray":
		return recordsOf("other.ok.test", time.Hour, site(first)...)
	}
	for i := range max(1, count) {
		all = append(all, recordsOf(name, time.Hour, site(first+i)...)...)
	}
	return all
}

// dnsLab has a routed and a bridged pod that ask, each with a neighbour.
type dnsLab struct {
	*lab
	routed, bridged policytest.End
	// servers has the sites that are served, and last the last one that was handed out.
	servers map[int]policytest.End
	last    int
}

// newDNSLab has a trusted resolver outside, and trusts some more. It loads no rules.
func newDNSLab(t *testing.T, trusted ...netip.Addr) *dnsLab {
	l := &dnsLab{lab: newLab(t, 2), servers: map[int]policytest.End{}}
	l.routed, l.bridged = l.ends[0], l.ends[2]
	l.outside.Sh(`ip link set lo up; ip route add local 198.18.0.0/16 dev lo; ip route add local 2001:db8:18::/64 dev lo
		echo 1 >/proc/sys/net/ipv6/ip_nonlocal_bind`)
	for _, n := range l.nodes {
		n.Sh("ip route add 198.18.0.0/16 via %s; ip route add 2001:db8:18::/64 via %s", nettest.LANV4, nettest.LANV6)
	}
	policytest.Zone(sites).Serve(t, l.outside)
	l.snoop(slices.Concat(l.outside.Addresses, trusted)...)
	return l
}

// fresh returns a site that no pod has asked for.
func (l *dnsLab) fresh() int {
	l.last++
	l.server(l.last)
	return l.last
}

func (l *dnsLab) server(n int) policytest.End {
	if _, served := l.servers[n]; !served {
		l.servers[n] = policytest.End{Namespace: l.outside.Namespace, Addresses: site(n)}
		l.servers[n].Answer(80)
	}
	return l.servers[n]
}

func (l *dnsLab) ask(pod policytest.End, format string, n int) {
	l.Helper()
	l.lookUp(pod, "udp", l.outside.Addresses[0], fmt.Sprintf(format, n))
}

func (l *dnsLab) to(pod policytest.End, n int, allowed bool) []policytest.Probe {
	return pod.Probes(l.server(n), 80, allowed)
}

// askEveryWay requires answers over both protocols and families to open their addresses at once. The probes' datagrams are sent
// only once. The answers have 300 addresses, which takes several fragments or segments.
func (l *dnsLab) askEveryWay(pod policytest.End, resolver []netip.Addr) {
	l.Helper()
	for _, addr := range resolver {
		for _, protocol := range []string{"udp", "tcp"} {
			l.last += 299
			last := l.fresh()
			if given := l.lookUp(pod, protocol, addr, fmt.Sprintf("%d-300.OK.test", last-299)); len(given) != 600 {
				l.Fatalf("%s has given %d addresses over %s", addr, len(given), protocol)
			} else if err := policytest.Send(l.to(pod, last, true)); err != nil {
				l.Fatalf("after an answer from %s over %s: %v", addr, protocol, err)
			}
		}
	}
}

func TestAnAnswerOpensItsAddressesForItsPod(t *testing.T) {
	t.Parallel()
	l := newDNSLab(t)
	untrusted := l.nodes[0].end
	policytest.Zone(sites).Serve(t, untrusted)
	l.load(l.allowing("*.ok.test", "*.cdn.example"))
	for i, pod := range []policytest.End{l.routed, l.bridged} {
		plain, aliased, other, stray, distrusted := l.fresh(), l.fresh(), l.fresh(), l.fresh(), l.fresh()
		l.send(l.to(pod, plain, false))
		l.ask(pod, "%d.oK.TesT", plain)
		l.ask(pod, "%d.alias.ok.test", aliased)
		l.ask(pod, "%d.notok.test", other)
		l.ask(pod, "%d.stray.ok.test", stray)
		l.lookUp(pod, "udp", untrusted.Addresses[0], fmt.Sprintf("%d.ok.test", distrusted))
		l.send(l.to(pod, plain, true), l.to(pod, aliased, true), l.to(l.ends[2*i+1], plain, false),
			l.to(pod, other, false), l.to(pod, stray, false), l.to(pod, distrusted, false))

		// A new rule has the names that were seen, also those along a chain.
		l.load(l.allowing("*.notok.test", "middle.test"))
		l.send(l.to(pod, plain, false), l.to(pod, aliased, true), l.to(pod, other, true))
		l.load(l.allowing("*.ok.test"))
	}
}

func TestAnswersCountWhereverTheResolverIs(t *testing.T) {
	t.Parallel()
	service, cache := policytest.Addresses("10.96.0.10", "fd00:96::10"), policytest.Addresses("169.254.20.10", "fd00:169::10")
	l := newDNSLab(t, slices.Concat(service, cache)...)
	// The bridged pod has it on its own bridge, and the routed pod on another node.
	resolver := l.ends[3]
	policytest.Zone(sites).Serve(t, resolver)
	l.load(l.allowing("*.ok.test"))
	for i, pod := range []policytest.End{l.routed, l.bridged} {
		n := l.nodes[i]
		l.askEveryWay(pod, l.outside.Addresses[:1])
		n.Sh(`nft 'add table inet proxy; add chain inet proxy in { type nat hook prerouting priority dstnat; }
			add rule inet proxy in ip daddr %s dnat ip to %s; add rule inet proxy in ip6 daddr %s dnat ip6 to %s'`,
			service[0], resolver.Addresses[0], service[1], resolver.Addresses[1])
		l.askEveryWay(pod, service)

		n.Sh("nft delete table inet proxy; conntrack -F")
		for family, tool := range []string{"iptables", "ip6tables"} {
			n.Sh(`%[1]s -t nat -A PREROUTING -d %[2]s -j DNAT --to-destination %[3]s; %[1]s -t nat -A POSTROUTING -d %[3]s -j MASQUERADE
				ip addr add %[4]s dev lo; ip link set lo up
				%[1]s -t raw -A PREROUTING -d %[4]s -j NOTRACK; %[1]s -t raw -A OUTPUT -s %[4]s -j NOTRACK`,
				tool, service[family], resolver.Addresses[family], cache[family])
		}
		l.askEveryWay(pod, service)
		policytest.Zone(sites).Serve(t, policytest.End{Namespace: n.Namespace, Addresses: cache})
		l.askEveryWay(pod, cache)
	}
}

// A tenant can list the address of the cluster's DNS Service in the externalIPs of a Service for their own pod.
func TestOnlyKubeSystemAnswersForTheClustersResolver(t *testing.T) {
	t.Parallel()
	service := policytest.Addresses("10.96.0.10", "fd00:96::10")
	l := newDNSLab(t)
	l.trust(true, service)
	genuine, tenant := l.ends[1], l.ends[3]
	l.pods[1].Namespace = policy.DNSNamespace
	policytest.Zone(sites).Serve(t, genuine)
	policytest.Zone(sites).Serve(t, tenant)
	l.load(l.allowing("*.ok.test"))
	through := func(server policytest.End, counts bool) {
		t.Helper()
		l.nodes[1].Sh(`nft 'add table inet proxy; add chain inet proxy in { type nat hook prerouting priority dstnat; }
			flush chain inet proxy in; add rule inet proxy in ip daddr %s dnat ip to %s
			add rule inet proxy in ip6 daddr %s dnat ip6 to %s'; conntrack -F`, service[0], server.Addresses[0], service[1], server.Addresses[1])
		for _, addr := range service {
			for _, protocol := range []string{"udp", "tcp"} {
				n := l.fresh()
				l.lookUp(l.bridged, protocol, addr, fmt.Sprintf("%d.ok.test", n))
				l.send(l.to(l.bridged, n, counts))
			}
		}
	}
	through(tenant, false)
	through(genuine, true)
	through(l.outside, true)

	l.trust(false, service)
	l.load(l.allowing("*.ok.test"))
	through(tenant, true)
}

func TestOnlyTheAnswerToAQuestionCounts(t *testing.T) {
	t.Parallel()
	l := newDNSLab(t, site(0)[0])
	l.load(l.allowing("*.ok.test"))
	var resolver, client *net.UDPConn
	address := net.UDPAddrFromAddrPort(netip.AddrPortFrom(site(0)[0], 53))
	l.outside.Must(func() (err error) { resolver, err = net.ListenUDP("udp", address); return err })
	l.routed.Must(func() (err error) { client, err = net.DialUDP("udp", nil, address); return err })
	defer resolver.Close()
	defer client.Close()
	pass := func(from *net.UDPConn, to *net.UDPConn, message []byte) {
		_ = to.SetReadDeadline(time.Now().Add(nettest.Scaled(15 * time.Second)))
		if from == client {
			_, _ = from.Write(message)
		} else {
			_, _ = from.WriteTo(message, to.LocalAddr())
		}
		if _, err := to.Read(make([]byte, 512)); err != nil {
			t.Fatal(err)
		}
	}
	asked, otherName, otherID, repeated := l.fresh(), l.fresh(), l.fresh(), l.fresh()
	giving := func(n int) policytest.Zone {
		return func(name string) []dnsmessage.Resource { return recordsOf(name, time.Hour, site(n)...) }
	}
	query := policytest.Query("a.ok.test", kernel.IPv4)
	pass(client, resolver, query)
	pass(resolver, client, giving(otherID).Respond(policytest.Query("a.ok.test", kernel.IPv4)))
	pass(resolver, client, giving(otherName).Respond(append(query[:2:2], policytest.Query("b.ok.test", kernel.IPv4)[2:]...)))
	pass(resolver, client, giving(asked).Respond(query))
	pass(resolver, client, giving(repeated).Respond(query))
	l.send(l.to(l.routed, asked, true)[:2], l.to(l.routed, otherID, false), l.to(l.routed, otherName, false), l.to(l.routed, repeated, false))
}

// connect opens a connection to a site that stays open, and returns a function that reports whether it carries a byte in time.
func (l *dnsLab) connect(pod policytest.End, n int) (carries func(time.Duration) bool) {
	var listener net.Listener
	var client net.Conn
	address := netip.AddrPortFrom(site(n)[0], 90).String()
	l.outside.Must(func() (err error) { listener, err = net.Listen("tcp", address); return err })
	defer listener.Close()
	pod.Must(func() (err error) {
		client, err = net.DialTimeout("tcp", address, nettest.Scaled(15*time.Second))
		return err
	})
	server, err := listener.Accept()
	if err != nil {
		l.Fatal(err)
	}
	l.Cleanup(func() { _, _, _ = client.(*net.TCPConn).SetLinger(0), client.Close(), server.Close() })
	return func(wait time.Duration) bool {
		_ = server.SetDeadline(time.Now().Add(nettest.Scaled(wait)))
		_, _ = client.Write([]byte("."))
		_, err := io.ReadFull(server, make([]byte, 1))
		return err == nil
	}
}

func (l *dnsLab) awaitExpiry(n *node, pod policytest.End, number int) {
	l.Helper()
	for family, addr := range site(number) {
		flow := agentapi.Flow{From: agentapi.End{Address: pod.Addresses[family]}, To: agentapi.End{Address: addr}, Protocol: "tcp", Port: 80}
		nettest.Eventually(l, "the answer to expire", func() bool {
			return strings.Contains(n.cluster.Ruling(flow, policy.Egress).Reason, "that answer has expired")
		})
	}
	nettest.Eventually(l, "the sets to follow", func() bool {
		n.snooper.mu.Lock()
		defer n.snooper.mu.Unlock()
		return !n.snooper.Behind()
	})
}

// The second node is like a kernel whose rules cannot delete an element, and has no IPv6 loopback for control packets.
func TestAnOpenConnectionOutlastsItsAnswer(t *testing.T) {
	t.Parallel()
	l := newDNSLab(t)
	l.nodes[1].snooping.Deletes = false
	l.nodes[1].restart()
	l.nodes[1].Sh("ip addr flush dev lo to ::1")
	l.load(l.allowing("*.ok.test"))
	for i, pod := range []policytest.End{l.routed, l.bridged} {
		n, brief, lasting := l.nodes[i], l.fresh(), l.fresh()
		l.ask(pod, "%d.ok.test", lasting)
		// The answers come again until the connection is open, however slow the machine is.
		stop := l.keepAsking(pod, fmt.Sprintf("%d.brief.ok.test", brief))
		carries := l.connect(pod, brief)
		stop()
		l.awaitExpiry(n, pod, brief)
		l.send(l.to(pod, brief, false), l.to(pod, lasting, true))

		n.restartSnooper()
		l.load(l.allowing("*.ok.test", "more.test"))
		l.send(l.to(pod, brief, false), l.to(pod, lasting, true))
		expect.Equal(t, "what the connection carries after a restart and a review", carries(15*time.Second), true)
		l.load(l.allowing("more.test"))
		expect.Equal(t, "what it carries once no rule has its name", carries(100*time.Millisecond), false)
		l.load(l.allowing("*.ok.test"))
	}
}

// keepAsking returns after the first answer.
func (l *dnsLab) keepAsking(pod policytest.End, name string) (stop func()) {
	l.lookUp(pod, "udp", l.outside.Addresses[0], name)
	ending, ended := make(chan struct{}), make(chan struct{})
	go func() {
		defer close(ended)
		for range 1000 {
			select {
			case <-ending:
				return
			case <-time.After(100 * time.Millisecond):
				_, _ = pod.LookUp("udp", l.outside.Addresses[0], name)
			}
		}
	}()
	return func() { close(ending); <-ended }
}

func TestLookupsOutlastTheAgentButNotThePod(t *testing.T) {
	t.Parallel()
	l := newDNSLab(t)
	n, pod, world := l.nodes[0], l.routed, l.allowing("*.ok.test")
	l.load(world)
	known, missed, later := l.fresh(), l.fresh(), l.fresh()
	l.ask(pod, "%d.ok.test", known)
	n.snooper.stop()
	l.ask(pod, "%d.ok.test", missed)
	l.send(l.to(pod, known, true), l.to(pod, missed, false))
	expect.Equal(t, "what repair says", n.Cleat("repair"), "Nothing was missing.")

	// The journal has the queues, and the next agent the addresses.
	n.Sh("nft flush ruleset")
	expect.Contains(t, n.Cleat("repair"), "put back the last NetworkPolicy")
	n.restartSnooper()
	l.load(world)
	l.ask(pod, "%d.ok.test", later)
	l.send(l.to(pod, known, true), l.to(pod, missed, false), l.to(pod, later, true))

	for tag, attachment := range n.cluster.Attached() {
		if slices.Equal(attachment.Addresses, pod.Addresses) {
			attachment.Pod.UID, world.Pods[0] = "next", new(*world.Pods[0])
			world.Pods[0].UID = "next"
			n.cluster.Attach(tag, attachment)
		}
	}
	l.load(world)
	l.ask(pod, "%d.ok.test", missed)
	l.send(l.to(pod, known, false), l.to(pod, missed, true), l.to(pod, later, false))
	n.restartSnooper()
	l.load(world)
	l.send(l.to(pod, known, false), l.to(pod, missed, true))
}

func (n *node) generation() (number string) {
	n.Must(func() error {
		var conn hostnft.Conn
		defer conn.Close()
		generation, err := conn.Generation()
		number = fmt.Sprint(generation)
		return err
	})
	return number
}

func TestAnswersTakeNoTransactionAndWaitForALoad(t *testing.T) {
	t.Parallel()
	l := newDNSLab(t)
	n, pod := l.nodes[0], l.routed
	l.load(l.allowing("*.ok.test"))
	known, fresh, before := l.fresh(), l.fresh(), n.generation()
	l.ask(pod, "%d.ok.test", known)
	expect.Equal(t, "nftables' generation", n.generation(), before)

	answered := make(chan error, 1)
	l.allowing("*.ok.test", "*.new.test").Tell(n.cluster)
	change := n.compiler.Compile(n.cluster)
	n.Must(func() error {
		return n.snooper.Load(n.compiler.Domains(), &change, func(whole ruleset.Change) error {
			if _, err := pod.LookUp("udp", l.outside.Addresses[0], fmt.Sprintf("%d.ok.test", known)); err != nil {
				return err
			}
			answers := n.snooper.Stats().Answers
			go func() {
				_, err := pod.LookUp("udp", l.outside.Addresses[0], fmt.Sprintf("%d.new.test", fresh))
				answered <- err
			}()
			for deadline := time.Now().Add(nettest.Scaled(15 * time.Second)); n.snooper.Stats().Answers < answers+2; {
				if time.Sleep(time.Millisecond); time.Now().After(deadline) {
					return errors.New("the answers have not come")
				}
			}
			if time.Sleep(20 * time.Millisecond); len(answered) > 0 {
				return errors.New("an answer has gone on before its set was loaded")
			}
			return n.save(whole)
		})
	})
	if err := <-answered; err != nil {
		t.Fatal(err)
	}
	l.send(l.to(pod, fresh, true), l.to(pod, known, true))
}

// While a load lasts, the answers with new addresses stay in their queue.
func TestAFullQueueDropsOnlyItsOwnPodsPackets(t *testing.T) {
	t.Parallel()
	l := newDNSLab(t)
	n, resolver, name := l.nodes[0], l.outside.Addresses[0], fmt.Sprintf("%d.ok.test", l.fresh())
	l.load(l.allowing("*.ok.test"))
	l.lookUp(l.ends[1], "udp", resolver, name)
	var flood net.Conn
	l.routed.Must(func() (err error) {
		flood, err = net.Dial("udp", netip.AddrPortFrom(resolver, 53).String())
		return err
	})
	defer flood.Close()
	// A heartbeat is something to write.
	change := ruleset.Change{Learned: []ruleset.Element{nft.HeartbeatElement()}}
	n.Must(func() error {
		return n.snooper.Load(n.compiler.Domains(), &change, func(ruleset.Change) error {
			for sent, dropped := 0, uint64(0); dropped == 0; dropped, _ = snoop.Overflows() {
				for range 500 {
					_, _ = flood.Write(policytest.Query(name, kernel.IPv4))
				}
				if sent += 500; sent > 500_000 {
					return errors.New("the queue has dropped nothing")
				}
			}
			// The flood may have filled the buffer of the resolver's own socket, so this asks its other one.
			_, err := l.ends[1].LookUp("udp", l.outside.Addresses[1], name)
			return err
		})
	})
}

func TestAFloodOfAnswersEvictsOnlyThePodsOwnOldest(t *testing.T) {
	t.Parallel()
	l := newDNSLab(t)
	n, pod, neighbour := l.nodes[0], l.routed, l.ends[1]
	l.load(l.allowing("*.ok.test"))
	oldest, others := l.fresh(), l.fresh()
	l.ask(pod, "%d.ok.test", oldest)
	l.ask(neighbour, "%d.ok.test", others)
	flood := func(format string) {
		for i := range 2 + snoop.MaxEntries/600 {
			l.ask(pod, format, 1000+300*i)
		}
	}
	flood("%d-300.other.test")
	l.send(l.to(pod, oldest, true))
	expect.Equal(t, "the evictions after names that no rule has", n.snooper.Stats().Evictions, 0)
	flood("%d-300.ok.test")
	l.send(l.to(pod, oldest, false), l.to(pod, 1000+300*(1+snoop.MaxEntries/600), true), l.to(neighbour, others, true))
	if stats := n.snooper.Stats(); stats.Evictions == 0 || stats.Entries > snoop.MaxEntries+2 {
		t.Errorf("the node has %+v", stats)
	}
}

func TestOnlyANodeWithDomainsHasTheirRules(t *testing.T) {
	t.Parallel()
	l := newDNSLab(t)
	n := l.nodes[1]
	l.load(l.fixed())
	plain := n.listing()
	expect.Lacks(t, strings.Join(plain, "\n"), "dns_", "queue")

	l.load(l.allowing("*.ok.test"))
	known := l.fresh()
	l.ask(l.bridged, "%d.ok.test", known)
	n.Sh("nft list ruleset >/run/saved")
	if n.snooping.Queue == policy.XTablesQueue {
		// nft lists iptables' target as the statement that this kernel lacks.
		n.Sh(`sed -i '/^[[:space:]]*\(queue\|xt target\) /d' /run/saved`)
	}
	n.Sh("nft flush ruleset; nft -f /run/saved")
	later := l.fresh()
	l.send(l.to(l.bridged, known, true), l.to(l.bridged, later, false))

	n.restart()
	l.load(l.allowing("*.ok.test"))
	l.ask(l.bridged, "%d.ok.test", later)
	l.send(l.to(l.bridged, known, true), l.to(l.bridged, later, true))
	l.load(l.fixed())
	expect.Equal(t, "the tables once no rule has a domain", n.listing(), plain)
}
