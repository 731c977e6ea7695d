package ledger

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/base/atomicfile"
	"github.com/cleatnet/cleat/internal/cni"
)

// inDirectory runs create, which makes path, and makes the directory first if it is missing.
func inDirectory(path string, create func() error) error {
	if err := create(); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return err
	}
	return create()
}

// replaceFile gives path its content atomically, and makes its directory if it is missing.
func replaceFile(path string, data []byte, options atomicfile.Options) error {
	return atomicfile.Replace(path, options, func(temp string) error {
		return inDirectory(temp, func() error { return os.WriteFile(temp, data, 0o600) })
	})
}

// touch makes an empty file, which needs no room on a disk.
func touch(path string) error {
	return inDirectory(path, func() error { return os.WriteFile(path, nil, 0o600) })
}

// UnlessReadOnly drops the error of a write to a read-only file system, as one becomes after a disk error.
func UnlessReadOnly(err error) error {
	if errors.Is(err, unix.EROFS) {
		return nil
	}
	return err
}

func exists(path string) bool {
	_, err := os.Lstat(path)
	return err == nil
}

// remove deletes a file. Already gone is success, which a read-only file system does not say.
func remove(path string) error {
	if err := os.Remove(path); err != nil && !errors.Is(err, fs.ErrNotExist) && (!errors.Is(err, unix.EROFS) || exists(path)) {
		return err
	}
	return nil
}

// list returns the names in a directory, in no order. A missing one is empty.
func list(dir string) ([]string, error) {
	file, err := os.Open(dir)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	} else if err != nil {
		return nil, cni.IOFailure.Errorf("list the ledger: %w", err)
	}
	defer file.Close()
	names, err := file.Readdirnames(0)
	if err != nil {
		return nil, cni.IOFailure.Errorf("list the ledger: %w", err)
	}
	return names, nil
}
