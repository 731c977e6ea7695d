package ledger

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

// ErrUnverified means that somebody else may have changed the claims or the leases since they were compared with the kernel.
var ErrUnverified = errors.New("the files have yet to be compared with the running containers")

// Stamp tells, at a flat cost, whether anybody but Cleat has added or deleted a file in some directories since the
// last import. The caller holds the lock of those directories.
type Stamp struct {
	ledger *Ledger
	dirs   []string
}

// ClaimsStamp returns the stamp of the claims.
func (l *Ledger) ClaimsStamp() Stamp {
	return Stamp{l, []string{l.path(claimsDir), l.path(claimsDir, boundDir)}}
}

// LeasesStamp returns the stamp of a lease directory.
func (l *Ledger) LeasesStamp(dir string) Stamp { return Stamp{l, []string{dir}} }

func (s Stamp) name() string { return fmt.Sprintf("stamp-%.8x", sha256.Sum256([]byte(s.dirs[0]))) }

// state describes the directories by the time of their last change, which no program can set back. A missing directory
// has the inode 0.
func (s Stamp) state() (text string, inodes []uint64) {
	for _, dir := range s.dirs {
		var stat unix.Stat_t
		_ = unix.Stat(dir, &stat) // A missing directory is all zeros.
		text, inodes = text+fmt.Sprintf("%d %d %d;", stat.Ino, stat.Size, stat.Ctim.Nano()), append(inodes, stat.Ino)
	}
	return text, inodes
}

// Exists reports whether an import has set the stamp in this epoch. It needs no lock.
func (s Stamp) Exists() bool { return s.ledger.HasCache(s.name()) }

// Set notes that an import has compared the directories with the kernel. unleased are the addresses that some
// container has without a lease in its name.
func (s Stamp) Set(unleased []netip.Addr) {
	state, _ := s.state()
	s.write(state, unleased)
}

// Drop leaves the directories as if no import had seen them.
func (s Stamp) Drop() { _ = s.ledger.DropCache(s.name()) }

// write uses plain text, since preparing encoding/json for one more type would show in a call's time.
func (s Stamp) write(state string, unleased []netip.Addr) {
	text := []byte(state)
	for _, addr := range unleased {
		text = addr.AppendTo(append(text, ' '))
	}
	s.ledger.StoreCacheBytes(s.name(), append(text, '\n'))
}

// Verify reports whether the directories are as Cleat left them. A caller that changes them calls Verify just before
// and renew just after, since renew takes any change in between for the caller's own.
func (s Stamp) Verify() (verified bool, unleased []netip.Addr, renew func()) {
	text, _ := os.ReadFile(s.ledger.cachePath(s.name()))
	state, inodes := s.state()
	rest, same := strings.CutPrefix(string(text), state)
	verified = same && strings.HasSuffix(rest, "\n")
	for word := range strings.FieldsSeq(rest) {
		if addr, err := netip.ParseAddr(word); err == nil {
			unleased = append(unleased, addr)
		}
	}
	return verified, unleased, func() {
		now, nowInodes := s.state()
		// Cleat makes a missing directory, but never deletes or replaces one.
		same := slices.EqualFunc(inodes, nowInodes, func(before, now uint64) bool { return before == 0 || before == now })
		if verified && same && now != state {
			s.write(now, unleased)
		}
	}
}

// Verified is Verify for a caller that changes nothing.
func (s Stamp) Verified() bool {
	verified, _, _ := s.Verify()
	return verified
}
