package netpol

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/agent"
	"github.com/cleatnet/cleat/internal/agent/netpol/enforce"
	"github.com/cleatnet/cleat/internal/agent/netpol/snoop"
	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/host/firewall/ruleset"
	"github.com/cleatnet/cleat/internal/policy"
	"github.com/cleatnet/cleat/internal/policy/nft"
)

// dnsOptions are the flags for rules with domain names.
type dnsOptions struct {
	resolvers []netip.Addr
	minTTL    time.Duration
}

// defaultMinTTL is twice as long as Java keeps an address, whatever its TTL.
const defaultMinTTL = time.Minute

func (o *dnsOptions) register(flags *agent.Flags) {
	flags.Func("policy-dns-resolver", "trust the answers of the DNS servers at these `addresses`, besides the cluster's; may repeat",
		func(text string) error {
			for word := range strings.SplitSeq(text, ",") {
				addr, err := netip.ParseAddr(strings.TrimSpace(word))
				if err != nil || addr.Zone() != "" || addr.IsUnspecified() {
					return fmt.Errorf("%.60q is not a server's IP address", word)
				}
				o.resolvers = append(o.resolvers, addr.Unmap())
			}
			return nil
		})
	flags.DurationVar(&o.minTTL, "policy-dns-min-ttl", defaultMinTTL, "the least time for which a DNS answer allows new connections")
	flags.Check(func() error { return agent.Within("--policy-dns-min-ttl", o.minTTL, time.Second, snoop.MaxTTL) })
}

// domains is what the enforcer has for rules with domain names.
type domains struct {
	snooper  snoop.Snooper
	snooping func() policy.Snooping
	// resolversJob finds the trusted resolvers, and lookupsJob forgets old answers.
	resolversJob, lookupsJob *agent.Job
	// clusterDNS has the addresses of the cluster's DNS Service, and listErr is why the list at listed has failed. They belong to
	// resolversJob.
	clusterDNS []netip.Addr
	listErr    error
	listed     time.Time
	// sought says that the resolvers have been looked for, so that a new agent's first load does not leave them out. The
	// enforcer's lock guards it.
	sought bool
}

var (
	dnsPodsGauge    = prometheus.NewDesc("cleat_policy_dns_pods", "Pods that have a rule with domain names.", nil, nil)
	dnsEntriesGauge = prometheus.NewDesc("cleat_policy_dns_entries", "Pairs of a name and an address that are kept for them.", nil, nil)
	dnsAnswers      = prometheus.NewDesc("cleat_policy_dns_answers_total", "DNS answers whose addresses were recorded.", nil, nil)
	dnsEvictions    = prometheus.NewDesc("cleat_policy_dns_evictions_total",
		"Allowed addresses that a pod has lost early, because it had too many.", nil, nil)
	dnsOverflows = prometheus.NewDesc("cleat_policy_dns_overflows_total", "DNS packets that were dropped from a full queue.", nil, nil)
)

func (e *enforcer) setUpDomains() {
	d, a := &e.domains, e.agent
	d.snooper = snoop.Snooper{Dir: e.ledger.PolicyLookups(), MinTTL: cmp.Or(e.mode.DNSMinTTL, defaultMinTTL), Wake: e.rules.Wake}
	d.snooping = sync.OnceValue(func() policy.Snooping { return nft.ProbeSnooping(e.tables.Accepts) })
	d.resolversJob = a.AddJob(&agent.Job{Name: "policy-dns", Round: e.findResolvers, Every: 10 * time.Second})
	d.lookupsJob = a.AddJob(&agent.Job{Name: "policy-lookups", Round: e.forgetLookups, Every: agent.CompareEvery})
	e.cluster.SetLookups(d.snooper.Lookups)
	a.OnScrape(d.collect, dnsPodsGauge, dnsEntriesGauge, dnsAnswers, dnsEvictions, dnsOverflows)
}

func (d *domains) collect(out chan<- prometheus.Metric) {
	stats := d.snooper.Stats()
	overflows, _ := snoop.Overflows() // A kernel with no queues has had none.
	out <- agent.Gauge(dnsPodsGauge, stats.Pods)
	out <- agent.Gauge(dnsEntriesGauge, stats.Entries)
	for series, count := range map[*prometheus.Desc]uint64{dnsAnswers: stats.Answers, dnsEvictions: stats.Evictions, dnsOverflows: overflows} {
		out <- prometheus.MustNewConstMetric(series, prometheus.CounterValue, float64(count))
	}
}

