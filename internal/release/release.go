// Package release names the running build.
package release

import "runtime/debug"

// Name returns the version that Go has stamped the program with.
func Name() string {
	if info, ok := debug.ReadBuildInfo(); ok {
		return info.Main.Version
	}
	return "(unknown)"
}
