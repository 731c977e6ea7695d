package ledger

import (
	"encoding/json"
	"os"
	"path/filepath"

	"github.com/cleatnet/cleat/internal/cni"
)

// A cache is a file in RunDir that only saves work: losing it changes no outcome.

const cacheSuffix = ".memo"

func (l *Ledger) cachePath(name string) string { return filepath.Join(l.RunDir, name+cacheSuffix) }

// LoadCache decodes a cache into value, and reports whether there was one.
func (l *Ledger) LoadCache(name string, value any) bool {
	data, err := os.ReadFile(l.cachePath(name))
	return err == nil && json.Unmarshal(data, value) == nil
}

// HasCache reports whether a cache is there, without reading it.
func (l *Ledger) HasCache(name string) bool {
	_, err := os.Stat(l.cachePath(name))
	return err == nil
}

// StoreCache writes a cache, if it can. One that is half written is not valid JSON, and so counts as missing.
func (l *Ledger) StoreCache(name string, value any) {
	if data, err := json.Marshal(value); err == nil {
		l.StoreCacheBytes(name, data)
	}
}

// StoreCacheBytes is StoreCache for a value that is encoded already.
func (l *Ledger) StoreCacheBytes(name string, data []byte) {
	if path := l.cachePath(name); !l.ReadOnly {
		_ = inDirectory(path, func() error { return os.WriteFile(path, data, 0o600) })
	}
}

// DropCache removes a cache that is about to become untrue.
func (l *Ledger) DropCache(name string) error {
	if err := remove(l.cachePath(name)); err != nil {
		return cni.IOFailure.Errorf("drop a cache (%s must be writable): %w", l.RunDir, err)
	}
	return nil
}