func (d *domains) run(ctx context.Context) {
	// A node-local cache is seen by its addresses. If they cannot be watched, the job's timer finds them.
	_ = kernel.Watch(ctx, unix.NETLINK_ROUTE, []int{unix.RTNLGRP_IPV4_IFADDR, unix.RTNLGRP_IPV6_IFADDR}, func(event kernel.Event) {
		if len(event.Data) < unix.SizeofIfAddrmsg || event.Data[3] != unix.RT_SCOPE_LINK || event.Data[0] == unix.AF_INET {
			d.resolversJob.Wake()
		}
	})
	var running sync.WaitGroup
	defer running.Wait()
	running.Go(func() { d.snooper.Run(ctx) })
	agent.RunJobs(ctx, d.resolversJob, d.lookupsJob)
}

// load writes a compiled change, together with the addresses that its domains have. The caller holds the lock.
func (e *enforcer) load(change *ruleset.Change) error {
	before := e.domains.snooper.Stats().Pods
	err := e.domains.snooper.Load(e.compiler.Domains(), change, func(whole ruleset.Change) error { return e.tables.Save(e.ledger, whole) })
	if (before == 0) != (len(e.compiler.Domains().Snooped) == 0) {
		e.domains.resolversJob.Wake()
	}
	return err
}

// findResolvers is a round of the job policy-dns. Its error says why the rules with domain names do not work. They then allow
// nothing, and all other rules hold, so the node stays ready.
func (e *enforcer) findResolvers(ctx context.Context) error {
	d := &e.domains
	needed := d.snooper.Stats().Pods > 0
	// The Service is found ahead of the first pod that needs it, and looked at again only while some pod does.
	if missing, old := len(d.clusterDNS) == 0, time.Since(d.listed) > time.Minute; missing && old || needed && (missing || old) {
		found, err := e.feed.ClusterDNS(ctx)
		if d.listErr, d.listed = err, time.Now(); err == nil {
			d.clusterDNS = found
		}
	}
	cache, cacheErr := nodeLocalCache()
	addresses := slices.Concat(e.mode.DNSResolvers, d.clusterDNS, cache)
	slices.SortFunc(addresses, netip.Addr.Compare)
	var trusted []policy.Resolver
	for _, addr := range slices.Compact(addresses) {
		trusted = append(trusted, policy.Resolver{Address: addr, OfCluster: !slices.Contains(e.mode.DNSResolvers, addr)})
	}
	e.feed.Update(func(c *policy.Cluster) {
		if cacheErr == nil || !d.sought {
			c.SetResolvers(trusted)
		}
		d.sought = true
	})
	switch err := errors.Join(d.snooper.Err(), cacheErr); {
	case needed && err != nil:
		return fmt.Errorf("a policy's domain names may not work: %w", err)
	case needed && d.listErr != nil && len(d.clusterDNS) == 0:
		return fmt.Errorf("a policy's domain names may not work: %w", d.listErr)
	case needed && len(trusted) == 0:
		return errors.New("a policy's domain names allow nothing, as no Service in kube-system has the label k8s-app=kube-dns; " +
			"name the pods' resolver with --policy-dns-resolver, or the chart's networkPolicy.dns.resolvers")
	}
	return nil
}

// nodeLocalCache returns the addresses of NodeLocal DNSCache, which puts them on a link of its own.
func nodeLocalCache() (all []netip.Addr, _ error) {
	link, err := netlink.LinkByName("nodelocaldns")
	if _, absent := errors.AsType[netlink.LinkNotFoundError](err); absent {
		return nil, nil
	}
	var addresses []netlink.Addr
	if err == nil {
		addresses, err = netlink.AddrList(link, netlink.FAMILY_ALL)
	}
	if err != nil {
		return nil, fmt.Errorf("list the addresses of the node's DNS cache: %w", err)
	}
	for _, address := range addresses {
		if addr := kernel.Addr(address.IP); addr.Is4() || !addr.IsLinkLocalUnicast() {
			all = append(all, addr)
		}
	}
	return all, nil
}

// forgetLookups is a round of the job policy-lookups.
func (e *enforcer) forgetLookups(context.Context) error {
	return e.domains.snooper.Forget(time.Now(), func(visit func(client, server netip.Addr)) error {
		_, err := enforce.Select(func(c enforce.Connection) bool {
			visit(c.From.Address, c.To.Address)
			return false
		})
		return err
	})
}

// nameOf returns the last name under which a flow's client was given its server's address, if there is any.
func (d *domains) nameOf(flow agentapi.Flow) string {
	if lookups := d.snooper.Lookups(flow.From.Address, flow.To.Address); len(lookups) > 0 {
		return lookups[0].Name
	}
	return ""
}
