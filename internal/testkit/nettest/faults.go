package nettest

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
)

// Kill is a moment at which a plugin gets SIGKILL: as one of its threads, or of
// its children, enters a system call for the Nth time.
type Kill struct {
	Plugin  string `json:"plugin"`
	Syscall string `json:"syscall"`
	Nth     int    `json:"nth"`
}

// Writes are the system calls that, between them, make every change to the kernel and to the disk.
var Writes = []string{"sendto", "sendmsg", "write", "?renameat,?renameat2", "symlinkat", "unlinkat"}

// command runs a plugin, under strace if it is the one to kill.
func (k *Kill) command(path string) *exec.Cmd {
	if k == nil || k.Plugin != filepath.Base(path) {
		return exec.Command(path)
	}
	return exec.Command("strace", "-f", "-o", "/dev/null", "-e", "trace="+k.Syscall,
		"-e", fmt.Sprintf("inject=%s:signal=KILL:when=%d", k.Syscall, k.Nth), path)
}

// Killed reports whether a call ended by SIGKILL.
func Killed(err error) bool {
	exit, ok := errors.AsType[*exec.ExitError](err)
	return ok && exit.Sys().(syscall.WaitStatus).Signal() == syscall.SIGKILL
}

// Corruption is what a power cut can leave of a file.
type Corruption string

// Corruptions lists every Corruption.
var Corruptions = []Corruption{"empty", "half", "zeros"}

// Corrupt damages the files that match the patterns, and those in the directories that do.
func (h *Host) Corrupt(how Corruption, patterns ...string) {
	h.t.Helper()
	h.Must(func() (err error) {
		for _, pattern := range patterns {
			matches, _ := filepath.Glob(pattern)
			for _, match := range matches {
				err = errors.Join(err, filepath.WalkDir(match, func(path string, entry fs.DirEntry, err error) error {
					if err == nil && entry.Type().IsRegular() {
						err = how.apply(path)
					}
					if errors.Is(err, fs.ErrNotExist) {
						return nil // A call has removed it meanwhile.
					}
					return err
				}))
			}
		}
		return err
	})
}

func (c Corruption) apply(path string) error {
	file, err := os.OpenFile(path, os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	defer file.Close()
	info, err := file.Stat()
	switch {
	case err != nil:
		return err
	case c == "half":
		return file.Truncate(info.Size() / 2)
	case c == "zeros":
		return errors.Join(file.Truncate(0), file.Truncate(info.Size()))
	}
	return file.Truncate(0)
}
