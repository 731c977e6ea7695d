package nft

import (
	"maps"
	"math"
	"net/netip"
	"slices"
	"strconv"
	"time"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/host/firewall/nft/stmt"
	"github.com/cleatnet/cleat/internal/host/firewall/ruleset"
	"github.com/cleatnet/cleat/internal/policy"
)

// Each domain that a rule names has a set of pairs: a pod's address, and an address that the pod was given under that domain.
// The DNS packets of the pods that have such rules go to the agent, which fills the sets.
//
// A transaction for each answer would raise nftables' generation all the time. Every other program then has to start its
// listing again, and kube-proxy's may never end. So the agent sends a control packet on the loopback link, and a rule
// copies that packet's two addresses into the set and drops it.

const (
	// DNSPort is the only port whose answers count.
	DNSPort = 53
	// ControlMark is on every control packet. Only a process with CAP_NET_ADMIN or CAP_NET_RAW on the host can set it.
	ControlMark = 0xc1ea0035
	// HeartbeatTimeout is how long after the agent's last heartbeat DNS packets still wait for it. It is shorter than the 5 s
	// after which most clients ask again.
	HeartbeatTimeout = 4 * time.Second
	// PairTimeout is how long the kernel keeps a pair that no agent removes. Until then, a pod keeps its addresses while the
	// agent is down.
	PairTimeout = 24 * time.Hour
	// FirstQueue is the first of 256 netfilter queues.
	FirstQueue = 0xc100
	// tenantLabel is the conntrack label of a connection whose server, after translation, is a pod outside policy.DNSNamespace.
	// It stands in for a match of the reply's source, which nft cannot list in the form that the library writes. Uplinks have
	// the labels from 1 up.
	tenantLabel = 0
)

// Control is what a control packet asks for. It is the packet's UDP source port.
type Control uint16

// For a pair, the destination port is the domain's number. For a heartbeat, it is DNSPort.
const (
	AddPair Control = 1 + iota
	DeletePair
	Heartbeat
	StopHeartbeat
)

// QueueOf returns the queue for the DNS packets of a pod's address. The pods of a /24 all have their own, so one that floods
// fills nobody else's.
func QueueOf(pod netip.Addr) uint16 { return FirstQueue + uint16(pod.As16()[15]) }

var (
	// HeartbeatSet has DNSPort for as long as an agent reads the queues.
	HeartbeatSet = named("dns_heartbeat")
	// controlMap leads from a domain's number to the chain that changes its sets.
	controlMap = named("dns_domains")
)

func resolversSet(family kernel.Family) ruleset.Name { return named("dns_resolvers" + digit(family)) }

// clusterResolversSet has those resolvers that are the cluster's own.
func clusterResolversSet(family kernel.Family) ruleset.Name {
	return named("dns_cluster_resolvers" + digit(family))
}

// queueMap leads from a pod's address to the chain with its queue.
func queueMap(family kernel.Family) ruleset.Name { return named("dns_pods" + digit(family)) }

func pairSet(domain string, family kernel.Family) ruleset.Name {
	return named("domain" + digit(family) + "_" + hashed(domain))
}

func controlChain(domain string) string { return "domain_" + hashed(domain) }

// Pair returns the element that lets a pod reach an address under a domain.
func Pair(domain string, pod, addr netip.Addr) ruleset.Element {
	return ruleset.Element{Set: pairSet(domain, kernel.FamilyOf(addr)), Key: ruleset.Key(stmt.Concat(pod.AsSlice(), addr.AsSlice()))}
}

// HeartbeatElement returns the element that a heartbeat adds.
func HeartbeatElement() ruleset.Element {
	return ruleset.Element{Set: HeartbeatSet, Key: ruleset.Key(stmt.Port(DNSPort))}
}

// ProbeSnooping finds out how DNS packets can be passed to the agent. accepts reports whether the kernel takes a rule that
// may use a set.
func ProbeSnooping(accepts func(ruleset.Set, stmt.Clause) bool) (s policy.Snooping) {
	set := heartbeatSet()
	for _, kind := range []policy.QueueKind{policy.NativeQueue, policy.XTablesQueue} {
		if s.Queue == policy.NoQueue && !kernel.Queue.Disabled() && accepts(set, toQueue(kind, FirstQueue)) {
			s.Queue = kind
		}
	}
	s.Deletes = !kernel.SetDelete.Disabled() && accepts(set, stmt.Remove(set.Text, stmt.DestinationPort))
	s.Labels = accepts(set, stmt.SetLabel(tenantLabel))
	return s
}

func heartbeatSet() ruleset.Set {
	return ruleset.Set{Name: HeartbeatSet, Key: []string{nftables.TypeInetService.Name}, Timeout: HeartbeatTimeout}
}

