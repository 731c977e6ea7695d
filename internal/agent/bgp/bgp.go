// Package bgp is the agent's feature that speaks BGP in calico-node's place, with GoBGP. It has the sessions and advertises the
// routes that package peering plans, and writes the routes that it learns to the kernel.
//
// The agent never closes its sessions when it exits. To the peers that is a graceful restart, so they keep its routes.
package bgp

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"net/netip"
	"reflect"
	"slices"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/agent"
	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cluster/calico/peering"
	"github.com/cleatnet/cleat/internal/engine/migrate"
	"github.com/cleatnet/cleat/internal/host/link"
)

type feature struct{}

// New returns the feature.
func New() agent.Feature { return feature{} }

func (feature) Flags(*agent.Flags) {}

func (feature) Setup(a *agent.Agent) error {
	if !a.Options.JoinsCalico() {
		return nil
	}
	kubernetes, err := a.Kubernetes()
	if err != nil {
		return err
	}
	r := &router{agent: a}
	r.job = a.AddJob(&agent.Job{Name: "bgp", Round: r.round, Every: agent.CompareEvery, Debounce: 10 * time.Millisecond})
	r.repairs = a.Repairs("bgp")
	r.inputs = newInputs(kubernetes, a.Options.BGPSecretNamespace, r.waker(&r.planStale))
	a.OnChange(func(before, now *agent.Snapshot) {
		if now.Calico != before.Calico {
			r.waker(&r.planStale)()
		}
	})
	a.Handle(agentapi.ListSessions, func(context.Context, agentapi.Request) (any, error) { return r.status.Load().sessions(), nil })
	a.OnStatus(func(status *agentapi.Status) {
		if status.Troubles = append(status.Troubles, r.status.Load().troubles()...); r.restarting.Load() {
			line := "bgp: waiting for the sessions' graceful restart to end"
			status.Unready, status.Consequences = append(status.Unready, line), append(status.Consequences, line)
		}
	})
	a.OnScrape(r.collect, sessionGauge, routesGauge)
	a.OnStart(func() (err error) {
		// This runs before any feature can add a route, and after the overlay has got its slot.
		r.table.protocol = link.ProtocolOf(a.Snapshot().Overlay.Slot)
		r.resumed, err = hasFormerRoutes(r.table.protocol)
		r.restarting.Store(r.resumed)
		return err
	})
	// Sessions must outlast a time on standby, like the routes between nodes.
	a.AddTask(agent.Task{Run: r.inputs.follow, OnStandby: true, BeforeValidation: true})
	a.AddTask(agent.Task{Run: r.run, OnStandby: true})
	return nil
}

// router is the job's state.
type router struct {
	agent   *agent.Agent
	job     *agent.Job
	repairs agent.Repairs
	inputs  *inputs
	table   kernelTable
	// These say what the next round must do again.
	planStale, tableStale, learnedStale atomic.Bool
	// readsHost says that the plan depends on all of the host's routes.
	readsHost atomic.Bool
	status    atomic.Pointer[status]
	// restarting keeps the node from being ready. joined is when the job first found the node in Calico's network.
	restarting atomic.Bool
	joined     time.Time

	// plan is nil while the node takes no part in BGP. restored says that it is the last agent's.
	plan     *peering.Plan
	restored bool
	// speaker is nil while the plan has no sessions.
	speaker *speaker
	// resumed says that an earlier speaker has run since the host's boot.
	resumed bool
	// staleUntil is when the inherited routes go at the latest. It is zero once they have gone.
	staleUntil time.Time
	tableRead  time.Time
	// learned counts each peer's paths.
	learned map[netip.Addr]int
}

// pollEvery is how soon the job notices the end of a timer, while one is running.
const pollEvery = 500 * time.Millisecond

// planCache names the saved plan, with which an agent resumes its sessions while the API server is away.
const planCache = "bgp"

func (r *router) waker(stale *atomic.Bool) func() {
	return func() {
		stale.Store(true)
		r.job.Wake()
	}
}

func (r *router) run(ctx context.Context) error {
	if err := kernel.Watch(ctx, unix.NETLINK_ROUTE, eventGroups, func(event kernel.Event) {
		if now := r.status.Load(); now != nil && r.table.concerns(event, now.plan.Kernel, r.readsHost.Load()) {
			r.waker(&r.tableStale)()
		}
	}); err != nil {
		return err
	}
	return r.job.Run(ctx)
}

func (r *router) round(ctx context.Context) error {
	r.job.Every = agent.CompareEvery
	defer r.endRestart()
	if r.tableStale.Swap(false) || time.Since(r.tableRead) >= agent.CompareEvery {
		if err := r.readTable(); err != nil {
			return err
		}
	}
	planErr := r.updatePlan(ctx)
	if r.plan == nil {
		return planErr
	}
	if r.status.Load() == nil {
		// Events have been ignored so far.
		r.publishStatus()
		if err := r.readTable(); err != nil {
			return err
		}
	}
	defer r.publishStatus()
	if err := r.startOrStopSpeaker(); err != nil {
		return err
	}
	var err error
	if r.speaker != nil {
		if err = r.speaker.converge(ctx, r.plan); r.speaker.deferring {
			r.job.Every = pollEvery
		}
	}
	return errors.Join(planErr, err, r.writeRoutes())
}

