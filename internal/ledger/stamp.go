package ledger

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"net/netip"

	"golang.org/x/sys/unix"
)

// ErrUnverified means that somebody else may have changed the claims or the leases since they were compared with the kernel.
var ErrUnverified = errors.New("the files have yet to be compared with the running containers")

// Stamp tells, at a flat cost, whether anybody but Cleat has added or deleted a file in some
// directories since the last import. Using it needs the lock that guards those directories.
type Stamp struct {
	ledger *Ledger
	dirs   []string
}

// stampMemo is the directories as Cleat last left them.
type stampMemo struct {
	State string `json:"state"`
	// Unleased are the addresses that a container had at the import, with no lease in its name.
	Unleased []netip.Addr `json:"unleased,omitempty"`
}

// ClaimsStamp returns the stamp of the claims.
func (l *Ledger) ClaimsStamp() Stamp {
	return Stamp{l, []string{l.path(claimsDir), l.path(claimsDir, boundDir)}}
}

// LeasesStamp returns the stamp of a lease directory.
func (l *Ledger) LeasesStamp(dir string) Stamp { return Stamp{l, []string{dir}} }

func (s Stamp) name() string { return fmt.Sprintf("stamp-%.8x", sha256.Sum256([]byte(s.dirs[0]))) }

// state goes by the time of the last change, which no program can set back.
func (s Stamp) state() (text string) {
	for _, dir := range s.dirs {
		var stat unix.Stat_t
		_ = unix.Stat(dir, &stat) // A missing directory is all zeros.
		text += fmt.Sprintf("%d %d %d;", stat.Ino, stat.Size, stat.Ctim.Nano())
	}
	return text
}

// Exists reports whether an import has set the stamp in this epoch. It needs no lock.
func (s Stamp) Exists() bool { return s.ledger.HasMemo(s.name()) }

// Set ends an import.
func (s Stamp) Set(unleased []netip.Addr) {
	s.ledger.Remember(s.name(), stampMemo{s.state(), unleased})
}

// Verify reports whether the directories are as Cleat left them. The caller calls renew after its own changes.
func (s Stamp) Verify() (verified bool, unleased []netip.Addr, renew func()) {
	var memo stampMemo
	verified = s.ledger.Recall(s.name(), &memo) && memo.State == s.state()
	return verified, memo.Unleased, func() {
		if now := s.state(); verified && now != memo.State {
			s.ledger.Remember(s.name(), stampMemo{now, memo.Unleased})
		}
	}
}
