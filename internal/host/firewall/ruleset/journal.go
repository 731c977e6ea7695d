package ruleset

import (
	"bufio"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"slices"

	"github.com/cleatnet/cleat/internal/base/atomicfile"
	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/host/firewall/nft"
	"github.com/cleatnet/cleat/internal/ledger"
)

// journal is a file with the last whole load and each change since, one JSON value to a line after
// the identity of the host's namespace. A change goes there before it goes to the kernel.
type journal struct {
	path string
	// size is zero unless the file has all that was written. wholeSize is its size with no change.
	size, wholeSize int64
}

// spareBytes is how many bytes of changes any journal may have. A larger load allows as many as it has itself.
const spareBytes = 1 << 20

// record adds a change. If it fails it removes the file, whose rules could grant what has been revoked.
func (j *journal) record(change Change) (err error) {
	switch {
	case change.Replace:
		err = j.rewrite(change)
	case j.size == 0:
		return nil
	default:
		if err = j.append(change); err == nil && j.size > 2*j.wholeSize+spareBytes {
			err = j.compact()
		}
	}
	if err != nil {
		j.size = 0
		_ = os.Remove(j.path)
		return fmt.Errorf("write the journal of NetworkPolicy's rules: %w", err)
	}
	return nil
}

func (j *journal) append(change Change) error {
	line, err := json.Marshal(change)
	if err != nil {
		return err
	}
	file, err := os.OpenFile(j.path, os.O_WRONLY|os.O_APPEND, 0)
	if err != nil {
		return err
	}
	size, err := file.Write(append(line, '\n'))
	j.size += int64(size)
	return errors.Join(err, file.Close())
}

func (j *journal) compact() error {
	s, err := readJournal(j.path)
	if err != nil {
		return err
	}
	return j.rewrite(s.whole())
}

// rewrite replaces the journal with a whole load.
func (j *journal) rewrite(whole Change) error {
	return atomicfile.Replace(j.path, atomicfile.Options{Temp: j.path + ".draft"}, func(temp string) error {
		return j.writeLoad(temp, whole)
	})
}

// writeLoad writes a whole load in short lines, so that its text is never all in memory.
func (j *journal) writeLoad(path string, whole Change) error {
	host, err := kernel.OwnIdentity()
	if err != nil {
		return err
	}
	draft, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o600)
	if err != nil {
		return err
	}
	buffer := bufio.NewWriter(draft)
	encoder := json.NewEncoder(buffer)
	err = errors.Join(encoder.Encode(host), encoder.Encode(Change{AddSets: whole.AddSets}))
	for some := range slices.Chunk(whole.AddChains, 100) {
		err = errors.Join(err, encoder.Encode(Change{AddChains: some}))
	}
	for some := range slices.Chunk(whole.AddElements, 1000) {
		err = errors.Join(err, encoder.Encode(Change{AddElements: some}))
	}
	flushErr := buffer.Flush()
	size, seekErr := draft.Seek(0, io.SeekCurrent)
	if err := errors.Join(err, flushErr, seekErr, draft.Close()); err != nil {
		return err
	}
	j.size, j.wholeSize = size, size
	return nil
}

// complete reports whether the file is still as it was written.
func (j *journal) complete() bool {
	info, err := os.Stat(j.path)
	return err == nil && info.Size() == j.size
}

// errOtherHost is for a caller that shares the host's files and not its network.
var errOtherHost = fmt.Errorf("it is another network namespace's: %w", fs.ErrNotExist)

// readJournal adds up a journal's changes.
func readJournal(path string) (*state, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	return decodeJournal(file)
}

func decodeJournal(file io.Reader) (*state, error) {
	var written kernel.Identity
	decoder := json.NewDecoder(file)
	host, err := kernel.OwnIdentity()
	if err = errors.Join(err, decoder.Decode(&written)); err != nil {
		return nil, err
	} else if !written.Matches(host) {
		return nil, errOtherHost
	}
	for s := newState(); ; {
		var change Change
		// A change that a kill has cut short never reached the kernel.
		if err := decoder.Decode(&change); errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
			return s, nil
		} else if err = errors.Join(err, s.apply(change)); err != nil {
			return nil, err
		}
	}
}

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
