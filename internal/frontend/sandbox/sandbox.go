// Package sandbox runs one command in a network namespace of its own.
package sandbox

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"os"
	"os/exec"
	"os/signal"
	"slices"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cni/conflist"
	"github.com/cleatnet/cleat/internal/host/link"
	"github.com/cleatnet/cleat/internal/ledger"
)

// These exit statuses follow the convention of shells and container runtimes.
const (
	Failed      = 125
	cannotStart = 126
	notFound    = 127
	signalled   = 128
)

// Port is an entry of the portMappings capability.
type Port struct {
	Protocol      ledger.Protocol `json:"protocol"`
	HostIP        netip.Addr      `json:"hostIP,omitzero"`
	HostPort      uint16          `json:"hostPort"`
	ContainerPort uint16          `json:"containerPort"`
	// Only Cleat's plugins support the next two fields.
	HostPortEnd    uint16   `json:"hostPortEnd,omitempty"`
	AllowedSources []string `json:"allowedSources,omitempty"`
}

// Job describes the network to attach a command to, and the ports to publish.
type Job struct {
	Network *conflist.List
	BinDirs []string
	Ports   []Port
}

// Run attaches a namespace, runs the command in it, detaches it, and returns the exit status.
func (j Job) Run(argv []string) (status int, err error) {
	cmd := exec.Command(argv[0], argv[1:]...)
	if cmd.Err != nil {
		return startStatus(cmd.Err), cmd.Err
	}
	// Signals are caught from here on, so that none ends this process before it has detached the namespace.
	signals := make(chan os.Signal, 16)
	// If nohup has made this process ignore SIGHUP, the signal stays ignored, and the command inherits that.
	ending := slices.DeleteFunc([]os.Signal{unix.SIGINT, unix.SIGTERM, unix.SIGHUP, unix.SIGQUIT}, func(s os.Signal) bool {
		return s == unix.SIGHUP && signal.Ignored(s)
	})
	signal.Notify(signals, append(ending, unix.SIGUSR1, unix.SIGUSR2, unix.SIGWINCH)...)
	ctx, stop := signal.NotifyContext(context.Background(), ending...)
	defer stop()

	var runErr error
	if err := j.Attach(ctx, "run", func(ns *kernel.Namespace, _ string) error {
		status, runErr = supervise(cmd, ns, signals)
		return nil
	}); err != nil {
		return Failed, errors.Join(runErr, err)
	}
	return status, runErr
}

// Attach makes a namespace, attaches it under a container ID that starts with prefix, calls use, and detaches it.
func (j Job) Attach(ctx context.Context, prefix string, use func(ns *kernel.Namespace, containerID string) error) error {
	var ns *kernel.Namespace
	if err := kernel.InNewNamespace(func() (err error) {
		ns, err = kernel.OpenNamespace("/proc/thread-self/ns/net")
		return err
	}); err != nil {
		return err
	}
	defer ns.Close()
	if err := link.SetLoopback(ns, true); err != nil {
		return err
	}
	// No mount keeps the namespace alive, so it ends with this process. If the process is killed, the attachment is
	// reaped.
	attachment := conflist.Attachment{
		ContainerID: prefix + "-" + strings.ToLower(rand.Text()[:8]), IfName: "eth0",
		Netns: fmt.Sprintf("/proc/%d/fd/%d", os.Getpid(), ns.FD()),
	}
	if len(j.Ports) > 0 {
		attachment.Capabilities = map[string]any{"portMappings": j.Ports}
	}
	runner := conflist.Runner{BinDirs: j.BinDirs}
	result, err := runner.Add(ctx, j.Network, attachment)
	if err != nil {
		return err
	}
	err = use(ns, attachment.ContainerID)
	return errors.Join(err, runner.Del(context.WithoutCancel(ctx), j.Network, attachment, result))
}

func supervise(cmd *exec.Cmd, ns *kernel.Namespace, signals <-chan os.Signal) (status int, err error) {
	cmd.Stdin, cmd.Stdout, cmd.Stderr = os.Stdin, os.Stdout, os.Stderr
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	// The kernel sends the parent-death signal when the starting thread ends, so that thread must stay until the
	// command has exited.
	err = kernel.InNewNamespace(func() error {
		return ns.Do(func() error {
			if err := useUpstreamResolvers(); err != nil {
				return err
			}
			if err := cmd.Start(); err != nil {
				return err
			}
			go forward(signals, cmd.Process)
			_ = cmd.Wait() // Its status is all that matters.
			return nil
		})
	})
	if err != nil {
		return startStatus(err), err
	}
	if wait := cmd.ProcessState.Sys().(syscall.WaitStatus); wait.Signaled() {
		return signalled + int(wait.Signal()), nil
	}
	return cmd.ProcessState.ExitCode(), nil
}

func startStatus(err error) int {
	if errors.Is(err, exec.ErrNotFound) || errors.Is(err, fs.ErrNotExist) {
		return notFound
	}
	return cannotStart
}

func forward(signals <-chan os.Signal, to *os.Process) {
	for received := range signals {
		// A terminal sends SIGINT and SIGQUIT to its whole foreground process group, so the command may have received
		// them already.
		foreground, err := unix.IoctlGetUint32(int(os.Stdin.Fd()), unix.TIOCGPGRP)
		fromTerminal := received == unix.SIGINT || received == unix.SIGQUIT
		if !fromTerminal || err != nil || int(foreground) != unix.Getpgrp() {
			_ = to.Signal(received)
		}
	}
}

// useUpstreamResolvers gives the command the upstream DNS servers on a host with systemd-resolved, because the command
// cannot reach the stub on the host's loopback. Only the calling thread sees the change.
func useUpstreamResolvers() error {
	const own, upstream = "/etc/resolv.conf", "/run/systemd/resolve/resolv.conf"
	text, _ := os.ReadFile(own)
	if _, err := os.Stat(upstream); err != nil || !strings.Contains(string(text), "nameserver 127.0.0.53") {
		return nil
	}
	err := unix.Unshare(unix.CLONE_NEWNS)
	if err == nil {
		err = unix.Mount("", "/", "", unix.MS_REC|unix.MS_SLAVE, "")
	}
	if err == nil {
		err = unix.Mount(upstream, own, "", unix.MS_BIND, "")
	}
	if err != nil {
		return fmt.Errorf("give the command %s: %w", upstream, err)
	}
	return nil
}
