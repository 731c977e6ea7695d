// Package atomicfile replaces a file in one step, so that neither a reader nor a killed writer leaves or sees half of it.
package atomicfile

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

// Options say how a file is replaced.
type Options struct {
	// Temp is the temporary file's path, on the same file system. The caller picks it, because the
	// directory's readers must know to skip it, and a fixed name lets a killed writer's be cleaned up.
	Temp string
	// Durable makes the new content survive a power cut, by syncing the file and then its directory.
	Durable bool
	// Exchange swaps the two files and deletes the old one. A plain rename over a file makes ext4 start a
	// disk write, which takes ten times as long as all the rest, but keeps a power cut from leaving it empty.
	Exchange bool
}

// Replace calls create to make the temporary file, which may be a link, and moves it to path.
// If anything fails, it removes the temporary file.
func Replace(path string, options Options, create func(temp string) error) error {
	err := create(options.Temp)
	if err == nil && options.Durable {
		err = syncPath(options.Temp)
	}
	if err == nil {
		err = move(path, options)
	}
	if err == nil && options.Durable {
		err = syncPath(filepath.Dir(path))
	}
	if err != nil {
		_ = os.Remove(options.Temp) // The first error says more.
	}
	return err
}

func move(path string, options Options) error {
	// The exchange fails if path does not exist yet, or if the file system lacks it.
	if !options.Exchange || unix.Renameat2(unix.AT_FDCWD, options.Temp, unix.AT_FDCWD, path, unix.RENAME_EXCHANGE) != nil {
		return os.Rename(options.Temp, path)
	}
	if err := os.Remove(options.Temp); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}

func syncPath(path string) error {
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	defer file.Close()
	return file.Sync()
}
