// Package install puts Cleat into a directory of CNI plugins. A runtime that runs a plugin meanwhile gets the old program
// or the new one, and never a partial or missing file.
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
	"slices"
	"strings"

	"github.com/cleatnet/cleat/internal/base/atomicfile"
	programs "github.com/cleatnet/cleat/internal/base/program"
)

const (
	program, agent = "cleat", "cleatd"
	// KeptDir holds the plugins that Cleat replaced, inside the plugin directory.
	KeptDir = ".cleat-replaced"

	// namesFile lists the plugin names that Install gave to the program, so that a name that has been overwritten can be
	// told from one that was left out on purpose.
	namesFile = ".cleat-plugins"
)

// copied lists the names that get a copy of the program instead of a link. Those projects' installers write through a
// link, which would replace every plugin with their program.
var copied = []string{"flannel", "multus-shim", "whereabouts"}

// ConflictPolicy is what Install does about a third-party plugin that has the same name as one of Cleat's.
type ConflictPolicy int

// The policies: fail, leave the other plugin in place, or replace it and keep it in KeptDir.
const (
	Refuse ConflictPolicy = iota
	Leave
	Replace
)

// Outcome lists the third-party plugins that Install replaced or left in place.
type Outcome struct{ Replaced, Left []string }

// Install copies the running program into dir and links each name to it. If the agent is beside the program, it is copied
// too, for the plugins that have to run it.
func Install(dir string, names []string, policy func(name string) ConflictPolicy) (outcome Outcome, err error) {
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return outcome, fmt.Errorf("make the plugin directory: %w", err)
	}
	met := map[ConflictPolicy][]string{}
	for _, name := range names {
		if foreign, err := isForeign(filepath.Join(dir, name)); err != nil {
			return outcome, err
		} else if foreign {
			met[policy(name)] = append(met[policy(name)], name)
		}
	}
	if len(met[Refuse]) > 0 {
		return outcome, fmt.Errorf("%s already has %s from another project; --replace replaces those and every other plugin "+
			"that Cleat provides, except Calico's, and keeps the old ones in %s",
			dir, strings.Join(met[Refuse], ", "), KeptDir)
	}
	for _, name := range met[Replace] {
		if err := keep(dir, name); err != nil {
			return outcome, fmt.Errorf("keep the old %s: %w", name, err)
		}
	}
	if beside, found := agentBeside(); found {
		err = put(filepath.Join(dir, agent), copyOf(beside))
	}
	if err == nil {
		err = put(filepath.Join(dir, program), copyOf("/proc/self/exe"))
	}
	names = slices.DeleteFunc(slices.Clone(names), func(name string) bool {
		return name == program || slices.Contains(met[Leave], name)
	})
	for _, name := range names {
		switch path := filepath.Join(dir, name); {
		case err != nil:
		case slices.Contains(copied, name):
			err = put(path, copyOf("/proc/self/exe"))
		default:
			err = Symlink(program, path)
		}
	}
	if err == nil {
		_, err = WriteFile(filepath.Join(dir, namesFile), []byte(strings.Join(names, "\n")+"\n"), 0o644)
	}
	return Outcome{met[Replace], met[Leave]}, err
}

func agentBeside() (path string, found bool) {
	self, _ := programs.Self()
	path = filepath.Join(filepath.Dir(self), agent)
	return path, IsCleat(path)
}

// Has reports whether Cleat is installed in dir.
func Has(dir string) bool {
	_, err := os.Stat(filepath.Join(dir, program))
	return err == nil
}

// Overwritten lists the plugins in dir that were Cleat's, and that third-party programs have replaced. It leaves out
// those of Flannel, Calico, Multus and Whereabouts, whose DaemonSets install their own each time that they start.
func Overwritten(dir string) []string {
	names, _ := os.ReadFile(filepath.Join(dir, namesFile))
	return slices.DeleteFunc(strings.Fields(string(names)), func(name string) bool {
		if slices.Contains(copied, name) || name == "multus" || strings.HasPrefix(name, "calico") {
			return true
		}
		foreign, _ := isForeign(filepath.Join(dir, name))
		return !foreign
	})
}

