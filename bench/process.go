package main

import (
	"bytes"
	"fmt"
	"os/exec"
	"time"

	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

// driver plays the runtime: it hands run each process of a verb in turn. The
// caller is already inside the host's namespaces.
type driver interface {
	call(h *nettest.Host, v verb, p *pod, run runner) error
}

// runner runs a command to its end, and may measure it.
type runner func(*exec.Cmd) error

// untimed is the runner that measures nothing.
var untimed runner = (*exec.Cmd).Run

// timed adds to total the time from each process's start until it has exited
// and its output has closed, which is what a runtime waits for.
func timed(total *time.Duration) runner {
	return func(cmd *exec.Cmd) error {
		start := time.Now()
		err := cmd.Run()
		*total += time.Since(start)
		return err
	}
}

func output(cmd *exec.Cmd, run runner) ([]byte, error) {
	var stdout, stderr bytes.Buffer
	cmd.Stdout, cmd.Stderr = &stdout, &stderr
	if err := run(cmd); err != nil {
		return nil, fmt.Errorf("run %s: %w\n%s%s", cmd.Path, err, &stdout, &stderr)
	}
	return stdout.Bytes(), nil
}
