package nettest

import (
	"fmt"
	"os"
	"slices"
)

// Program is a TB for the demo and the benchmark, which are not tests.
type Program struct{ cleanups []func() }

// Helper does nothing.
func (*Program) Helper() {}

// Cleanup registers fn for Close.
func (p *Program) Cleanup(fn func()) { p.cleanups = append(p.cleanups, fn) }

// Close runs the clean-ups, last first.
func (p *Program) Close() {
	cleanups := p.cleanups
	p.cleanups = nil
	for _, fn := range slices.Backward(cleanups) {
		fn()
	}
}

// Errorf is Fatalf, since a program has no later moment at which to fail.
func (p *Program) Errorf(format string, args ...any) { p.Fatalf(format, args...) }

// Fatalf prints the message, cleans up and exits.
func (p *Program) Fatalf(format string, args ...any) {
	fmt.Fprintf(os.Stderr, format+"\n", args...)
	p.Close()
	os.Exit(1)
}

// TempDir makes a directory that Close removes.
func (p *Program) TempDir() string {
	dir, err := os.MkdirTemp("", "cleat-")
	if err != nil {
		p.Fatalf("%v", err)
	}
	p.Cleanup(func() { _ = os.RemoveAll(dir) })
	return dir
}
