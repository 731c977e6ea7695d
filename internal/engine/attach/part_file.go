package attach

import (
	"bytes"
	"errors"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/ledger"
)

// fileKind is a file that the plugin which Cleat replaces would need for its DEL.
func fileKind() kind {
	return kind{
		in:       func(p ledger.Parts) bool { return p.File != nil },
		remove:   func(_ *removal, p ledger.Parts) error { return removeFile(*p.File) },
		stage:    settings,
		describe: func(d *description, p ledger.Parts) { d.add("file", "", "%s", p.File.Path) },
	}
}

// SaveFile records a file and writes it. A file that is there already is another attachment's, and stays.
func (a *Attachment) SaveFile(file ledger.File) error {
	if _, err := os.Lstat(file.Path); err == nil {
		return nil
	} else if err := a.note(ledger.Parts{File: &file}); err != nil {
		return err
	}
	err := os.MkdirAll(filepath.Dir(file.Path), 0o700)
	if err == nil {
		err = os.WriteFile(file.Path, file.Content, 0o600)
	}
	if err != nil {
		return cni.IOFailure.Errorf("save the delegate's configuration: %w", err)
	}
	return nil
}

// removeFile leaves a file that has been written again for another attachment. A crash may have cut the recorded one
// short.
func removeFile(file ledger.File) error {
	content, err := os.ReadFile(file.Path)
	if err == nil && bytes.HasPrefix(file.Content, bytes.TrimRight(content, "\x00")) {
		err = os.Remove(file.Path)
	}
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return err
}
