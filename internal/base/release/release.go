// Package release names the running build.
package release

import (
	"cmp"
	"runtime/debug"
)

// Version is the release's number. The chart, the image and the packages have the same number.
const Version = "0.1.0"

// Reference is the release of the CNI reference plugins whose configuration keys Cleat supports.
const Reference = "1.9.1"

// commit is set by `make build`, since Go itself records none in a linked worktree.
var commit string

// Name returns the version and the commit, as in "0.1.0 (commit 3f2a9c1b7d04)".
// The commit ends in "-dirty" if the build had changes beyond it.
func Name() string {
	var settings []debug.BuildSetting
	if info, ok := debug.ReadBuildInfo(); ok {
		settings = info.Settings
	}
	return Version + " (commit " + cmp.Or(commit, stamped(settings), "unknown") + ")"
}

// stamped returns the commit that a plain `go build` records, if any.
func stamped(settings []debug.BuildSetting) string {
	var revision, suffix string
	for _, setting := range settings {
		if setting.Key == "vcs.revision" {
			revision = setting.Value[:min(len(setting.Value), 12)]
		} else if setting.Key == "vcs.modified" && setting.Value == "true" {
			suffix = "-dirty"
		}
	}
	return revision + suffix
}
