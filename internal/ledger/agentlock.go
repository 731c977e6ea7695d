package ledger

import (
	"path/filepath"

	"github.com/cleatnet/cleat/internal/filelock"
)

const agentLockFile = "agent.lock"

// AgentLock is one of the locks by which a host's agents know of each other.
type AgentLock int64

const (
	// ActiveAgent is held by the one agent that serves the socket and changes the host.
	ActiveAgent AgentLock = iota
	// PreferredAgent is held by an agent that has more to do than reap and heal, for as long as it runs.
	PreferredAgent
	// StandaloneAgent is held by one that only reaps and heals. It stands by while there is a preferred one.
	StandaloneAgent
)

// AgentLockPath returns the file of those locks.
func (l *Ledger) AgentLockPath() string { return filepath.Join(l.RunDir, agentLockFile) }

// LockAgent takes one of them, or fails with filelock.ErrBusy.
func (l *Ledger) LockAgent(which AgentLock) (lock *filelock.Lock, err error) {
	err = inDirectory(l.AgentLockPath(), func() error {
		lock, err = filelock.Byte(l.AgentLockPath(), int64(which), false)
		return err
	})
	return lock, err
}

// AgentHolds reports whether some agent has one of them.
func (l *Ledger) AgentHolds(which AgentLock) bool {
	return filelock.Held(l.AgentLockPath(), int64(which))
}
