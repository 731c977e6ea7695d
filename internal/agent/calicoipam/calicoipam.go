// Package calicoipam gives the node's pods and tunnels their addresses from Calico's pools. It does the address management
// of Calico's plugin, of calico-node and of calico-kube-controllers.
package calicoipam

import (
	"context"
	"fmt"
	"maps"
	"net/netip"
	"strings"
	"sync"
	"time"

	"github.com/cleatnet/cleat/internal/agent"
	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cluster/calico"
	"github.com/cleatnet/cleat/internal/cluster/calico/ipam"
	"github.com/cleatnet/cleat/internal/cluster/kube"
	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/engine/migrate"
)

type feature struct {
	firstPools firstPools
	grace      time.Duration

	agent        *agent.Agent
	kubernetes   *agent.Kubernetes
	configs      calico.Collection[ipam.Config]
	reservations calico.Collection[ipam.Reservation]
	allocator    *ipam.Allocator

	poolJob, tunnelJob, repairJob, reclaimJob *agent.Job
}

// New returns the feature.
func New() agent.Feature { return new(feature) }

func (f *feature) Flags(flags *agent.Flags) {
	f.firstPools.declare(flags)
	flags.DurationVar(&f.grace, "calico-reclaim", 5*time.Minute,
		"how long an address, a block or a deleted node's share of Calico's pools stays unused before it is freed")
	flags.Check(func() error { return agent.Within("--calico-reclaim", f.grace, 100*time.Millisecond, 24*time.Hour) })
}

func (f *feature) Setup(a *agent.Agent) (err error) {
	if !a.Options.JoinsCalico() {
		return nil
	} else if f.kubernetes, err = a.Kubernetes(); err != nil {
		return err
	}
	f.agent = a
	f.configs.Resource, f.reservations.Resource, f.reservations.Optional = "ipamconfigs", "ipreservations", true
	f.allocator = ipam.New(ipam.Settings{
		API: f.kubernetes.Client, Host: host{a.Ledger}, Node: f.kubernetes.NodeName, View: f.view, Now: time.Now, Grace: f.grace,
	})
	a.Handle(agentapi.Assign, whenListed(f, f.assign))
	a.Handle(agentapi.ListAssignments, whenListed(f, f.allocator.Assignments))
	a.Handle(agentapi.GetNamespace, whenListed(f, f.namespace))
	a.Handle(agentapi.Release, whenListed(f, f.release))
	f.addJobs()
	f.reportUsage()
	a.AddTask(agent.Task{Run: f.follow, OnStandby: true, BeforeValidation: true})
	a.AddTask(agent.Task{Run: f.run})
	return nil
}

func (f *feature) addJobs() {
	const debounce = 20 * time.Millisecond
	a, shared := f.agent, f.kubernetes.Calico
	if len(f.firstPools.cidrs) > 0 {
		f.poolJob = a.AddJob(&agent.Job{Name: "first-pool", Round: f.createFirstPools, Every: time.Hour})
	}
	f.tunnelJob = a.AddJob(&agent.Job{
		Name: "tunnel-addresses", Round: f.keepTunnelAddresses, Every: agent.CompareEvery, Debounce: debounce,
	})
	f.repairJob = a.AddJob(&agent.Job{Name: "blocks", Round: f.allocator.Repair, Every: agent.CompareEvery, Debounce: debounce})
	f.reclaimJob = a.AddJob(&agent.Job{Name: "unused-addresses", Round: f.allocator.Reclaim, Every: min(f.grace/4, 2*time.Minute)})
	for _, register := range []func(func()){shared.Pools.OnChange, shared.Blocks.OnChange, shared.Affinities.OnChange} {
		register(f.repairJob.Wake)
	}
	shared.Pools.OnChange(f.tunnelJob.Wake)
	shared.Blocks.OnChange(f.tunnelJob.Wake)
	a.OnChange(func(before, now *agent.Snapshot) {
		if now.Calico != before.Calico {
			f.tunnelJob.Wake()
		}
	})
}

func (f *feature) follow(ctx context.Context) error {
	var running sync.WaitGroup
	running.Go(func() { f.configs.Follow(ctx, f.kubernetes.Client) })
	f.reservations.Follow(ctx, f.kubernetes.Client)
	running.Wait()
	return nil
}

