package agent

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"time"

	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/base/filelock"
	"github.com/cleatnet/cleat/internal/ledger"
)

// duty makes the agent the active one of its host, and keeps its locks and its socket in place.
//
// A host may have the package's standalone agent, and one for each overlay. The active one keeps the host's attachments and
// answers the plugins. It is a preferred one, or else one with access to Kubernetes, or else any with an overlay.
type duty struct {
	*agent
	job *job
	// rank is the lock that the agent holds all its life: in registered, or in its slot if it only runs an overlay.
	rank               ledger.AgentLock
	registered, active *filelock.Lock
	socket             *socket
}

// dutyEvery is how soon an agent notices another, or that its files were deleted.
const dutyEvery = 500 * time.Millisecond

var errAnotherAgent = errors.New("another cleatd is running on this host")

func newDuty(a *agent) *duty {
	d := &duty{agent: a}
	// The uninstaller has no socket, and puts back no file.
	d.job = a.add(&job{name: "socket", every: dutyEvery, gates: !a.uninstall})
	return d
}

// keepLock takes a lock, unless the agent holds it in a file that still exists.
func (d *duty) keepLock(held **filelock.Lock, which ledger.AgentLock) error {
	if *held != nil && !(*held).Deleted() {
		return nil
	}
	unlock(held)
	lock, err := d.ledger.LockAgent(which)
	if *held = lock; errors.Is(err, filelock.ErrBusy) {
		return fmt.Errorf("%w; stop it first (it holds %s)", errAnotherAgent, d.ledger.AgentLockPath())
	}
	return err
}

func unlock(held **filelock.Lock) {
	if *held != nil {
		(*held).Release()
		*held = nil
	}
}

// enlist settles the agent's slot and rank. It fails if another agent has either.
func (d *duty) enlist() error {
	if d.network != nil {
		if err := d.slot.take(); err != nil {
			return err
		}
	}
	switch {
	case d.uninstall:
		d.rank = ledger.PreferredAgent
		return d.slot.takeForRemoval() // It registers only if it is to remove everything.
	case d.enforcer != nil || d.multiNetwork || d.standalone && d.hostRoot != "":
		d.rank = ledger.PreferredAgent
	case d.standalone:
		d.rank = ledger.StandaloneAgent
	case d.kubernetes:
		d.rank = ledger.KubernetesAgent(d.slot.own.Slot)
	default:
		d.rank = ledger.OverlayAgent(d.slot.own.Slot)
	}
	return d.register()
}

// register makes the agent known to the others. It ends the agent if one of the same rank is there.
func (d *duty) register() error {
	if d.rank != ledger.PreferredAgent && d.rank != ledger.StandaloneAgent {
		return nil
	}
	err := d.keepLock(&d.registered, d.rank)
	if errors.Is(err, errAnotherAgent) {
		d.stop(err)
	}
	return err
}

func (d *duty) outranked() bool {
	if d.rank == ledger.PreferredAgent {
		return false
	}
	above := []ledger.AgentLock{ledger.PreferredAgent}
	for slot := range ledger.Slots {
		if d.network == nil {
			above = append(above, ledger.OverlayAgent(slot))
		} else if !d.kubernetes {
			above = append(above, ledger.KubernetesAgent(slot))
		}
	}
	return slices.ContainsFunc(above, d.ledger.AgentHolds)
}

// await reports whether the agent has become the active one before the end of ctx.
func (d *duty) await(ctx context.Context) bool {
	for said := false; ctx.Err() == nil; said = true {
		err := d.register()
		if err == nil && !d.outranked() {
			if err = d.keepLock(&d.active, ledger.ActiveAgent); err == nil {
				return true
			}
		}
		if !said && d.rank == ledger.PreferredAgent {
			slog.Info("waiting for another cleatd to hand over this host")
		} else if !said {
			slog.Info("standing by, since another cleatd serves this host")
		}
		// An agent that leaves the host to another is ready, or systemd would keep restarting it.
		if errors.Is(err, errAnotherAgent) && d.network != nil && d.rank != ledger.PreferredAgent && len(d.slot.others()) > 0 {
			err = nil
		} else if err != nil {
			err = waiting("the host's lock: " + err.Error())
		}
		d.conclude(d.job, 0, err)
		select {
		case <-ctx.Done():
		case <-time.After(dutyEvery):
		}
	}
	return false
}

// hold runs work until ctx ends or the agent must stand by.
func (d *duty) hold(ctx context.Context, work func(context.Context) error) error {
	ctx, standBy := context.WithCancel(ctx)
	defer unlock(&d.active)
	defer d.running.Wait()
	defer standBy()
	if err := d.keepFiles(ctx); err != nil {
		return err
	}
	d.job.round = func(ctx context.Context) error {
		if d.outranked() {
			standBy()
			return nil
		}
		// Another agent may be the first to find that the locks' file was deleted.
		err := d.keepFiles(ctx)
		if errors.Is(err, errAnotherAgent) {
			standBy()
			return nil
		}
		return err
	}
	d.running.Go(func() {
		d.run(ctx, d.job)
		if d.socket != nil {
			d.socket.close()
			d.socket = nil
		}
	})
	return work(ctx)
}

// keepFiles puts back the locks and the socket, and then has the other jobs put back their files in the same directory.
func (d *duty) keepFiles(ctx context.Context) (err error) {
	if err := d.register(); err != nil {
		return err
	} else if err := d.keepLock(&d.active, ledger.ActiveAgent); err != nil {
		return err
	}
	former := d.socket
	if former != nil && !former.deleted() {
		return nil
	}
	opened, err := openSocket(ctx, agentapi.SocketPath(d.ledger.RunDir), d.answer)
	if err != nil {
		return err
	}
	if d.socket = opened; former != nil {
		former.close()
		slog.Warn("put back the agent's socket, which was deleted", "file", opened.path)
		d.keeper.rulesChanged.Store(true)
		for _, j := range d.jobs {
			j.wake()
		}
	}
	return nil
}

func (d *duty) close() {
	unlock(&d.active)
	unlock(&d.registered)
}