// HasReplaced reports whether Cleat currently replaces any third-party plugin in dir. After a handover it does not.
func HasReplaced(dir string) bool {
	kept, _ := os.ReadDir(filepath.Join(dir, KeptDir))
	return slices.ContainsFunc(kept, func(entry fs.DirEntry) bool { return isOwnPlugin(filepath.Join(dir, entry.Name())) })
}

// Driver copies the running program into a directory of netavark's plugins, where its name is the driver's.
func Driver(dir string) error {
	path := filepath.Join(dir, program)
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return fmt.Errorf("make netavark's plugin directory: %w", err)
	} else if foreign, err := isForeign(path); err != nil {
		return err
	} else if foreign {
		return fmt.Errorf("%s is not Cleat's program; move it away", path)
	}
	return put(path, copyOf("/proc/self/exe"))
}

// Symlink atomically makes path a link to a file in the same directory. The link is relative, so it still works where the
// directory is mounted elsewhere.
func Symlink(sibling, path string) error {
	return put(path, func(temp string) error { return os.Symlink(sibling, temp) })
}

// WriteFile atomically gives path its content, and makes its directory. It does not touch a file that
// already has that content.
func WriteFile(path string, data []byte, mode fs.FileMode) (changed bool, err error) {
	if old, err := os.ReadFile(path); err == nil && bytes.Equal(old, data) {
		return false, nil
	}
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return false, fmt.Errorf("install %s: %w", path, err)
	}
	return true, put(path, func(temp string) error { return errors.Join(os.WriteFile(temp, data, mode), os.Chmod(temp, mode)) })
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

// isOwnPlugin reports whether path is a name that Install has given to the program.
func isOwnPlugin(path string) bool {
	target, _ := os.Readlink(path)
	return target == program || slices.Contains(copied, filepath.Base(path)) && IsCleat(path)
}

// IsCleat reports whether path is one of Cleat's links, or any release of its programs.
func IsCleat(path string) bool {
	if target, _ := os.Readlink(path); target == program {
		return true
	}
	// Go records the main package in every program that it builds.
	const mainPackage = "path\tgithub.com/cleatnet/cleat/cmd/cleat"
	file, err := os.Open(path)
	if err != nil {
		return false
	}
	defer file.Close()
	// A program is read in overlapping pieces, so that the agent's heap does not grow by its size.
	piece := make([]byte, 256<<10)
	for offset := int64(0); ; offset += int64(len(piece) - len(mainPackage)) {
		size, err := file.ReadAt(piece, offset)
		if found := bytes.Contains(piece[:size], []byte(mainPackage)); found || err != nil {
			return found
		}
	}
}

// errReplaced says that an agent or an installer has just replaced the plugin, and so has kept it already.
var errReplaced = errors.New("it has been replaced meanwhile")

// keep saves a plugin in KeptDir. It makes a hard link instead of moving the file, so that the
// plugin's name is never missing.
func keep(dir, name string) error {
	if err := os.MkdirAll(filepath.Join(dir, KeptDir), 0o755); err != nil {
		return err
	}
	err := put(filepath.Join(dir, KeptDir, name), func(temp string) error {
		err := os.Link(filepath.Join(dir, name), temp)
		if target, _ := os.Readlink(temp); target == program {
			return errReplaced
		}
		return err
	})
	if errors.Is(err, errReplaced) {
		return nil
	}
	return err
}

// put has create make a file under a temporary name, and then moves it to path. The name is random, since
// installers may run concurrently.
func put(path string, create func(temp string) error) error {
	temp := filepath.Join(filepath.Dir(path), ".cleat-draft-"+rand.Text())
	defer os.Remove(temp) // A rename does nothing if both names are hard links to one file.
	if err := atomicfile.Replace(path, atomicfile.Options{Temp: temp}, create); err != nil {
		return fmt.Errorf("install %s: %w", path, err)
	}
	return nil
}

func copyOf(original string) func(path string) error {
	return func(path string) error { return copyFile(original, path) }
}

func copyFile(original, path string) error {
	source, err := os.Open(original)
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
