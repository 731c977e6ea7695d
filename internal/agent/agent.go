// Package agent runs cleatd's features, and knows none of them by name. It parses the flags, elects the host's active
// agent, runs the jobs, and serves the socket and the health endpoints.
//
// The agent keeps no state that the cluster, the ledger and the kernel lack, so it can stop and start under traffic.
package agent

import (
	"context"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/base/release"
	"github.com/cleatnet/cleat/internal/ledger"
)

// Feature is one thing that the agent does. Features never import each other: they share only the Snapshot.
type Feature interface {
	// Flags declares the feature's flags, and the checks of their values.
	Flags(*Flags)
	// Setup registers the feature's jobs, tasks, socket calls and metrics. It is called even if the flags leave the
	// feature off. It must not change the host, since another feature may still refuse its configuration.
	Setup(*Agent) error
}

// Agent is what a feature registers with. The methods that register something may be called only during Setup.
type Agent struct {
	Options *Options
	Ledger  *ledger.Ledger
	// Events copies the ledger's events to the agent's log.
	Events EventLog

	features []Feature
	flags    *Flags
	stop     context.CancelCauseFunc

	// These are complete before anything runs, so they need no lock.
	jobs       []*Job
	tasks      []Task
	handlers   map[agentapi.Op]Handler
	onStart    []func() error
	onStop     []func()
	onStatus   []func(*agentapi.Status)
	onRanges   []func() ([]agentapi.Range, error)
	onChange   []func(before, now *Snapshot)
	mainLoop   func(context.Context) error
	kubernetes *Kubernetes
	metrics    *metrics
	election   *election

	publishing sync.Mutex
	snapshot   atomic.Pointer[Snapshot]
	// validated is closed once Snapshot.Validating is false.
	validated chan struct{}
	nftables  sharedWatch
}

// Task is a goroutine of a feature. By default it runs only while this agent is the host's active one,
// and only after the configuration has been validated.
type Task struct {
	// Run works until its context ends. It is called again if the agent becomes active again. An error stops the agent.
	Run func(context.Context) error
	// OnStandby has it run for the agent's whole life, even while another agent is the active one.
	OnStandby bool
	// BeforeValidation has it start without waiting for Snapshot.Validating to become false.
	BeforeValidation bool
}

// AddTask registers a task.
func (a *Agent) AddTask(task Task) { a.tasks = append(a.tasks, task) }

// OnStart registers a step that runs after every feature's Setup and before any task. It is the place to take locks.
func (a *Agent) OnStart(step func() error) { a.onStart = append(a.onStart, step) }

// OnStop registers a step that runs after every task has returned, or after a failed start.
func (a *Agent) OnStop(step func()) { a.onStop = append(a.onStop, step) }

// ReplaceMainLoop has the agent call loop in place of serving the host. The loop can use AwaitActive and RunActiveTasks.
func (a *Agent) ReplaceMainLoop(loop func(context.Context) error) { a.mainLoop = loop }

// Stop ends the agent, and makes Serve return err.
func (a *Agent) Stop(err error) { a.stop(err) }

// Serve runs the features until ctx ends or one of them stops the agent, and returns the cause.
func (a *Agent) Serve(ctx context.Context) error {
	ctx, a.stop = context.WithCancelCause(ctx)
	defer a.stop(nil)
	if err := a.setup(); err != nil {
		return err
	}
	for _, step := range a.onStop {
		defer step()
	}
	for _, step := range a.onStart {
		if err := step(); err != nil {
			return err
		}
	}
	defer a.election.close()
	if err := a.election.enter(); err != nil {
		return err
	} else if err := a.serveHealth(ctx); err != nil {
		return err
	}
	slog.Info("started", "version", release.Name())

	var running sync.WaitGroup
	defer running.Wait()
	running.Go(func() { a.runTasks(ctx, true) })
	a.stop(a.mainLoop(ctx))
	return context.Cause(ctx)
}

// setup reads the configuration and lets each feature register. It changes nothing on the host.
func (a *Agent) setup() error {
	a.snapshot.Store(new(Snapshot))
	a.metrics, a.election = newMetrics(a), newElection(a)
	a.mainLoop = a.election.run
	a.handlers = map[agentapi.Op]Handler{
		agentapi.GetStatus:  func(context.Context, agentapi.Request) (any, error) { return a.Status(), nil },
		agentapi.ListRanges: func(context.Context, agentapi.Request) (any, error) { return a.ranges() },
	}
	for _, load := range a.flags.loads {
		if err := load(a); err != nil {
			return err
		}
	}
	if err := a.Options.EnterHost(); err != nil {
		return err
	}
	for _, feature := range a.features {
		if err := feature.Setup(a); err != nil {
			return err
		}
	}
	a.validated = make(chan struct{})
	markValidated := sync.OnceFunc(func() { close(a.validated) })
	a.OnChange(func(_, now *Snapshot) {
		if !now.Validating {
			markValidated()
		}
	})
	if !a.Snapshot().Validating {
		markValidated()
	}
	return nil
}

// RunActiveTasks runs the tasks of the host's active agent until ctx ends and all have returned.
func (a *Agent) RunActiveTasks(ctx context.Context) { a.runTasks(ctx, false) }

func (a *Agent) runTasks(ctx context.Context, onStandby bool) {
	var running sync.WaitGroup
	defer running.Wait()
	for _, task := range a.tasks {
		if task.OnStandby != onStandby {
			continue
		}
		running.Go(func() {
			if !task.BeforeValidation && !a.awaitValidation(ctx) {
				return
			} else if err := task.Run(ctx); err != nil {
				a.Stop(err)
			}
		})
	}
	<-ctx.Done()
}

// validationTimeout keeps a cluster that is slow to answer from delaying the repair of the host for long.
const validationTimeout = 3 * time.Second

// awaitValidation keeps an agent with a bad configuration from changing the host. It returns false if ctx has ended.
func (a *Agent) awaitValidation(ctx context.Context) bool {
	select {
	case <-a.validated:
	case <-time.After(validationTimeout):
	case <-ctx.Done():
	}
	return ctx.Err() == nil
}
