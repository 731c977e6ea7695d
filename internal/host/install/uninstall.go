package install

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
)

// Step is one change that uninstalling makes.
type Step struct {
	Text string
	// Do is nil if Text describes something that stays.
	Do func() error
	// Program marks the removal of the program itself.
	Program bool
}

// PlanRemoval lists the steps that take Cleat out of a directory and put back the plugins that it replaced. With
// keepProgram, it only puts those plugins back.
func PlanRemoval(dir string, keepProgram bool) (plan []Step, err error) {
	kept := filepath.Join(dir, KeptDir)
	entries, err := os.ReadDir(dir)
	originals, keptErr := os.ReadDir(kept)
	for _, err := range []error{err, keptErr} {
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			return nil, fmt.Errorf("list the plugin directory: %w", err)
		}
	}
	if slices.ContainsFunc(entries, func(entry fs.DirEntry) bool { return entry.Name() == namesFile }) {
		plan = append(plan, Step{Text: "remove " + filepath.Join(dir, namesFile), Do: func() error { return endRepairs(dir) }})
	}
	stays := false
	for _, original := range originals {
		path, from := filepath.Join(dir, original.Name()), filepath.Join(kept, original.Name())
		if foreign, _ := isForeign(path); foreign {
			stays = true
			plan = append(plan, Step{Text: fmt.Sprintf("keep %s, as another %s has taken the place of Cleat's",
				from, original.Name())})
		} else {
			plan = append(plan, Step{Text: "put back " + path, Do: func() error { return os.Rename(from, path) }})
		}
	}
	undiverting, err := planUndiverting(dir)
	if err != nil {
		return nil, err
	}
	if plan = append(plan, undiverting...); keptErr == nil && !stays {
		plan = append(plan, Step{Text: "remove " + kept, Do: func() error { return os.Remove(kept) }})
	}
	for _, entry := range entries {
		path := filepath.Join(dir, entry.Name())
		step := Step{Text: "remove " + path, Do: func() error { return os.Remove(path) }, Program: entry.Name() == program}
		switch own := isOwnPlugin(path) || entry.Name() == agent && IsCleat(path); {
		case slices.ContainsFunc(originals, func(original fs.DirEntry) bool { return original.Name() == entry.Name() }):
		case own && keepProgram:
			plan = append(plan, Step{Text: fmt.Sprintf("keep %s, as it replaced nothing", path)})
		case own, step.Program && !keepProgram && IsCleat(path):
			plan = append(plan, step)
		}
	}
	return plan, nil
}
