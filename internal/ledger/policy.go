package ledger

import (
	"bytes"
	"encoding/json"
	"net/netip"
	"os"
	"path/filepath"
	"time"

	"github.com/cleatnet/cleat/internal/base/filelock"
	"github.com/cleatnet/cleat/internal/cni"
)

const (
	policedFile                 = "policed"
	policyJournal, policyLocked = "policy.journal", "policy.lock"
)

// PolicyMode is how NetworkPolicy was last enforced on the host. An agent that is given no setting for it keeps that.
type PolicyMode struct {
	// Overlay is the annotation prefix of the agent that enforced it, since a host may have an agent for each of several overlays.
	Overlay         string `json:"overlay,omitempty"`
	Audit           bool   `json:"audit,omitempty"`
	KeepConnections bool   `json:"keepConnections,omitempty"`
	// DNSResolvers and DNSMinTTL are for rules with domain names. An earlier release's mode has neither.
	DNSResolvers []netip.Addr  `json:"dnsResolvers,omitempty"`
	DNSMinTTL    time.Duration `json:"dnsMinTTL,omitempty"`
}

// Policed reports whether a pod may start only once the agent has put its NetworkPolicy in force. That outlasts a
// reboot, after which the runtime may be up before the agent. It also outlasts the loss of either StateDir or RunDir.
func (l *Ledger) Policed() bool { return exists(l.path(policedFile)) || exists(l.PolicyJournal()) }

// PolicedByJournalAlone reports whether the ledger is there, and has lost the mode that goes with the journal.
func (l *Ledger) PolicedByJournalAlone() bool {
	return exists(l.PolicyJournal()) && !exists(l.path(policedFile)) && exists(l.path(sharedDir))
}

// PolicyMode returns nil unless the host is Policed. A mode that cannot be read is the strictest.
func (l *Ledger) PolicyMode() *PolicyMode {
	if !l.Policed() {
		return nil
	}
	mode := new(PolicyMode)
	data, _ := os.ReadFile(l.path(policedFile))
	_ = json.Unmarshal(data, mode)
	return mode
}

// SetPolicyMode records how NetworkPolicy is enforced. A nil mode turns it off.
func (l *Ledger) SetPolicyMode(mode *PolicyMode) error {
	if mode == nil {
		return l.setFlag(policedFile, false)
	}
	path, data := l.path(policedFile), cni.JSON(mode)
	if known, _ := os.ReadFile(path); bytes.Equal(known, data) {
		return nil
	} else if inDirectory(path, func() error { return os.WriteFile(path, data, 0o600) }) == nil {
		return nil
	}
	return l.setFlag(policedFile, true) // A full disk has room for that.
}

// PolicyJournal returns the file from which NetworkPolicy's tables can be put back.
func (l *Ledger) PolicyJournal() string { return filepath.Join(l.RunDir, policyJournal) }

// PolicyLookups is the directory with the addresses that pods have been given under DNS names.
func (l *Ledger) PolicyLookups() string { return filepath.Join(l.RunDir, "policy.lookups") }

// LockPolicy locks NetworkPolicy's tables, together with their journal. No other lock is taken under it.
func (l *Ledger) LockPolicy() (lock *filelock.Lock, err error) {
	path := filepath.Join(l.RunDir, policyLocked)
	if l.ReadOnly && !exists(path) {
		return new(filelock.Lock), nil // No agent has written them.
	}
	err = inDirectory(path, func() error {
		lock, err = filelock.Whole(path, 0o600)
		return err
	})
	return lock, err
}
