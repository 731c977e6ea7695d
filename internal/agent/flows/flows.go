// Package flows records the connections of the node's pods, from conntrack's events and the log of denied packets.
//
// It keeps a total for each pair of ends, port and verdict, so a busy pair does not push out a rare one. It also keeps the
// latest single connections, for those who follow them. Its work and its memory are bounded, and it counts what it loses.
package flows

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/cleatnet/cleat/internal/agent"
	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/cluster"
	"github.com/cleatnet/cleat/internal/host/conntrack"
	"github.com/cleatnet/cleat/internal/ledger"
)

// The events are read in rounds. The limits keep a flood of connections from taking more than a small part of a core.
const (
	roundEvery                           = 100 * time.Millisecond
	eventsPerRound, descriptionsPerRound = 4000, 500
)

type feature struct {
	on  bool
	log flowLog

	agent    *agent.Agent
	job      *agent.Job
	names    describer
	recorder recorder
	// informed is set once the pods of connections can be named.
	informed atomic.Bool
}

// New returns the feature.
func New() agent.Feature { return new(feature) }

func (f *feature) Flags(flags *agent.Flags) {
	flags.BoolVar(&f.on, "flows", false, "record the connections of the host's containers, for `cleat flows`")
	flags.StringVar(&f.log.file.Path, "flows-log", "", "also write each connection to this `file`, as a line of JSON; - is the standard output")
	flags.Check(func() error {
		if path := f.log.file.Path; path != "" && !f.on {
			return cluster.Errorf("--flows-log", "it needs --flows")
		} else if path != "" && path != "-" && !filepath.IsAbs(path) {
			return cluster.Errorf("--flows-log", "%.80q is not an absolute path, or -", path)
		}
		return nil
	})
}

var (
	flowsCounter = prometheus.NewDesc("cleat_flows_total", "Connections of the node's pods that were recorded.", []string{"verdict"}, nil)
	lostCounter  = prometheus.NewDesc("cleat_flows_lost_total",
		"Starts and ends of connections, and denied packets, that are missing from the flows.", []string{"reason"}, nil)
)

func (f *feature) Setup(a *agent.Agent) error {
	if !f.on || a.Options.Uninstall {
		for _, op := range []agentapi.Op{agentapi.ListFlows, agentapi.FollowFlows} {
			a.Handle(op, func(context.Context, agentapi.Request) (any, error) {
				return nil, errors.New("cleatd records no flows here; run it with --flows, or set the chart's flows.enabled=true")
			})
		}
		return nil
	}
	hostname, _ := os.Hostname()
	f.agent, f.names.agent, f.names.node = a, a, cmp.Or(os.Getenv("NODE_NAME"), hostname)
	f.names.own = func(netip.Addr) bool { return false }
	f.recorder.describe, f.recorder.buffer = f.names.describe, newBuffer(time.Now())
	if a.Options.JoinsKubernetes() {
		kubernetes, err := a.Kubernetes()
		if err != nil {
			return err
		}
		f.names.node = kubernetes.NodeName
		a.AddTask(agent.Task{Run: func(ctx context.Context) error {
			f.names.services.follow(ctx, kubernetes.Client)
			return nil
		}})
	}
	// The job only reports. Its round ends if the events cannot be read, and is then tried again.
	f.job = a.AddJob(&agent.Job{Name: "flows", Round: f.follow, Every: agent.CompareEvery})
	a.AddTask(agent.Task{Run: f.job.Run})
	if f.log.file.Path != "" {
		f.log.recorder = &f.recorder
		a.AddTask(agent.Task{Run: a.AddJob(&agent.Job{Name: "flows-log", Round: f.log.write, Every: 2 * roundEvery}).Run})
	}
	a.Publish(func(s *agent.Snapshot) { s.OnDrop = f.recorder.addDrop })
	a.AddTask(agent.Task{Run: f.recordOpen})
	a.Handle(agentapi.ListFlows, agent.Limited(1, agent.WithBody(f.list)))
	a.Handle(agentapi.FollowFlows, agent.Limited(16, agent.WithBody(f.next)))
	a.OnScrape(f.collect, flowsCounter, lostCounter)
	return nil
}

// unready says why no flows are being recorded, if so.
func (f *feature) unready() error {
	if policy := f.agent.Snapshot().FlowPolicy; !f.informed.Load() && policy != nil && !policy.Informed() {
		return errors.New("cleatd has yet to read the cluster's pods and policies, so it has no flows; `cleat doctor` says why")
	}
	f.informed.Store(true)
	return f.job.Err()
}

// recordOpen records the connections that are older than the agent. They have no event of their start, and may close before
// anybody asks.
func (f *feature) recordOpen(ctx context.Context) error {
	for ; ctx.Err() == nil; time.Sleep(roundEvery) {
		if f.unready() == nil {
			f.names.refresh()
			_, _ = f.recorder.list(conntrack.Each) // The next request reads the table again, and reports any error.
			break
		}
	}
	return nil
}