func toQueue(kind policy.QueueKind, number uint16) stmt.Clause {
	if kind == policy.XTablesQueue {
		return stmt.XTablesQueue(number)
	}
	return stmt.Queue(number)
}

// controlRules returns the rules by which control packets add a key to a set, and delete it. The drop tells the sender that the
// set was changed.
func controlRules(s policy.Snooping, add, remove Control, match stmt.Clause, set string, key ...stmt.Field) []stmt.Clause {
	asks := func(c Control) stmt.Clause { return rule(match, stmt.SourcePort.Equals(stmt.Port(uint16(c)))) }
	rules := []stmt.Clause{rule(asks(add), stmt.Refresh(set, key...), stmt.Drop)}
	if s.Deletes {
		rules = append(rules, rule(asks(remove), stmt.Remove(set, key...), stmt.Drop))
	}
	return rules
}

// domains returns a match for each domain and family.
func (t translator) domains(peers []policy.Peer, f *fragment) (all []match) {
	for _, peer := range peers {
		for _, domain := range peer.Domains {
			f.uses = append(f.uses, t.domainObject(domain))
			for _, family := range t.families {
				all = append(all, match{family,
					stmt.MemberOf(pairSet(domain, family).Text, stmt.Source(family), stmt.Destination(family))})
			}
		}
	}
	return all
}

func (t translator) domainObject(domain string) *object {
	return &object{name: controlChain(domain), domain: domain, declare: func(change *ruleset.Change) {
		chain := ruleset.Chain{Name: named(controlChain(domain)), Comment: domain[:min(len(domain), 120)]}
		for _, family := range t.families {
			set, address := pairSet(domain, family), addressType(family).Name
			change.AddSets = append(change.AddSets, ruleset.Set{Name: set, Key: []string{address, address}, Timeout: PairTimeout})
			chain.Rules = append(chain.Rules, controlRules(t.snooping, AddPair, DeletePair, stmt.IsFamily(family),
				set.Text, stmt.Source(family), stmt.Destination(family))...)
		}
		change.AddChains = append(change.AddChains, chain)
	}}
}

const snoopingObject = "dns"

// snoopingHooks returns the base chains that queue DNS packets. A node where no pod has a rule with domains does not have them.
func snoopingHooks(settings policy.Settings) *object {
	// Both see the address that the pod has dialled, whether conntrack or IPVS translates it, or nothing does. A question is
	// queued after the source filter and before conntrack, where two that wait side by side would make entries that clash.
	const beforeDefrag, beforeConntrack, afterNAT = -500, -305, 300
	servers := group{Peers: []policy.Peer{{Pods: &policy.Pods{Namespace: policy.DNSNamespace}}}, Needs: policy.Yes}
	serverSets := servers.object("pods", settings.Families)
	return fixedObject(snoopingObject, settings, func(f *fixedRules) {
		f.sets = append(f.sets, heartbeatSet(), ruleset.Set{Name: controlMap, Key: []string{nftables.TypeInetService.Name}, Verdicts: true})
		questions := []stmt.Clause{rule(stmt.NotMemberOf(HeartbeatSet.Text, stmt.DestinationPort), stmt.Accept)}
		answers := []stmt.Clause{rule(stmt.NotMemberOf(HeartbeatSet.Text, stmt.SourcePort), stmt.Accept)}
		var tenants []stmt.Clause
		for _, family := range f.Families {
			resolvers, pods := f.set(resolversSet(family), addressType(family)), queueMap(family)
			f.sets = append(f.sets, ruleset.Set{Name: pods, Key: []string{addressType(family).Name}, Verdicts: true})
			between := func(port, resolver, pod stmt.Field) stmt.Clause {
				return rule(stmt.IsFamily(family), port.Equals(stmt.Port(DNSPort)), stmt.MemberOf(resolvers, resolver),
					stmt.LookUp(pods.Text, unix.NFT_REG_VERDICT, pod))
			}
			questions = append(questions, between(stmt.DestinationPort, stmt.Destination(family), stmt.Source(family)))
			if ofCluster := f.set(clusterResolversSet(family), addressType(family)); f.Snooping.Labels {
				// An answer that a tenant's pod gives in the cluster's name goes by unread.
				tenants = append(tenants, rule(stmt.InState(expr.CtStateBitNEW), stmt.IsFamily(family),
					stmt.MemberOf(podNetworkSet(family).Text, stmt.Destination(family)),
					stmt.NotMemberOf(servers.sets.Of(family).Text, stmt.Destination(family)), stmt.SetLabel(tenantLabel)))
				answers = append(answers,
					rule(stmt.IsFamily(family), stmt.MemberOf(ofCluster, stmt.Source(family)), stmt.HasLabel(tenantLabel), stmt.Accept))
			}
			answers = append(answers, between(stmt.SourcePort, stmt.Source(family), stmt.Destination(family)))
		}
		f.hooked(named("dns_questions"), nftables.ChainHookPrerouting, beforeConntrack, questions...)
		f.hooked(named("dns_answers"), nftables.ChainHookPostrouting, afterNAT, append(tenants, answers...)...)
		f.hooked(named("dns_control"), nftables.ChainHookOutput, beforeDefrag, slices.Concat(
			[]stmt.Clause{
				rule(stmt.Mark.Compare(expr.CmpOpNeq, stmt.Word(ControlMark)), stmt.Accept),
				rule(stmt.OutputLink.Compare(expr.CmpOpNeq, stmt.LinkName("lo")), stmt.Accept),
			},
			controlRules(f.Snooping, Heartbeat, StopHeartbeat, nil, HeartbeatSet.Text, stmt.DestinationPort),
			[]stmt.Clause{stmt.LookUp(controlMap.Text, unix.NFT_REG_VERDICT, stmt.DestinationPort)})...)
	}, serverSets)
}

