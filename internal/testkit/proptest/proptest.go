// Package proptest makes a package's property tests repeat the same cases on every run.
package proptest

import (
	"flag"
	"strconv"
	"testing"

	// It declares the flags.
	_ "pgregory.net/rapid"
)

// Main is the body of a TestMain. Flags on the command line still win.
func Main(m *testing.M, checks int) {
	for name, value := range map[string]string{"rapid.seed": "1", "rapid.nofailfile": "true", "rapid.checks": strconv.Itoa(checks)} {
		if err := flag.Set(name, value); err != nil {
			panic(err)
		}
	}
	m.Run()
}
