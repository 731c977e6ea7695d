package ledger

import (
	"crypto/sha256"
	"encoding/binary"
	"path/filepath"

	"github.com/cleatnet/cleat/internal/base/filelock"
)

const agentLockFile = "agent.lock"

// AgentLock is one of the locks by which a host's agents know of each other.
type AgentLock int64

const (
	// ActiveAgent is held by the one agent that serves the socket and changes the host.
	ActiveAgent AgentLock = iota
	// PreferredAgent is held for its whole life by an agent that the plugins or the operator need at the socket.
	PreferredAgent
	// StandaloneAgent is held by an agent that only reaps and repairs. It stands by while any other agent runs.
	StandaloneAgent
)

// OverlayAgent returns the lock that an overlay's agent holds.
func OverlayAgent(slot Slot) AgentLock { return 0x100 + AgentLock(slot) }

// KubernetesAgent returns the lock that an overlay's agent also holds if it has access to Kubernetes.
func KubernetesAgent(slot Slot) AgentLock { return 0x200 + AgentLock(slot) }

// NamedAgent returns the lock of the agent that uses a store or a file of that name.
func NamedAgent(name string) AgentLock {
	sum := sha256.Sum256([]byte(name))
	return AgentLock(1<<60 | binary.BigEndian.Uint64(sum[:])>>8)
}

// AgentLockPath returns the file that has the agents' locks.
func (l *Ledger) AgentLockPath() string { return filepath.Join(l.RunDir, agentLockFile) }

// LockAgent takes one of the agents' locks, or fails with filelock.ErrBusy.
func (l *Ledger) LockAgent(which AgentLock) (lock *filelock.Lock, err error) {
	err = inDirectory(l.AgentLockPath(), func() error {
		lock, err = filelock.Byte(l.AgentLockPath(), int64(which), false)
		return err
	})
	return lock, err
}

// AgentHolds reports whether some agent holds a lock.
func (l *Ledger) AgentHolds(which AgentLock) bool {
	return filelock.Held(l.AgentLockPath(), int64(which))
}

// OverlayRuns reports whether any overlay has an agent.
func (l *Ledger) OverlayRuns() bool {
	for slot := range Slots {
		if l.AgentHolds(OverlayAgent(slot)) {
			return true
		}
	}
	return false
}
