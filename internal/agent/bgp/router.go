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
	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cluster/calico/peering"
	"github.com/cleatnet/cleat/internal/engine/migrate"
)

// router is the job's state.
type router struct {
	agent   *agent.Agent
	job     *agent.Job
	repairs agent.Repairs
	inputs  *inputs
	table   kernelTable
	// These say what the next round must do again.
	planStale, tableStale atomic.Bool
	routesStale           bool
	// readsHost says that the plan depends on all of the host's routes.
	readsHost atomic.Bool
	status    atomic.Pointer[status]
	// restarting keeps the node from being ready.
	restarting atomic.Bool
	// started is when the job began, and joined when it first found the node in Calico's network.
	started, joined time.Time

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
}

// pollEvery is how soon the job notices the end of a timer, while one is running.
const pollEvery = 500 * time.Millisecond

// planTimeout is how long a restarted agent waits for the cluster's objects, while the peers' restart time is running.
const planTimeout = 10 * time.Second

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
	r.started = time.Now()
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
	pods := r.table.pods
	damaged, err := r.table.read(func(pod netip.Prefix) bool { return r.plan == nil || r.plan.Kernel.NeedsRoute(pod) })
	if err != nil {
		r.tableStale.Store(true)
		return err
	} else if len(damaged) > 0 {
		r.repairs.Report(len(damaged), fmt.Sprintf("putting back %d routes from BGP that were deleted or changed, such as that to %s",
			len(damaged), damaged[0]))
	}
	r.tableRead = time.Now()
	r.routesStale = true
	if r.readsHost.Load() || !slices.Equal(pods, r.table.pods) {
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
		plan, err = r.inputs.plan(ctx, self, r.table.pods, r.speaker == nil || r.restored, r.viewHost)
		r.readsHost.Store(r.inputs.objects().ReadsHost())
	}
	if err != nil {
		r.planStale.Store(true)
		overdue := time.Since(r.started) > planTimeout && !r.inputs.nodeIsDeleted()
		if r.plan == nil && (!agent.IsWaiting(err) || r.agent.Contact().Lost != "" || overdue) {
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
	r.routesStale = true
	r.agent.Ledger.StoreCache(planCache, plan)
	r.agent.Publish(func(s *agent.Snapshot) { s.ServiceRanges = kernel.Aggregate(slices.Clone(plan.Kernel.Services)) })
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
	} else if r.speaker, err = startSpeaker(r.plan.Speaker, r.resumed, r.job.Wake); err != nil {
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
		r.routesStale = true
	}
	if r.restored && r.speaker == nil {
		return nil
	}
	var changed []netip.Prefix
	var learned map[netip.Prefix][]path
	var err error
	if r.speaker != nil {
		if changed, err = r.speaker.refreshRIB(); err != nil {
			return err
		}
		learned = r.speaker.rib.paths
	}
	chooser := newChooser(r.plan, r.table.host)
	if r.routesStale {
		changed = slices.Concat(
			slices.Collect(maps.Keys(chooser.static)), slices.Collect(maps.Keys(learned)), slices.Collect(maps.Keys(r.table.installed)))
	}
	if r.routesStale = false; len(changed) > 0 {
		err = r.table.write(changed, func(prefix netip.Prefix) []hop { return chooser.routeTo(prefix, learned[prefix]) })
	}
	if err != nil {
		r.tableStale.Store(true)
	}
	// A route that the kernel refuses does not hold this back, since it would refuse BIRD's too.
	if converged && !r.agent.Snapshot().BGPConverged {
		r.agent.Publish(func(s *agent.Snapshot) { s.BGPConverged = true })
	}
	return err
}
