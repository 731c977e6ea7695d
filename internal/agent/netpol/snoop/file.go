package snoop

import (
	"bytes"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"errors"
	"io/fs"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/cleatnet/cleat/internal/base/atomicfile"
)

// file has one pod's cache for the next agent, as a line for each change. It has no times, so an answer that only repeats a
// known address costs no write.
type file struct {
	path string
	// opened is nil if the file must be written anew.
	opened *os.File
	lines  int
}

// line is an entry's new state. With neither a TTL nor Expired, the entry has been removed.
type line struct {
	Name    string     `json:"name"`
	Address netip.Addr `json:"address"`
	TTL     int64      `json:"ttl,omitempty"`
	Expired bool       `json:"expired,omitempty"`
}

func fileOf(dir, owner string) file {
	sum := sha256.Sum256([]byte(owner))
	return file{path: filepath.Join(dir, hex.EncodeToString(sum[:16]))}
}

func encode(c *cache, entries []*entry) []byte {
	var text bytes.Buffer
	encoder := json.NewEncoder(&text)
	for _, e := range entries {
		l := line{Name: e.name, Address: e.addr}
		if kept := c.find(e.name, e.addr) == e; kept && e.expired {
			l.Expired = true
		} else if kept {
			l.TTL = int64(e.ttl / time.Second)
		}
		_ = encoder.Encode(l) // Nothing in a line can fail to be encoded.
	}
	return text.Bytes()
}

// save records the entries that have changed or been removed, in order. If it fails it removes the file, which could open what
// has expired.
func (f *file) save(c *cache, changed []*entry) error {
	if len(changed) == 0 || f.opened != nil && f.lines < 8*MaxEntries && f.append(c, changed) == nil {
		return nil
	}
	return f.rewrite(c)
}

func (f *file) append(c *cache, changed []*entry) error {
	_, err := f.opened.Write(encode(c, changed))
	f.lines += len(changed)
	return err
}

// keep writes the file again if it has been deleted, or if its last write has failed.
func (f *file) keep(c *cache) error {
	if _, err := os.Stat(f.path); err == nil || c.size == 0 {
		return nil
	}
	return f.rewrite(c)
}

func (f *file) close() {
	if f.opened != nil {
		_, f.opened = f.opened.Close(), nil // Each write has reported its own failure.
	}
}

func (f *file) remove() {
	f.close()
	_ = os.Remove(f.path) // Whatever keeps it from being removed has kept it from being written, and that is reported.
}

func (f *file) rewrite(c *cache) error {
	f.close()
	err := os.MkdirAll(filepath.Dir(f.path), 0o700)
	if err == nil {
		err = atomicfile.Replace(f.path, atomicfile.Options{Temp: f.path + ".draft", Exchange: true}, func(temp string) error {
			return os.WriteFile(temp, encode(c, slices.SortedFunc(c.all(), oldestFirst)), 0o600)
		})
	}
	if err == nil {
		f.opened, err = os.OpenFile(f.path, os.O_WRONLY|os.O_APPEND, 0)
	}
	if err != nil {
		f.remove()
		return err
	}
	f.lines = c.size
	return nil
}

// read returns the cache as the last agent left it. The pod may have asked again while no agent was reading its answers, so each
// entry that had not expired gets its TTL afresh.
func (f *file) read(now time.Time) (c cache, _ error) {
	text, err := os.ReadFile(f.path)
	if errors.Is(err, fs.ErrNotExist) {
		return c, nil
	}
	for raw := range bytes.Lines(text) {
		// A kill can cut the last line short.
		var l line
		if json.Unmarshal(raw, &l) != nil || !l.Address.IsValid() {
			continue
		} else if old := c.find(l.Name, l.Address); old != nil {
			c.remove(old)
		}
		// The entries keep their order.
		if now = now.Add(time.Nanosecond); (l.TTL > 0 || l.Expired) && c.size < MaxEntries {
			e, _ := c.put(l.Name, l.Address, time.Duration(min(l.TTL, int64(MaxTTL/time.Second)))*time.Second, now)
			if e.expired = l.Expired; e.expired {
				e.until = now.Add(keepExpired)
			}
		}
	}
	return c, err
}