// endRestart lets the node be ready, and so a rolling upgrade go on to the next. A node that passes on routes does not wait for
// a peer that is restarting too, and its other peers would then drop that one's routes for a moment.
func (r *router) endRestart() {
	if !r.restarting.Load() || r.agent.Snapshot().Calico == nil {
		return
	} else if r.joined.IsZero() {
		r.joined = time.Now()
	}
	var started []peering.Session
	if r.plan != nil && r.plan.Relayed {
		started = slices.DeleteFunc(slices.Clone(r.plan.Sessions), func(one peering.Session) bool { return one.Fault != "" })
	}
	done := r.plan != nil && (len(started) == 0 || r.speaker != nil && r.speaker.monitor.hasHeardFrom(started) && !r.speaker.deferring)
	if done || time.Since(r.joined) > transitDeferral*time.Second {
		r.restarting.Store(false)
	}
	r.job.Every = pollEvery
}

func (r *router) readTable() error {
	damaged, err := r.table.read()
	if err != nil {
		r.tableStale.Store(true)
		return err
	} else if len(damaged) > 0 {
		r.repairs.Report(len(damaged), fmt.Sprintf("putting back %d routes from BGP that were deleted or changed, such as that to %s",
			len(damaged), damaged[0]))
	}
	r.tableRead = time.Now()
	r.learnedStale.Store(true)
	if r.readsHost.Load() {
		r.planStale.Store(true)
	}
	return nil
}

// updatePlan keeps the last plan if it cannot make a new one.
func (r *router) updatePlan(ctx context.Context) error {
	if !r.planStale.Swap(false) && r.plan != nil && !r.restored {
		return nil
	}
	plan, err := (*peering.Plan)(nil), error(agent.Blocked("this node to join Calico's network"))
	if self := r.agent.Snapshot().Calico; self != nil {
		plan, err = r.inputs.plan(ctx, self, r.speaker == nil || r.restored, r.viewHost)
		r.readsHost.Store(r.inputs.objects().ReadsHost())
	}
	if err != nil {
		r.planStale.Store(true)
		if r.plan == nil && (!agent.IsWaiting(err) || r.agent.Contact().Lost != "") {
			r.restorePlan()
		}
		return err
	} else if !r.restored && reflect.DeepEqual(plan, r.plan) {
		return nil
	}
	for _, problem := range plan.Problems {
		if r.plan == nil || !slices.Contains(r.plan.Problems, problem) {
			slog.Warn(problem)
		}
	}
	r.plan, r.restored = plan, false
	r.learnedStale.Store(true)
	r.agent.Ledger.StoreCache(planCache, plan)
	return nil
}

// viewHost reads the table again if changes to pods' routes have been ignored so far.
func (r *router) viewHost() (peering.Host, error) {
	if !r.readsHost.Swap(true) {
		if err := r.readTable(); err != nil {
			return peering.Host{}, err
		}
	}
	return r.table.view()
}

// restorePlan takes up the last agent's plan, so that the peers do not drop the node's routes after their restart time.
func (r *router) restorePlan() {
	saved := new(peering.Plan)
	if r.agent.Snapshot().Previous != nil && r.agent.Ledger.LoadCache(planCache, saved) && !migrate.CalicoNodeRuns() {
		slog.Warn("resuming the last agent's BGP sessions until the cluster's objects can be read")
		r.plan, r.restored = saved, true
	}
}

func (r *router) startOrStopSpeaker() (err error) {
	inUse := len(r.plan.Sessions) > 0
	if r.speaker != nil && (!inUse || r.speaker.settings != r.plan.Speaker) {
		r.speaker.stop(inUse)
		r.speaker, r.resumed = nil, inUse
	}
	if r.speaker != nil || !inUse {
		return nil
	} else if r.speaker, err = startSpeaker(r.plan.Speaker, r.resumed, r.job.Wake, r.waker(&r.learnedStale)); err != nil {
		return err
	}
	r.table.inherit()
	longest := slices.MaxFunc(r.plan.Sessions, func(a, b peering.Session) int { return int(a.RestartTime) - int(b.RestartTime) })
	r.staleUntil = time.Now().Add(time.Duration(longest.RestartTime) * time.Second)
	return nil
}

// hasConverged reports whether the speaker has all the routes that it will get. It must be asked before those are listed.
func (r *router) hasConverged() bool {
	return !r.restored &&
		(r.speaker == nil || !time.Now().Before(r.staleUntil) || r.speaker.monitor.hasHeardFrom(r.plan.Sessions))
}

func (r *router) writeRoutes() error {
	converged := r.hasConverged()
	if !converged {
		r.job.Every = pollEvery
	} else if !r.staleUntil.IsZero() || r.table.inherited != nil {
		r.staleUntil, r.table.inherited = time.Time{}, nil
		r.learnedStale.Store(true)
	}
	if r.restored && r.speaker == nil || !r.learnedStale.Swap(false) {
		return nil
	}
	chooser := newChooser(r.plan, r.table.host)
	wanted, learned := maps.Clone(chooser.static), map[netip.Addr]int{}
	if r.speaker != nil {
		if err := r.speaker.eachLearned(func(prefix netip.Prefix, paths []path) {
			for _, p := range paths {
				learned[p.peer]++
			}
			if !chooser.wants(prefix) {
				return
			} else if hops := chooser.choose(prefix, paths); len(hops) > 0 {
				wanted[prefix] = hops
			}
		}); err != nil {
			r.learnedStale.Store(true)
			return err
		}
	}
	r.learned = learned
	err := r.table.write(wanted)
	if err != nil {
		r.tableStale.Store(true)
	}
	// A route that the kernel refuses does not hold this back, since it would refuse BIRD's too.
	if converged && !r.agent.Snapshot().BGPConverged {
		r.agent.Publish(func(s *agent.Snapshot) { s.BGPConverged = true })
	}
	return err
}
