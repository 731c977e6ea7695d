package install

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"time"

	programs "github.com/cleatnet/cleat/internal/base/program"
)

// An upgrade of a Debian package writes its files over whatever has their names. A diversion
// makes dpkg write them to KeptDir instead, so the plugins that uninstalling puts back stay current.

// dpkg runs one of dpkg's programs. On a host without them, the output is empty.
func dpkg(name string, args ...string) (string, error) {
	path, found := programs.Find(name, programs.SystemDirs()...)
	if !found {
		return "", nil
	}
	out, err := programs.Command{Path: path, Args: args, Env: []string{"LC_ALL=C"}, Timeout: time.Minute}.Run()
	return string(out), err
}

// pathsTo returns the paths by which a package may know a directory, since /opt/cni/bin is often a link to /usr/lib/cni.
func pathsTo(dir string) []string {
	absolute, _ := filepath.Abs(dir)
	if resolved, err := filepath.EvalSymlinks(absolute); err == nil && resolved != absolute {
		return []string{absolute, resolved}
	}
	return []string{absolute}
}

var quoteGlob = strings.NewReplacer(`\`, `\\`, "*", `\*`, "?", `\?`, "[", `\[`).Replace

// packagedPath returns the path under which a package other than Cleat's owns dir, or "" if none does.
func packagedPath(dir string) (string, error) {
	for _, path := range pathsTo(dir) {
		out, err := dpkg("dpkg-query", "--search", quoteGlob(path))
		if exit, ok := errors.AsType[*exec.ExitError](err); ok && exit.ExitCode() == 1 {
			continue
		} else if err != nil {
			return "", fmt.Errorf("ask dpkg which package has %s: %w", path, err)
		}
		if owners, _, found := strings.Cut(out, ": "+path); found && owners != program {
			return path, nil
		}
	}
	return "", nil
}

// diversions maps each path that dpkg diverts to where it goes.
func diversions() (map[string]string, error) {
	out, err := dpkg("dpkg-divert", "--list")
	if err != nil {
		return nil, fmt.Errorf("list dpkg's diversions: %w", err)
	}
	diverted := map[string]string{}
	for line := range strings.Lines(out) {
		_, paths, _ := strings.Cut(strings.TrimSpace(line), "diversion of ")
		from, to, _ := strings.Cut(paths, " to /")
		diverted[from] = "/" + to
	}
	return diverted, nil
}

func keptPath(path string) string {
	return filepath.Join(filepath.Dir(path), KeptDir, filepath.Base(path))
}

// Undiverted lists Cleat's plugins in dir that an upgrade of a Debian package could overwrite. It includes names that the
// package does not ship, since a later version may ship more plugins.
func Undiverted(dir string) (paths []string, err error) {
	if dir, err = packagedPath(dir); dir == "" {
		return nil, err
	}
	diverted, err := diversions()
	if err != nil {
		return nil, err
	}
	entries, err := os.ReadDir(dir)
	for _, entry := range entries {
		if path := filepath.Join(dir, entry.Name()); diverted[path] == "" && isOwnPlugin(path) {
			paths = append(paths, path)
		}
	}
	return paths, err
}

// Divert protects the plugins that Exposed lists, and reports whether there were any.
func Divert(dir string) (bool, error) {
	paths, err := Undiverted(dir)
	if err != nil || len(paths) == 0 {
		return false, err
	}
	if err := os.MkdirAll(filepath.Join(dir, KeptDir), 0o755); err != nil {
		return false, fmt.Errorf("make the directory for the package's plugins: %w", err)
	}
	for _, path := range paths {
		if _, err := dpkg("dpkg-divert", "--local", "--no-rename", "--divert", keptPath(path), "--add", path); err != nil {
			return false, fmt.Errorf("keep a package's upgrade from overwriting %s: %w", path, err)
		}
	}
	return true, nil
}

// planUndiverting returns the step that removes the diversions of the plugins in dir, or nothing if there are none.
func planUndiverting(dir string) ([]Step, error) {
	diverted, err := diversions()
	var paths []string
	dirs := pathsTo(dir)
	for from, to := range diverted {
		if to == keptPath(from) && slices.Contains(dirs, filepath.Dir(from)) {
			paths = append(paths, from)
		}
	}
	if len(paths) == 0 {
		return nil, err
	}
	return []Step{{Text: "remove dpkg's diversions of the plugins in " + dir, Do: func() error {
		for _, path := range paths {
			if _, err := dpkg("dpkg-divert", "--local", "--no-rename", "--divert", keptPath(path), "--remove", path); err != nil {
				return err
			}
		}
		return nil
	}}}, nil
}
