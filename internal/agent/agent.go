// Package agent is cleatd. It is a few jobs, each a loop that notices wake and a
// timer backs up. It needs no state that the cluster, the ledger and the kernel
// lack, so it can stop and start under traffic.
package agent

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log/slog"
	"os"
	"os/signal"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
	"k8s.io/klog/v2"

	"github.com/cleatnet/cleat/internal/base/release"
	"github.com/cleatnet/cleat/internal/engine/cniconf"
	"github.com/cleatnet/cleat/internal/ledger"
)

type agent struct {
	examine cniconf.Examiner
	*options
	ledger  *ledger.Ledger
	metrics *metrics
	journal journal
	// jobs is complete before any runs.
	jobs    []*job
	running sync.WaitGroup
	// stop ends the agent, with an error that it exits with.
	stop  context.CancelCauseFunc
	ready atomic.Bool

	duty *duty
	// slot is nil unless the agent runs or removes an overlay.
	slot    *slot
	keeper  *keeper
	renewer *renewer
	// network is nil unless the agent runs the overlay.
	network *network
	// questions is nil unless it has access to Kubernetes, and secondary unless it serves pods with several networks.
	questions *questions
	secondary *secondary
	// enforcer is nil unless it enforces NetworkPolicy.
	enforcer *enforcer
}

// Main runs the agent until it is told to end, and returns the exit code.
func Main(args []string, examine cniconf.Examiner) int {
	o, err := parseOptions(args, os.Stdout)
	switch {
	case errors.Is(err, flag.ErrHelp):
		return 0
	case err != nil:
		fmt.Fprintf(os.Stderr, "cleatd: %v\nSee 'cleatd --help'.\n", err)
		return 2
	case o.version:
		fmt.Println("cleatd version", release.Name())
		return 0
	}
	level := slog.LevelInfo
	if o.verbosity > 0 {
		level = slog.LevelDebug
	}
	slog.SetDefault(slog.New(slog.NewTextHandler(os.Stderr, &slog.HandlerOptions{Level: level})))
	klog.SetSlogLogger(slog.New(slog.NewTextHandler(os.Stderr, nil)))

	signalled, ignore := signal.NotifyContext(context.Background(), unix.SIGTERM, unix.SIGINT)
	defer ignore()
	context.AfterFunc(signalled, ignore) // A second signal ends it at once.
	serve := (&agent{options: o, ledger: ledger.FromEnvironment(), examine: examine}).serve
	if o.once {
		serve = o.answerOnce
	} else if o.preflight {
		serve = o.checkCluster
	}
	if err := serve(signalled); err != nil && (signalled.Err() == nil || o.preflight) {
		fmt.Fprintf(os.Stderr, "cleatd: %v\n", err)
		return 1
	}
	return 0
}

func (a *agent) serve(ctx context.Context) error {
	ctx, a.stop = context.WithCancelCause(ctx)
	defer a.stop(nil)
	if os.Geteuid() != 0 {
		return errors.New("it changes the host's network, so it must run as root")
	}
	a.metrics = newMetrics(a)
	a.duty = newDuty(a)
	a.keeper, a.renewer = newKeeper(a), newRenewer(a.ledger, &a.journal, a.hasOwnDHCP)
	if !a.standalone && !a.uninstall {
		a.network = newNetwork(a)
	}
	a.spareMemory(ctx)
	if a.multiNetwork && !a.uninstall {
		a.secondary = newSecondary(a)
	}
	var removal *job
	if a.uninstall {
		removal = a.add(&job{name: "uninstall", every: time.Second, gates: true})
	}
	if err := a.prepare(); err != nil {
		return err
	}
	if a.network != nil || a.uninstall {
		a.slot = newSlot(a)
		defer a.slot.close()
	}
	defer a.duty.close()
	if err := a.duty.enlist(); err != nil {
		return err
	} else if err := a.network.prepare(); err != nil {
		return err
	}
	// These run whichever agent keeps the host.
	var always sync.WaitGroup
	defer always.Wait()
	defer a.running.Wait()
	defer a.stop(nil)
	if err := a.serveHealth(ctx); err != nil {
		return err
	}
	slog.Info("started", "version", release.Name())
	if a.questions != nil {
		always.Go(func() { a.questions.client.Probe(ctx) })
		always.Go(func() { a.logContact(ctx) })
	}
	if a.network != nil {
		a.startOverlay(ctx, &always)
	} else if a.uninstall && !a.removeOverlay(ctx, removal) {
		return context.Cause(ctx)
	}
	for a.duty.await(ctx) {
		if a.uninstall {
			a.remove(ctx, removal)
		} else if err := a.duty.hold(ctx, a.work); err != nil {
			return err
		}
	}
	return context.Cause(ctx)
}

// startOverlay runs the jobs of the agent's overlay, whichever agent keeps the host.
func (a *agent) startOverlay(ctx context.Context, running *sync.WaitGroup) {
	running.Go(func() { a.run(ctx, a.network.socket) })
	running.Go(func() { a.stop(a.network.run(ctx)) })
	running.Go(func() {
		a.awaitVetting(ctx)
		a.stop(a.keeper.keep(ctx, a.keeper.firewall))
	})
}

// awaitVetting lets nothing change before the configuration has passed, unless the cluster is too slow to tell.
func (a *agent) awaitVetting(ctx context.Context) {
	if a.network == nil {
		return
	}
	select {
	case <-a.network.vetted:
	case <-time.After(3 * time.Second):
	case <-ctx.Done():
	}
}

// work runs the jobs that only one of a host's agents needs to, until ctx ends.
func (a *agent) work(ctx context.Context) error {
	a.running.Go(func() { a.renewer.run(ctx) })
	a.awaitVetting(ctx)
	if a.questions != nil {
		a.running.Go(func() { a.questions.catchUp(ctx) })
	}
	if a.enforcer != nil {
		a.running.Go(func() { a.enforcer.run(ctx) })
	}
	if a.secondary != nil {
		a.running.Go(func() { a.secondary.run(ctx) })
	}
	return a.keeper.run(ctx)
}

// runAll runs jobs until ctx ends.
func (a *agent) runAll(ctx context.Context, jobs ...*job) {
	var running sync.WaitGroup
	for _, j := range jobs {
		if j != nil {
			running.Go(func() { a.run(ctx, j) })
		}
	}
	running.Wait()
}
