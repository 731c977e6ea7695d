package ocicni

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/cleatnet/cleat/internal/base/atomicfile"
	"github.com/cleatnet/cleat/internal/cni/resultcache"
)

// cache is libcni's directory of results.
type cache struct{ dir string }

// fileName returns the name of an attachment's cache file. The name is ambiguous, because each of its parts may contain
// "-". Only the file's contents say which attachment it belongs to.
func fileName(id string, a NetAttachment) string { return resultcache.FileName(a.Name, id, a.Ifname) }

// tempName returns the name under which a cache file is written before it is renamed. No entry can have that name,
// because no network's name starts with a dot.
func tempName(file string) string { return "." + file }

// read returns the entries whose file names contain part, in the order of their names.
func (c cache) read(part string) (entries []*entry, err error) {
	files, err := os.ReadDir(c.dir)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, fmt.Errorf("read the CNI cache: %w", err)
	}
	for _, file := range files {
		name := file.Name()
		if !file.Type().IsRegular() || strings.HasPrefix(name, ".") || !strings.Contains(name, part) {
			continue
		}
		// An unreadable file is treated as a damaged one.
		if data, err := os.ReadFile(filepath.Join(c.dir, name)); !errors.Is(err, fs.ErrNotExist) {
			entries = append(entries, decodeEntry(name, data))
		}
	}
	return entries, nil
}

// of returns a sandbox's entries, including the damaged ones.
func (c cache) of(id string) ([]*entry, error) {
	entries, err := c.read("-" + id + "-")
	return slices.DeleteFunc(entries, func(e *entry) bool { return !e.belongsTo(id) }), err
}

// belongsTo reports whether the entry belongs to the sandbox with that ID. If the entry is damaged, it fills in the
// entry's names from its file name.
func (e *entry) belongsTo(id string) bool {
	if e.intact() {
		return e.ContainerID == id
	}
	// The last match is used, because a network's name is far more likely to contain the ID than an interface's name
	// is.
	at := strings.LastIndex(e.file, "-"+id+"-")
	if at <= 0 || at+len(id)+2 == len(e.file) {
		return false
	}
	e.Network, e.ContainerID, e.IfName = e.file[:at], id, e.file[at+len(id)+2:]
	return true
}

// create writes a new entry. It fails if another attachment's entry has the same file name.
func (c cache) create(e *entry) error {
	data, _ := os.ReadFile(filepath.Join(c.dir, e.file))
	if other := decodeEntry(e.file, data); other.intact() && (other.ContainerID != e.ContainerID || other.Network != e.Network) {
		return fmt.Errorf("the cache file %s belongs to sandbox %s on network %q; use another ID",
			e.file, other.ContainerID, other.Network)
	}
	return c.write(e)
}

// write replaces an entry atomically, and syncs it to disk. Leases survive a power cut, so the entry that frees them
// must survive too.
func (c cache) write(e *entry) error {
	options := atomicfile.Options{Temp: filepath.Join(c.dir, tempName(e.file)), Durable: true}
	err := atomicfile.Replace(filepath.Join(c.dir, e.file), options, func(temp string) error {
		data, err := json.Marshal(e)
		if err := cmp.Or(err, os.MkdirAll(c.dir, 0o700)); err != nil {
			return err
		}
		return os.WriteFile(temp, data, 0o600)
	})
	if err != nil {
		return fmt.Errorf("write the CNI cache: %w", err)
	}
	return nil
}

// remove deletes an entry's file. It does nothing for an entry that has no file.
func (c cache) remove(e *entry) error {
	if e.file == "" {
		return nil
	}
	for _, name := range []string{tempName(e.file), e.file} {
		if err := os.Remove(filepath.Join(c.dir, name)); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return fmt.Errorf("remove from the CNI cache: %w", err)
		}
	}
	return nil
}

// removeTempFiles deletes the temporary files of writers that were killed. No write may be running.
func (c cache) removeTempFiles() {
	files, _ := os.ReadDir(c.dir)
	for _, file := range files {
		if name := file.Name(); strings.HasPrefix(name, ".") && strings.Count(name, "-") >= 2 {
			_ = os.Remove(filepath.Join(c.dir, name)) // A temporary file that stays does no harm.
		}
	}
}
