package agent

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"time"

	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/filelock"
	"github.com/cleatnet/cleat/internal/ledger"
)

// duty makes the agent the active one of its host, and keeps its locks and its socket in place.
//
// A host may have both the package's standalone agent and a cluster's. The first then stands by until the second has gone.
type duty struct {
	*agent
	job *job
	// rank is the lock that the agent holds all its life, in registered.
	rank               ledger.AgentLock
	registered, active *filelock.Lock
	socket             *socket
}

// dutyEvery is how soon an agent notices another, or that its files were deleted.
const dutyEvery = 500 * time.Millisecond

var errAnotherAgent = errors.New("another cleatd is running on this host")

func newDuty(a *agent) *duty {
	d := &duty{agent: a, rank: ledger.PreferredAgent}
	if a.standalone && !a.multiNetwork && !a.uninstall && a.hostRoot == "" {
		d.rank = ledger.StandaloneAgent
	}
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

// register makes the agent known to the others. It ends the agent if one of the same rank is there.
func (d *duty) register() error {
	err := d.keepLock(&d.registered, d.rank)
	if errors.Is(err, errAnotherAgent) {
		d.stop(err)
	}
	return err
}

func (d *duty) outranked() bool {
	return d.rank == ledger.StandaloneAgent && d.ledger.AgentHolds(ledger.PreferredAgent)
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
		if !said {
			slog.Info("standing by, since another cleatd serves this host")
		}
		// An outranked agent is ready, or systemd would keep restarting it.
		if err != nil {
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
		return d.keepFiles(ctx)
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
