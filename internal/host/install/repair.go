package install

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/base/filelock"
)

// ErrBeingWritten means that the program's file is incomplete, so that nobody can tell yet whose it is.
var ErrBeingWritten = errors.New("another program is still writing it")

// Directory is a plugin directory that is looked after for a long time.
type Directory struct {
	Path string
	// verified is the program's file as it was when it was last read and found to be Cleat.
	verified os.FileInfo
}

// Repair puts Cleat's plugins back where another installer has overwritten them, and returns their names. It keeps that
// installer's plugins in KeptDir, as Install does. It does nothing once Cleat has been uninstalled or has handed over.
func (d *Directory) Repair() (repaired []string, err error) {
	dir, path := d.Path, filepath.Join(d.Path, program)
	lock, err := filelock.Directory(dir)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	defer lock.Release()
	info, programErr := os.Stat(path)
	if _, namesErr := os.Stat(filepath.Join(dir, namesFile)); namesErr != nil || programErr != nil {
		return nil, nil
	}
	unchanged := d.verified != nil && os.SameFile(info, d.verified) &&
		info.Size() == d.verified.Size() && info.ModTime().Equal(d.verified.ModTime())
	if !unchanged && isBeingWritten(path) { // It may be a newer Cleat, which an older copy must not replace.
		return nil, ErrBeingWritten
	}
	if unchanged || IsCleat(path) {
		d.verified = info
	} else { // An installer that writes through a link overwrites the program itself.
		i := slices.IndexFunc(copied, func(name string) bool { return IsCleat(filepath.Join(dir, name)) })
		if i < 0 {
			return nil, fmt.Errorf("another program has overwritten %s; run `cleat install --replace`, or restart Cleat's pod", path)
		} else if err := put(path, copyOf(filepath.Join(dir, copied[i]))); err != nil {
			return nil, err
		}
		repaired = append(repaired, program)
	}
	for _, name := range Overwritten(dir) {
		nameErr := keep(dir, name)
		if nameErr == nil {
			nameErr = errors.Join(Symlink(program, filepath.Join(dir, name)), makeExecutable(filepath.Join(dir, KeptDir, name)))
		}
		if err = errors.Join(err, nameErr); nameErr == nil {
			repaired = append(repaired, name)
		}
	}
	return repaired, err
}

// endRepairs removes the list of Cleat's names. It waits for a Repair that is under way, which would undo the steps that follow.
func endRepairs(dir string) error {
	lock, err := filelock.Directory(dir)
	if err != nil {
		return err
	}
	defer lock.Release()
	return os.Remove(filepath.Join(dir, namesFile))
}

// isBeingWritten reports whether any process has a file open for writing. The kernel grants no read lease on such a file.
func isBeingWritten(path string) bool {
	file, err := os.Open(path)
	if err != nil {
		return false
	}
	defer file.Close() // This ends the lease.
	_, err = unix.FcntlInt(file.Fd(), unix.F_SETLEASE, unix.F_RDLCK)
	return errors.Is(err, unix.EAGAIN)
}

// makeExecutable finishes the work of an installer that sets a plugin's mode last, by a name that now leads to Cleat.
// Uninstalling would otherwise put back a plugin that cannot run.
func makeExecutable(path string) error {
	if info, err := os.Lstat(path); err == nil && info.Mode().IsRegular() && info.Mode()&0o100 == 0 {
		return os.Chmod(path, 0o755)
	}
	return nil
}
