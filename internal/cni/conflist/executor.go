package conflist

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os/exec"
	"syscall"
	"time"

	"github.com/containernetworking/cni/pkg/invoke"
	"github.com/containernetworking/cni/pkg/types"
	"github.com/containernetworking/cni/pkg/version"
)

const (
	// How long and how often to try a plugin that an installer has open for writing.
	busyTimeout = 5 * time.Second
	busyPause   = 50 * time.Millisecond
	// pipeTimeout is how long a plugin's child may hold its output open after it ends.
	pipeTimeout = 5 * time.Second
)

// executor starts plugins. The CNI library's own cannot retry a busy file, and
// on a deadline leaves the plugin's children running and waits for them.
type executor struct {
	version.PluginDecoder
	stderr    io.Writer
	intercept func(path string, stdin []byte) ([]byte, error)
}

func (r Runner) executor() invoke.Exec { return &executor{stderr: r.Stderr, intercept: r.Intercept} }

func (*executor) FindInPath(plugin string, dirs []string) (string, error) {
	return invoke.FindInPath(plugin, dirs)
}

func (e *executor) ExecPlugin(ctx context.Context, path string, stdin []byte, env []string) ([]byte, error) {
	if e.intercept != nil {
		return e.intercept(path, stdin)
	}
	for deadline := time.Now().Add(busyTimeout); ; time.Sleep(busyPause) {
		out, err := e.run(ctx, path, stdin, env)
		if !errors.Is(err, syscall.ETXTBSY) || time.Now().After(deadline) {
			return out, err
		}
	}
}

func (e *executor) run(ctx context.Context, path string, stdin []byte, env []string) ([]byte, error) {
	var stdout, stderr bytes.Buffer
	cmd := exec.CommandContext(ctx, path)
	cmd.Env, cmd.Stdin, cmd.Stdout, cmd.Stderr = env, bytes.NewReader(stdin), &stdout, &stderr
	// An IPAM that outlived its caller could lease an address after the rollback.
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	cmd.Cancel = func() error { return syscall.Kill(-cmd.Process.Pid, syscall.SIGKILL) }
	cmd.WaitDelay = pipeTimeout

	err := cmd.Run()
	pluginErr := new(types.Error)
	switch {
	case cmd.ProcessState != nil && cmd.ProcessState.Success():
		if e.stderr != nil {
			_, _ = stderr.WriteTo(e.stderr) // It is only a log, so a failed write does not matter.
		}
		return stdout.Bytes(), nil
	case ctx.Err() != nil:
		return nil, ctx.Err()
	case json.Unmarshal(stdout.Bytes(), pluginErr) == nil && pluginErr.Msg != "":
		return nil, pluginErr
	case stdout.Len()+stderr.Len() == 0:
		return nil, err
	}
	return nil, fmt.Errorf("%w: %.2000q", err, bytes.TrimSpace(append(stdout.Bytes(), stderr.Bytes()...)))
}