// follow reads conntrack's events until ctx ends.
func (f *feature) follow(ctx context.Context) error {
	events, err := conntrack.Listen()
	if err != nil {
		return fmt.Errorf("no flows are recorded: %w", err)
	}
	defer events.Close()
	if value, _ := conntrack.Accounting.Get(); value == "0" {
		f.agent.Ledger.NoteShared(ledger.Shared{Sysctl: conntrack.Accounting})
		if err := conntrack.Accounting.Set("1"); err != nil {
			return fmt.Errorf("have conntrack count bytes: %w", err)
		}
	}
	r := &f.recorder
	r.mu.Lock()
	r.since = time.Now()
	r.mu.Unlock()
	f.job.SetErr(nil)
	for overflows := uint32(0); ctx.Err() == nil && err == nil; {
		if !events.Wait(2 * roundEvery) {
			continue
		} else if f.unready() != nil {
			time.Sleep(roundEvery) // The kernel keeps the events meanwhile, and counts those that it cannot.
			continue
		}
		f.names.refresh()
		now := time.Now()
		r.mu.Lock()
		r.budget = descriptionsPerRound
		err = events.Read(eventsPerRound, func(report conntrack.Report) { r.addReport(report, now) })
		before := overflows
		overflows = events.Overflows()
		r.overflowed += uint64(overflows - before)
		r.mu.Unlock()
		time.Sleep(roundEvery)
	}
	return err
}

// answer returns the records that a request asks for.
func (f *feature) answer(request agentapi.FlowsRequest, records []agentapi.FlowRecord) agentapi.Flows {
	records = slices.DeleteFunc(records, func(record agentapi.FlowRecord) bool { return !request.Matches(&record) })
	for i := 0; i < len(records) && !request.Labels; i++ {
		records[i].FromLabels, records[i].ToLabels = nil, nil
	}
	r := &f.recorder
	r.mu.Lock()
	defer r.mu.Unlock()
	return agentapi.Flows{
		Records: append([]agentapi.FlowRecord{}, records...), Since: r.since.UTC(), Lost: r.overflowed + r.skipped, Unlogged: f.unlogged(),
	}
}

func (f *feature) unlogged() uint64 {
	if policy := f.agent.Snapshot().FlowPolicy; policy != nil {
		return policy.Unlogged()
	}
	return 0
}

func (f *feature) list(ctx context.Context, request agentapi.FlowsRequest) (agentapi.Flows, error) {
	if err := f.unready(); err != nil {
		return agentapi.Flows{}, err
	}
	// An answer is larger than the buffer, and is garbage once it has been sent.
	defer time.AfterFunc(time.Second, agent.LimitPeak())
	f.names.refresh()
	records, err := f.recorder.list(conntrack.Each)
	flows := f.answer(request, records)
	if err != nil || len(request.Proposed) == 0 {
		return flows, err
	} else if policy := f.agent.Snapshot().FlowPolicy; policy != nil {
		return flows, policy.Propose(ctx, request.Proposed, flows.Records)
	}
	return flows, errors.New("cleatd does not follow NetworkPolicy here, so it cannot judge by any; --network-policy --policy-audit makes it")
}

// next answers FollowFlows. It waits for a second at most, and the caller asks again.
func (f *feature) next(ctx context.Context, request agentapi.FlowsRequest) (agentapi.Flows, error) {
	r := &f.recorder
	for deadline := time.Now().Add(time.Second); ; time.Sleep(roundEvery) {
		if err := f.unready(); err != nil {
			return agentapi.Flows{}, err
		}
		r.mu.Lock()
		records, lost := r.eventsAfter(cmp.Or(request.After, r.cursor))
		cursor := r.cursor
		r.mu.Unlock()
		if cursor != request.After || ctx.Err() != nil || time.Now().After(deadline) {
			flows := f.answer(request, records)
			flows.Cursor, flows.Skipped = cursor, lost
			return flows, nil
		}
	}
}

func (f *feature) collect(out chan<- prometheus.Metric) {
	r := &f.recorder
	r.mu.Lock()
	recorded := map[string]uint64{"allowed": r.allowed, "denied": r.denied}
	lost := map[string]uint64{"overflow": r.overflowed, "rate": r.skipped, "unlogged": f.unlogged(), "log": f.log.lost.Load()}
	r.mu.Unlock()
	for counter, values := range map[*prometheus.Desc]map[string]uint64{flowsCounter: recorded, lostCounter: lost} {
		for label, value := range values {
			out <- prometheus.MustNewConstMetric(counter, prometheus.CounterValue, float64(value), label)
		}
	}
}
