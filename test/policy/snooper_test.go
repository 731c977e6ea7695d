package policy

import (
	"context"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/net/dns/dnsmessage"

	"github.com/cleatnet/cleat/internal/agent/netpol/snoop"
	"github.com/cleatnet/cleat/internal/host/firewall/ruleset"
	"github.com/cleatnet/cleat/internal/ledger"
	"github.com/cleatnet/cleat/internal/policy"
	"github.com/cleatnet/cleat/internal/policy/nft"
	"github.com/cleatnet/cleat/internal/testkit/policytest"
)

// snooper is the part of an agent that reads a node's DNS answers.
type snooper struct {
	*snoop.Snooper
	// mu keeps a test's loads apart from those that the snooper asks for.
	mu   sync.Mutex
	sets nft.Domains
	stop func()
}

// snoop has the nodes trust some resolvers, and lets random policies have domain names.
func (l *lab) snoop(resolvers ...netip.Addr) {
	l.trust(false, resolvers)
	for _, n := range l.nodes {
		n.Must(func() error { n.snooping = nft.ProbeSnooping(n.tables.Accepts); return nil })
		// Each node's judge is asked about the other's pods too.
		n.cluster.SetLookups(func(pod, addr netip.Addr) []policy.Lookup {
			return slices.Concat(l.nodes[0].snooper.Lookups(pod, addr), l.nodes[1].snooper.Lookups(pod, addr))
		})
		n.startSnooper(l.TempDir())
		l.Cleanup(func() { n.snooper.stop() })
	}
}

func (l *lab) trust(ofCluster bool, addresses []netip.Addr) {
	var resolvers []policy.Resolver
	for _, addr := range addresses {
		resolvers = append(resolvers, policy.Resolver{Address: addr, OfCluster: ofCluster})
	}
	for _, n := range l.nodes {
		n.cluster.SetResolvers(resolvers)
	}
}

// startSnooper is a new agent's start.
func (n *node) startSnooper(dir string) {
	ctx, cancel := context.WithCancel(context.Background())
	woken := make(chan struct{}, 1)
	s := &snooper{Snooper: &snoop.Snooper{Dir: dir, Wake: func() {
		select {
		case woken <- struct{}{}:
		default:
		}
	}}}
	var running sync.WaitGroup
	running.Go(func() { s.Run(ctx) })
	running.Go(func() {
		for {
			select {
			case <-ctx.Done():
				return
			case <-woken:
				s.mu.Lock()
				_ = n.Do(func() error { return s.Load(s.sets, new(ruleset.Change), n.save) }) // The probes show a failure.
				s.mu.Unlock()
			}
		}
	})
	s.stop = func() { cancel(); running.Wait() }
	n.snooper = s
	n.restart()
}

func (n *node) restartSnooper() {
	n.snooper.stop()
	n.startSnooper(n.snooper.Dir)
}

func (n *node) save(change ruleset.Change) error {
	return n.tables.Save(ledger.FromEnvironment(), change)
}

// write is save through the node's snooper, if it has one.
func (n *node) write(change ruleset.Change) error {
	s := n.snooper
	if s == nil {
		return n.save(change)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.sets = n.compiler.Domains()
	return s.Load(s.sets, &change, n.save)
}

// allowing returns the lab's pods, which may reach port 53 and some domains.
func (l *lab) allowing(domains ...string) policytest.World {
	world := l.fixed()
	world.ClusterPolicies = []*policytest.ClusterPolicy{policytest.AllowDomains("names", domains...)}
	return world
}

func (l *lab) lookUp(pod policytest.End, protocol string, resolver netip.Addr, name string) []netip.Addr {
	l.Helper()
	addresses, err := pod.LookUp(protocol, resolver, name)
	if err != nil {
		l.Fatal(err)
	}
	return addresses
}

func recordsOf(name string, ttl time.Duration, addresses ...netip.Addr) (all []dnsmessage.Resource) {
	for _, addr := range addresses {
		all = append(all, policytest.AddressRecord(name, addr, uint32(ttl.Seconds())))
	}
	return all
}

// withRandomNames runs a resolver that gives each of the dice's names the addresses of some ends.
func (l *lab) withRandomNames() {
	l.snoop(l.outside.Addresses...)
	ends := slices.Concat([]policytest.End{l.outside, l.nodes[0].end, l.nodes[1].end}, l.ends)
	policytest.Zone(func(name string) []dnsmessage.Resource {
		i := slices.Index(policytest.Names, strings.ToLower(name))
		return recordsOf(name, time.Hour, slices.Concat(ends[i%len(ends)].Addresses, ends[(2*i+3)%len(ends)].Addresses)...)
	}).Serve(l, l.outside)
	l.lookups = []policytest.Lookup{}
}

// lookUpAtRandom has each pod ask for one more name, under a policy that allows none of them.
func (l *lab) lookUpAtRandom(seed uint64) {
	dice := policytest.NewDice(seed)
	l.load(l.allowing("other.test"))
	for _, pod := range l.ends {
		name := policytest.Pick(dice, policytest.Names...)
		given := l.lookUp(pod, policytest.Pick(dice, "udp", "tcp"), policytest.Pick(dice, l.outside.Addresses...),
			policytest.Pick(dice, name, strings.ToUpper(name)))
		l.lookups = append(l.lookups, policytest.Lookup{Pod: pod.Addresses, Name: name, Given: given})
	}
}
