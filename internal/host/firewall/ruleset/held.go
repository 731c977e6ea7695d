package ruleset

import (
	"errors"
	"fmt"
	"io/fs"
	"os"

	"github.com/cleatnet/cleat/internal/host/firewall/nft"
	"github.com/cleatnet/cleat/internal/ledger"
)

// HeldJournal keeps the journal open for an agent that cannot make a new one, so that it outlasts its directory.
type HeldJournal struct{ file *os.File }

// Keep opens the journal. If that is gone, it writes it again, provided that the tables still agree with it.
func (h *HeldJournal) Keep(book *ledger.Ledger) error {
	lock, err := book.LockPolicy()
	if err != nil {
		return err
	}
	defer lock.Release()
	path, former := book.PolicyJournal(), h.file
	if former != nil {
		defer former.Close()
	}
	if h.file, err = os.Open(path); errors.Is(err, fs.ErrNotExist) && former != nil {
		if err = rewriteFrom(former, path); err == nil {
			h.file, err = os.Open(path)
		}
	}
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return fmt.Errorf("keep the journal of NetworkPolicy's rules: %w", err)
	}
	return nil
}

func rewriteFrom(deleted *os.File, path string) error {
	last, err := decodeJournal(deleted)
	if err != nil {
		return err
	}
	var conn nft.Conn
	defer conn.Close()
	if drift, err := last.difference(&conn); drift != "" || err != nil {
		return err
	}
	return (&journal{path: path}).rewrite(last.whole())
}

// Close lets go of the file.
func (h *HeldJournal) Close() {
	if h.file != nil {
		_ = h.file.Close() // It was only read.
		h.file = nil
	}
}
