// Package logfile appends to a log that many short-lived processes share, and rotates it.
package logfile

import (
	"compress/gzip"
	"errors"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/cleatnet/cleat/internal/base/filelock"
)

// Log is a log file and its limits. A zero MaxDays or MaxBackups means no limit.
type Log struct {
	Path                              string
	MaxMegabytes, MaxDays, MaxBackups int
	Compress                          bool
}

// stamp is the time format in each backup's name. It sorts by age.
const stamp = "2006-01-02T15-04-05.000"

// Append adds a line.
func (l Log) Append(line string) error {
	if err := os.MkdirAll(filepath.Dir(l.Path), 0o755); err != nil {
		return err
	}
	file, err := os.OpenFile(l.Path, os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o600)
	if err != nil {
		return err
	}
	defer file.Close()
	if _, err := file.WriteString(line + "\n"); err != nil {
		return err
	}
	written, err := file.Stat()
	if err != nil || !written.Mode().IsRegular() || written.Size() < int64(l.MaxMegabytes)<<20 {
		return err
	}
	lock, err := filelock.Byte(l.Path, 0, false)
	if err != nil {
		return nil // Another process is rotating the file.
	}
	defer lock.Release()
	if current, err := os.Stat(l.Path); err != nil || !os.SameFile(written, current) {
		return nil
	}
	return l.rotate()
}

func (l Log) rotate() error {
	dir, extension := filepath.Dir(l.Path), filepath.Ext(l.Path)
	stem := strings.TrimSuffix(filepath.Base(l.Path), extension) + "-"
	backup := filepath.Join(dir, stem+time.Now().UTC().Format(stamp)+extension)
	err := os.Rename(l.Path, backup)
	if err == nil && l.Compress {
		err = compress(backup)
	}
	entries, _ := os.ReadDir(dir)
	kept := 0
	for _, entry := range slices.Backward(entries) {
		text, ours := strings.CutPrefix(strings.TrimSuffix(strings.TrimSuffix(entry.Name(), ".gz"), extension), stem)
		made, parseErr := time.Parse(stamp, text)
		if !ours || parseErr != nil {
			continue
		}
		if kept++; l.MaxBackups > 0 && kept > l.MaxBackups || l.MaxDays > 0 && time.Since(made).Hours()/24 > float64(l.MaxDays) {
			err = errors.Join(err, os.Remove(filepath.Join(dir, entry.Name())))
		}
	}
	return err
}

func compress(path string) error {
	plain, err := os.Open(path)
	if err != nil {
		return err
	}
	defer plain.Close()
	packed, err := os.OpenFile(path+".gz", os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o600)
	if err != nil {
		return err
	}
	// Speed matters more than size, since a pod is waiting for this call.
	writer, _ := gzip.NewWriterLevel(packed, gzip.BestSpeed)
	_, err = io.Copy(writer, plain)
	if err := errors.Join(err, writer.Close(), packed.Close()); err != nil {
		return errors.Join(err, os.Remove(path+".gz"))
	}
	return os.Remove(path)
}