// snoop adds to a placement what passes the pod's DNS packets to the agent.
func (c *Compiler) snoop(addr netip.Addr, p *placement) {
	p.snooped = true
	if kind := c.settings.Snooping.Queue; kind != policy.NoQueue {
		number := QueueOf(addr)
		chain := chainObject("dns_queue_"+strconv.Itoa(int(number)), "", []stmt.Clause{toQueue(kind, number)}, nil)
		p.uses = append(p.uses, snoopingHooks(c.settings), chain)
		p.elements = append(p.elements,
			ruleset.Element{Set: queueMap(kernel.FamilyOf(addr)), Key: ruleset.Key(addr.AsSlice()), Chain: chain.name})
	}
}

// Domains is what the agent must know to fill the sets of a compilation. Nobody changes it.
type Domains struct {
	// Numbers has the domains that have sets, each with the number by which control packets name it.
	Numbers map[string]uint16
	// Owners has the addresses of this node's pods, each with its policy.Cluster.Owner.
	Owners map[netip.Addr]string
	// Snooped has the addresses of those pods that have a rule with domains.
	Snooped []netip.Addr
	// Queued says that the tables queue those pods' DNS packets, and so have HeartbeatSet.
	Queued bool

	families  []kernel.Family
	resolvers []policy.Resolver
}

// Domains describes the last compilation.
func (c *Compiler) Domains() Domains { return c.domains }

// PairSets returns the sets of all the domains.
func (d Domains) PairSets() (sets []ruleset.Name) {
	for domain := range d.Numbers {
		for _, family := range d.families {
			sets = append(sets, pairSet(domain, family))
		}
	}
	return sets
}

// updateDomains numbers the domains, and updates the sets that say whose answers count.
func (c *Compiler) updateDomains(cluster *policy.Cluster, change *ruleset.Change) {
	old, now := c.domains, Domains{Owners: make(map[netip.Addr]string, len(c.holders.here)), families: c.settings.Families}
	for addr := range c.holders.here {
		if now.Owners[addr] = cluster.Owner(addr); c.placed[addr].snooped {
			now.Snooped = append(now.Snooped, addr)
		}
	}
	now.Queued, now.Numbers, now.resolvers = c.objects.byName[snoopingObject] != nil, map[string]uint16{}, cluster.Resolvers()
	for i, domain := range slices.Sorted(maps.Keys(c.objects.domains)) {
		// Zero leads to no chain, so the pairs of any more domains take a transaction.
		if now.Numbers[domain] = 0; i < math.MaxUint16 {
			now.Numbers[domain] = uint16(1 + i)
		}
	}
	c.domains = now
	if old.Queued != now.Queued || !maps.Equal(old.Numbers, now.Numbers) || !slices.Equal(old.resolvers, now.resolvers) {
		add, remove := kernel.Difference(old.elements(), now.elements())
		change.AddElements, change.RemoveElements = append(change.AddElements, add...), append(change.RemoveElements, remove...)
	}
}

func (d Domains) elements() (all []ruleset.Element) {
	if !d.Queued {
		return nil
	}
	for domain, number := range d.Numbers {
		if number != 0 {
			all = append(all, ruleset.Element{Set: controlMap, Key: ruleset.Key(stmt.Port(number)), Chain: controlChain(domain)})
		}
	}
	for _, resolver := range d.resolvers {
		if family := kernel.FamilyOf(resolver.Address); slices.Contains(d.families, family) {
			key := ruleset.Key(resolver.Address.AsSlice())
			if all = append(all, ruleset.Element{Set: resolversSet(family), Key: key}); resolver.OfCluster {
				all = append(all, ruleset.Element{Set: clusterResolversSet(family), Key: key})
			}
		}
	}
	return all
}
