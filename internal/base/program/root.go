package program

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

// ErrNoHostRoot means that a directory is not the host's root, with its mounts.
var ErrNoHostRoot = errors.New("mount the host's / there, with all that is mounted below it")

// self is set by EnterHost, after which the program's original path no longer leads to it.
var self string

// Self returns a path of the running program, in the directory that has the files that it was shipped with.
func Self() (string, error) {
	if self != "" {
		return self, nil
	}
	return os.Executable()
}

// EnterHost changes this process's root to the host's root, which a container has mounted at root. The process then sees
// the paths that the plugins recorded, and runs the programs that they ran.
func EnterHost(root string) error {
	if _, err := os.Stat(root + "/proc/self/ns/net"); err != nil {
		return fmt.Errorf("%w; %w", err, ErrNoHostRoot)
	}
	path, err := os.Executable()
	if err != nil {
		return err
	}
	// The descriptor stays open until the process exits.
	dir, err := unix.Open(filepath.Dir(path), unix.O_PATH|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
	if err = errors.Join(err, unix.Chroot(root), unix.Chdir("/")); err != nil {
		return fmt.Errorf("enter %s (the container must be privileged): %w", root, err)
	}
	// This process may have another PID in the host's /proc than in its own.
	pid, err := os.Readlink("/proc/self")
	self = fmt.Sprintf("/proc/%s/fd/%d/%s", pid, dir, filepath.Base(path))
	return err
}
