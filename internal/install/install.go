// Package install puts Cleat into a directory of CNI plugins. A call that runs
// meanwhile gets the old program or the new one, never part of one or none.
package install

import (
	"bytes"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
)

const (
	program = "cleat"
	// KeptDir holds the plugins that Cleat replaced, inside the plugin directory.
	KeptDir = ".cleat-replaced"
)

// Install copies the running program into dir and links each name to it. It
// returns the names of the foreign plugins that it replaced, if replace let it.
func Install(dir string, names []string, replace bool) (replaced []string, err error) {
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return nil, fmt.Errorf("make the plugin directory: %w", err)
	}
	for _, name := range names {
		if foreign, err := isForeign(filepath.Join(dir, name)); err != nil {
			return nil, err
		} else if foreign {
			replaced = append(replaced, name)
		}
	}
	if len(replaced) > 0 && !replace {
		return nil, fmt.Errorf("%s already has another maker's %s; add --replace to take their place and keep them in %s",
			dir, strings.Join(replaced, ", "), KeptDir)
	}
	for _, name := range replaced {
		if err := keep(dir, name); err != nil {
			return nil, fmt.Errorf("keep the old %s: %w", name, err)
		}
	}
	if err := put(filepath.Join(dir, program), copySelf); err != nil {
		return nil, err
	}
	for _, name := range names {
		if name == program {
			continue
		}
		if err := Symlink(program, filepath.Join(dir, name)); err != nil {
			return nil, err
		}
	}
	return replaced, nil
}

// Symlink makes path a link to its sibling, in one step. A relative link still
// works where the directory is mounted elsewhere.
func Symlink(sibling, path string) error {
	return put(path, func(draft string) error { return os.Symlink(sibling, draft) })
}

// WriteFile gives path its content in one step, and makes its directory. It leaves a file that is right alone.
func WriteFile(path string, data []byte, mode fs.FileMode) (changed bool, err error) {
	if old, err := os.ReadFile(path); err == nil && bytes.Equal(old, data) {
		return false, nil
	}
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return false, fmt.Errorf("install %s: %w", path, err)
	}
	return true, put(path, func(draft string) error { return errors.Join(os.WriteFile(draft, data, mode), os.Chmod(draft, mode)) })
}

func isForeign(path string) (bool, error) {
	info, err := os.Lstat(path)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return false, nil
	case err != nil:
		return false, err
	case info.IsDir():
		return false, fmt.Errorf("%s is a directory; move it away", path)
	}
	return !IsCleat(path), nil
}

// IsCleat reports whether path is one of Cleat's links, or any release of the program.
func IsCleat(path string) bool {
	if target, _ := os.Readlink(path); target == program {
		return true
	}
	// Go records the main package in every program that it builds.
	data, err := os.ReadFile(path)
	return err == nil && bytes.Contains(data, []byte("path\tgithub.com/cleatnet/cleat/cmd/cleat\n"))
}

// keep links a plugin into KeptDir, so that its own name never goes missing.
func keep(dir, name string) error {
	if err := os.MkdirAll(filepath.Join(dir, KeptDir), 0o755); err != nil {
		return err
	}
	return put(filepath.Join(dir, KeptDir, name), func(draft string) error { return os.Link(filepath.Join(dir, name), draft) })
}

// put has create make a file under another name, and then moves it to path.
func put(path string, create func(draft string) error) error {
	draft := filepath.Join(filepath.Dir(path), ".cleat-draft-"+rand.Text())
	defer os.Remove(draft)
	err := create(draft)
	if err == nil {
		err = os.Rename(draft, path)
	}
	if err != nil {
		return fmt.Errorf("install %s: %w", path, err)
	}
	return nil
}

func copySelf(path string) error {
	source, err := os.Open("/proc/self/exe")
	if err != nil {
		return err
	}
	defer source.Close()
	target, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o700)
	if err != nil {
		return err
	}
	_, err = io.Copy(target, source)
	return errors.Join(err, target.Chmod(0o755), target.Sync(), target.Close())
}
