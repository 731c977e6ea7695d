package agent

import (
	"context"
	"errors"
	"log/slog"
	"slices"
	"sync"
	"time"

	"github.com/cleatnet/cleat/internal/agent/instance"
	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/ledger"
)

// election decides whether this agent is the host's active one, and keeps its locks and the host's socket in place.
//
// A host may run the package's standalone agent, and one agent for each overlay. Only the active one repairs attachments
// and answers plugins. That is the preferred agent, or else one with access to Kubernetes, or else any with an overlay.
type election struct {
	agent *Agent
	job   *Job
	// rank is the lock that the agent holds for its whole life, so that the others can see it.
	rank   ledger.AgentLock
	locks  *instance.Locks
	socket *Socket
}

// PollEvery is how soon an agent notices another agent, or that its files in the run directory were deleted.
const PollEvery = 500 * time.Millisecond

func newElection(a *Agent) *election {
	e := &election{agent: a, locks: instance.NewLocks(a.Ledger), socket: a.NewSocket(agentapi.SocketPath(a.Ledger.RunDir))}
	// An agent that uninstalls opens no socket, so it must be ready without this job.
	e.job = a.AddJob(&Job{Name: "socket", Every: PollEvery, Required: !a.Options.Uninstall})
	return e
}

// rankOf returns the lock that shows an agent's rank.
func rankOf(o *Options, s *Snapshot) ledger.AgentLock {
	switch {
	case o.Uninstall || s.AnswersPlugins || o.Standalone && o.HostRoot != "":
		return ledger.PreferredAgent
	case s.Overlay == nil:
		return ledger.StandaloneAgent
	case o.Kubernetes:
		return ledger.KubernetesAgent(s.Overlay.Slot)
	default:
		return ledger.OverlayAgent(s.Overlay.Slot)
	}
}

// ranksAbove returns the locks whose holders an agent of this rank yields to.
func ranksAbove(rank ledger.AgentLock) []ledger.AgentLock {
	if rank == ledger.PreferredAgent {
		return nil
	}
	var kubernetes, overlays []ledger.AgentLock
	for slot := range ledger.Slots {
		kubernetes, overlays = append(kubernetes, ledger.KubernetesAgent(slot)), append(overlays, ledger.OverlayAgent(slot))
	}
	switch {
	case slices.Contains(kubernetes, rank):
		return []ledger.AgentLock{ledger.PreferredAgent}
	case slices.Contains(overlays, rank):
		return append(kubernetes, ledger.PreferredAgent)
	default:
		return append(overlays, ledger.PreferredAgent) // An agent on Kubernetes holds its overlay's lock too.
	}
}

// enter sets the agent's rank. It fails if another agent has the same.
func (e *election) enter() error {
	e.rank = rankOf(e.agent.Options, e.agent.Snapshot())
	if e.agent.Options.Uninstall {
		return nil // It may only have to remove one overlay, and then must not displace the active agent.
	}
	return e.holdRank()
}

// holdRank takes the rank's lock, and stops the agent if another has it. The ranks of overlays are held by instance.Slot.
func (e *election) holdRank() error {
	if e.rank != ledger.PreferredAgent && e.rank != ledger.StandaloneAgent {
		return nil
	}
	err := e.locks.Hold(e.rank)
	if errors.Is(err, instance.ErrAnotherAgent) {
		e.agent.Stop(err)
	}
	return err
}

func (e *election) outranked() bool {
	return slices.ContainsFunc(ranksAbove(e.rank), e.agent.Ledger.AgentHolds)
}

// run is the agent's main loop: it stands by or serves the host, in turn, until ctx ends.
func (e *election) run(ctx context.Context) error {
	for e.agent.AwaitActive(ctx) {
		if err := e.serveHost(ctx); err != nil {
			return err
		}
	}
	return nil
}

// AwaitActive waits until the agent is the host's active one. It returns false if ctx ends first.
func (a *Agent) AwaitActive(ctx context.Context) bool {
	e := a.election
	for first := true; ctx.Err() == nil; first = false {
		err := e.holdRank()
		if err == nil && !e.outranked() {
			if err = e.locks.Hold(ledger.ActiveAgent); err == nil {
				return true
			}
		}
		if first && e.rank == ledger.PreferredAgent {
			slog.Info("waiting for another cleatd to hand over this host")
		} else if first {
			slog.Info("standing by, since another cleatd serves this host")
		}
		// An agent that leaves the host to another is ready, or systemd would keep restarting it.
		if errors.Is(err, instance.ErrAnotherAgent) && e.hasEqual() {
			err = nil
		} else if err != nil {
			err = Waiting("the host's lock: " + err.Error())
		}
		e.job.finishRound(0, err)
		select {
		case <-ctx.Done():
		case <-time.After(PollEvery):
		}
	}
	return false
}

// hasEqual reports whether the active agent may be another overlay's, which has no reason to yield to this one.
func (e *election) hasEqual() bool {
	own := e.agent.Snapshot().Overlay
	return own != nil && e.rank != ledger.PreferredAgent && len(instance.OtherSlots(e.agent.Ledger, own.Slot)) > 0
}

// serveHost opens the host's socket and runs the active tasks, until ctx ends or the agent must stand by.
func (e *election) serveHost(ctx context.Context) error {
	ctx, standBy := context.WithCancel(ctx)
	defer standBy()
	defer e.locks.Release(ledger.ActiveAgent)
	if err := e.keepFiles(ctx); err != nil {
		return err
	}
	e.job.Round = func(ctx context.Context) error {
		if e.outranked() {
			standBy()
			return nil
		}
		// If the lock file was deleted, another agent may have been the first to lock the new one.
		err := e.keepFiles(ctx)
		if errors.Is(err, instance.ErrAnotherAgent) {
			standBy()
			return nil
		}
		return err
	}
	var running sync.WaitGroup
	defer running.Wait()
	running.Go(func() {
		RunJobs(ctx, e.job)
		e.socket.Close()
	})
	e.agent.RunActiveTasks(ctx)
	return nil
}

// keepFiles puts back the locks and the socket. If the socket was deleted, it wakes every job to put back its own files.
func (e *election) keepFiles(ctx context.Context) error {
	if err := e.holdRank(); err != nil {
		return err
	} else if err := e.locks.Hold(ledger.ActiveAgent); err != nil {
		return err
	}
	restored, err := e.socket.Keep(ctx)
	if restored {
		slog.Warn("put back the agent's socket, which was deleted", "file", e.socket.path)
		for _, j := range e.agent.jobs {
			j.Wake()
		}
	}
	return err
}

func (e *election) close() { e.locks.Release(ledger.ActiveAgent, e.rank) }
