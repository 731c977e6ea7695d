// Package program runs other programs on Cleat's behalf.
package program

import (
	"bytes"
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"syscall"
	"time"
)

// Command is one run of a program. No shell is involved.
type Command struct {
	Path  string
	Args  []string
	Stdin []byte
	// Env is added to this process's environment.
	Env     []string
	Timeout time.Duration
	// WithStderr mixes stderr into the output.
	WithStderr bool
}

// Run returns the program's output, also when it fails.
func (c Command) Run() ([]byte, error) {
	ctx, cancel := context.WithTimeout(context.Background(), c.Timeout)
	defer cancel()
	// A large buffer costs no memory until it is written, whereas growing a small one would leave copies behind.
	stdout, stderr := bytes.NewBuffer(make([]byte, 0, 512<<10)), new(bytes.Buffer)
	cmd := exec.CommandContext(ctx, c.Path, c.Args...)
	cmd.Env = append(os.Environ(), c.Env...)
	cmd.Stdin, cmd.Stdout, cmd.Stderr = bytes.NewReader(c.Stdin), stdout, stderr
	if c.WithStderr {
		cmd.Stderr = stdout
	}
	cmd.WaitDelay = time.Second

	// A child that outlived a killed call could make something after the DEL
	// that follows. The kernel ties the signal to the thread that starts it.
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()

	err := cmd.Run()
	switch {
	case err == nil, cmd.ProcessState != nil && cmd.ProcessState.Success():
		return stdout.Bytes(), nil
	case ctx.Err() != nil:
		return nil, fmt.Errorf("%s did not finish within %v: %w", c.Path, c.Timeout, ctx.Err())
	default:
		return stdout.Bytes(), fmt.Errorf("%s: %w: %s", c.Path, err, bytes.TrimSpace(stderr.Bytes()))
	}
}

// SystemDirs lists where to look for a host's tools: PATH, which a runtime
// may have trimmed, and then the usual places.
func SystemDirs() []string {
	dirs := append(filepath.SplitList(os.Getenv("PATH")), "/usr/sbin", "/sbin")
	return slices.DeleteFunc(dirs, func(dir string) bool { return !filepath.IsAbs(dir) })
}

// Find returns the first regular file called name in dirs.
func Find(name string, dirs ...string) (path string, found bool) {
	for _, dir := range dirs {
		path, err := filepath.Abs(filepath.Join(dir, name))
		if err != nil {
			continue
		}
		if info, err := os.Stat(path); err == nil && info.Mode().IsRegular() {
			return path, true
		}
	}
	return "", false
}
