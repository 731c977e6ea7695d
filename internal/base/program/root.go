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

// self is set once the program's own path no longer leads to it.
var self string

// Self returns a path of the running program, beside the files that it came with.
func Self() (string, error) {
	if self != "" {
		return self, nil
	}
	return os.Executable()
}

// EnterHost makes the host's root, which a container has at a directory, that of this process.
// It then sees the paths that the plugins recorded, and runs the programs that they ran.
func EnterHost(root string) error {
	if _, err := os.Stat(root + "/proc/self/ns/net"); err != nil {
		return fmt.Errorf("%w; %w", err, ErrNoHostRoot)
	}
	path, err := os.Executable()
	if err != nil {
		return err
	}
	// The descriptor stays open for good.
	dir, err := unix.Open(filepath.Dir(path), unix.O_PATH|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
	if err = errors.Join(err, unix.Chroot(root), unix.Chdir("/")); err != nil {
		return fmt.Errorf("enter %s (the container must be privileged): %w", root, err)
	}
	// The host's /proc may number this process otherwise than its own does.
	pid, err := os.Readlink("/proc/self")
	self = fmt.Sprintf("/proc/%s/fd/%d/%s", pid, dir, filepath.Base(path))
	return err
}
