package ledger

import (
	"bytes"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"os"
	"path/filepath"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cni"
)

// Shared is something that Cleat made for a whole network, and that has no room for a mark. It outlives the
// attachments, so only uninstalling needs to know of it. One of its groups of fields is set.
type Shared struct {
	Bridge  string       `json:"bridge,omitempty"`
	Gateway netip.Prefix `json:"gateway,omitzero"`

	// Sysctl was off.
	Sysctl kernel.Sysctl `json:"sysctl,omitempty"`

	// NoLinkLocalLearn names a bridge on which that option was off. Only earlier releases write it; it is a Setting now.
	NoLinkLocalLearn string `json:"noLinkLocalLearn,omitempty"`

	Store string `json:"store,omitempty"`

	// File is one that the agent wrote outside the ledger.
	File string `json:"file,omitempty"`
}

const sharedDir, reportOnlyFile = "shared", "report-only"

func (l *Ledger) sharedNote(made Shared) (path string, data []byte) {
	data, _ = json.Marshal(made) // Nothing in it can fail to encode.
	sum := sha256.Sum256(data)
	return l.path(sharedDir, fmt.Sprintf("%x.json", sum[:tagBytes])), data
}

// NoteShared records a shared thing, if it can.
func (l *Ledger) NoteShared(made Shared) {
	path, data := l.sharedNote(made)
	if known, _ := os.ReadFile(path); !bytes.Equal(known, data) {
		_ = inDirectory(path, func() error { return os.WriteFile(path, data, 0o600) })
	}
}

// ForgetShared leaves a shared thing to somebody else.
func (l *Ledger) ForgetShared(made Shared) error {
	path, _ := l.sharedNote(made)
	return remove(path)
}

// AllShared returns the notes that can be read.
func (l *Ledger) AllShared() (all []Shared, err error) {
	names, err := list(l.path(sharedDir))
	for _, name := range names {
		var made Shared
		if filepath.Ext(name) != ".json" {
			continue
		}
		if data, err := os.ReadFile(l.path(sharedDir, name)); err == nil && json.Unmarshal(data, &made) == nil {
			all = append(all, made)
		}
	}
	return all, err
}

// ReportOnly reports whether the operator has told the reaper to remove nothing.
func (l *Ledger) ReportOnly() bool { return exists(l.path(reportOnlyFile)) }

// SetReportOnly turns the reaper's report-only mode on or off.
func (l *Ledger) SetReportOnly(on bool) error { return l.setFlag(reportOnlyFile, on) }

func (l *Ledger) setFlag(name string, on bool) error {
	set := remove
	if on {
		set = touch
	}
	if err := set(l.path(name)); err != nil {
		return cni.IOFailure.Errorf("set the host's mode: %w", err)
	}
	return nil
}

// Files lists the ledger's own files and directories. The operator may have
// chosen directories that hold other things too.
func (l *Ledger) Files() (paths []string) {
	for dir, patterns := range map[string][]string{
		l.StateDir: {
			recordsDir, claimsDir, claimDraft, "localnet", overlaysDir, sharedDir,
			readyDir, reportOnlyFile, policedFile, noSecondaryPolicyFile, lockFile, "events.log", "events.log.1",
		},
		l.RunDir: {
			"epoch", lockFile, recordsDir, "*" + cacheSuffix, nodeFile + "*" + nodeSuffix + "*",
			"overlay-*.sock", agentLockFile, "agent.sock", policyJournal + "*", policyLocked, podTablePrefix + "*",
			callsFile, callsFile + draftSuffix,
		},
	} {
		names, _ := list(dir)
		for _, name := range names {
			for _, pattern := range patterns {
				if matched, _ := filepath.Match(pattern, name); matched {
					paths = append(paths, filepath.Join(dir, name))
				}
			}
		}
	}
	return paths
}

// Destroy removes the ledger.
func (l *Ledger) Destroy() (err error) {
	for _, path := range l.Files() {
		err = errors.Join(err, os.RemoveAll(path))
	}
	for _, dir := range []string{l.StateDir, l.RunDir} {
		// ErrExist means that the directory holds other files too.
		if dirErr := remove(dir); !errors.Is(dirErr, fs.ErrExist) {
			err = errors.Join(err, dirErr)
		}
	}
	return err
}