// run changes nothing while calico-node is on the host.
func (f *feature) run(ctx context.Context) error {
	if f.awaitLists(ctx) == nil && await(ctx, 500*time.Millisecond, func() bool {
		return f.agent.Snapshot().Calico != nil || !migrate.CalicoNodeRuns()
	}) {
		agent.RunJobs(ctx, f.poolJob, f.tunnelJob, f.repairJob, f.reclaimJob)
	}
	return nil
}

// await returns false if ctx ends first.
func await(ctx context.Context, every time.Duration, done func() bool) bool {
	for !done() {
		select {
		case <-ctx.Done():
			return false
		case <-time.After(every):
		}
	}
	return true
}

func (f *feature) awaitLists(ctx context.Context) error {
	listed := func() bool { return f.configs.Listed() && f.reservations.Listed() && f.kubernetes.Calico.Listed() }
	if await(ctx, 10*time.Millisecond, listed) {
		return nil
	}
	return cni.TryAgainLater.Errorf("cleatd has yet to read Calico's pools, blocks, reservations and IPAMConfig; see `cleat doctor`")
}

// whenListed returns the handler of a plugin's request that needs the view.
func whenListed[T, R any](f *feature, handle func(context.Context, T) (R, error)) agent.Handler {
	return agent.WithBody(func(ctx context.Context, body T) (result R, err error) {
		if err = f.awaitLists(ctx); err == nil {
			result, err = handle(ctx, body)
		}
		return result, kube.ForPlugin(err)
	})
}

// release goes on for a while after DEL has stopped waiting, since nothing would ask again for a pod with no record.
func (f *feature) release(ctx context.Context, request agentapi.ReleaseRequest) (none struct{}, _ error) {
	done := make(chan error, 1)
	go func() {
		longer, cancel := context.WithTimeout(context.WithoutCancel(ctx), agent.CallTimeout)
		defer cancel()
		done <- f.allocator.Release(longer, request)
	}()
	select {
	case err := <-done:
		return none, err
	case <-ctx.Done():
		return none, ctx.Err()
	}
}

// assign keeps a new pod waiting while Felix's rules would cut it off.
func (f *feature) assign(ctx context.Context, request agentapi.AssignRequest) ([]netip.Addr, error) {
	if !await(ctx, 10*time.Millisecond, func() bool { return !f.agent.Snapshot().FelixRemains }) {
		return nil, cni.TryAgainLater.Errorf("cleatd has yet to remove Felix's rules, which would cut the pod off; see `cleat doctor`")
	}
	return f.allocator.Assign(ctx, request)
}

func (f *feature) view() ipam.View {
	shared := f.kubernetes.Calico
	config, _ := f.configs.Get("default")
	view := ipam.View{
		Pools: shared.Pools.All(), Blocks: shared.Blocks.All(), Affinities: shared.Affinities.All(), Nodes: shared.Nodes(),
		Config: config.Spec,
	}
	for _, reservation := range f.reservations.All() {
		view.Reserved = append(view.Reserved, reservation.Spec...)
	}
	view.Reserved = kernel.Aggregate(view.Reserved)
	return view
}

// keepTunnelAddresses is a round of the job tunnel-addresses. A node that has not joined the network needs none.
func (f *feature) keepTunnelAddresses(ctx context.Context) error {
	if f.agent.Snapshot().Calico == nil {
		return nil
	}
	return f.allocator.KeepTunnelAddresses(ctx)
}

// namespace asks the server, since a namespace and its first pods are often created together.
func (f *feature) namespace(ctx context.Context, name string) (map[string]string, error) {
	var found struct {
		Metadata struct{ Annotations map[string]string }
	}
	if err := f.kubernetes.Client.Get(ctx, kube.Path("api/v1", "", "namespaces", name), &found); err != nil {
		return nil, fmt.Errorf("read the namespace %s: %w", name, err)
	}
	maps.DeleteFunc(found.Metadata.Annotations, func(key, _ string) bool { return !strings.HasPrefix(key, "cni.projectcalico.org/") })
	return found.Metadata.Annotations, nil
}
