package torture

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"
)

// ageLeases skips the minute for which a new lease with no record is kept, where Cleat cannot see every process.
func (m *machine) ageLeases() {
	m.Must(func() error {
		paths, err := filepath.Glob(ptpPool.dir() + "/*")
		for _, path := range paths {
			_ = os.Chtimes(path, time.Time{}, time.Now().Add(-time.Hour)) // It may have been freed meanwhile.
		}
		return err
	})
}

// fillDisk shrinks the disk to what is in use, and some room.
func (m *machine) fillDisk(how mode, room uint64) {
	m.Must(func() (err error) {
		// EINVAL: a call has used more since the look.
		for err = unix.EINVAL; errors.Is(err, unix.EINVAL); {
			var usage unix.Statfs_t
			if err := unix.Statfs(stateDir, &usage); err != nil {
				return err
			}
			err = unix.Mount("", stateDir, "", unix.MS_REMOUNT, map[mode]string{
				blocks: fmt.Sprint("nr_blocks=", max(1, usage.Blocks-usage.Bfree+room)),
				inodes: fmt.Sprint("nr_inodes=", usage.Files-usage.Ffree+room),
				freed:  roomyDisk,
			}[how])
		}
		return err
	})
}

// setReadOnly covers the disk with a read-only view of itself, since the kernel refuses to remount one with a file open for writing.
func (m *machine) setReadOnly(on bool) {
	if on == m.covered {
		return
	}
	if m.covered = on; on {
		// The view is made elsewhere, since it is writable for a moment, in which the agent may open a file.
		m.Sh("mkdir -p %[2]s; mount --bind -o ro %[1]s %[2]s; mount --bind %[2]s %[1]s; umount %[2]s; rmdir %[2]s", stateDir, "/var/lib/view")
	} else {
		m.Must(func() error { return unix.Unmount(stateDir, unix.MNT_DETACH) })
	}
}

const (
	copyDir  = "/var/lib/copy"
	stageDir = stateDir + "/stage"
)

// handleFiles does what people do to the files. The agent may be at work in them, so each directory goes, or changes places with its copy, at once.
func (m *machine) handleFiles(how mode) {
	if how == saved {
		// A file that the agent removes meanwhile makes cp fail, and leaves as good a copy as any.
		m.Sh("rm -rf %s; cp -a %s %[1]s || test -d %[1]s", copyDir, stateDir)
		return
	}
	if how == restored {
		m.Sh("cp -a %s %s", copyDir, stageDir)
	}
	dirs := map[mode][]string{noLeases: {"networks"}, noLedger: {"cleat"}}[how]
	if dirs == nil {
		dirs = []string{"networks", "cleat"}
	}
	m.lostLedger = m.lostLedger || how != noLeases
	m.Must(func() error {
		err := os.MkdirAll(stageDir, 0o700)
		for _, dir := range dirs {
			err = errors.Join(err, exchange(filepath.Join(stateDir, dir), filepath.Join(stageDir, dir)))
		}
		return errors.Join(err, os.RemoveAll(stageDir))
	})
	m.ageLeases()
}

// exchange swaps two paths, of which either or both may be missing.
func exchange(a, b string) error {
	err := unix.Renameat2(unix.AT_FDCWD, a, unix.AT_FDCWD, b, unix.RENAME_EXCHANGE)
	if errors.Is(err, unix.ENOENT) {
		if err = unix.Rename(a, b); errors.Is(err, unix.ENOENT) {
			err = unix.Renameat2(unix.AT_FDCWD, b, unix.AT_FDCWD, a, unix.RENAME_NOREPLACE)
		}
	}
	if errors.Is(err, unix.EEXIST) {
		return exchange(a, b) // The agent has made it meanwhile.
	} else if errors.Is(err, unix.ENOENT) {
		return nil
	}
	return err
}
