// Package nettest makes throw-away hosts and containers out of network and
// mount namespaces, for the tests, the demo and the benchmark. It needs root,
// or root of a user namespace, and changes nothing in the caller's namespaces.
package nettest

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

// TB is the part of testing.TB that this package needs.
type TB interface {
	Helper()
	Errorf(format string, args ...any)
	Fatalf(format string, args ...any)
	Cleanup(func())
	TempDir() string
}

// Go ends a thread that its goroutine left locked, except the main thread,
// which would keep the namespace alive. So nothing else may run on that one.
func init() { runtime.LockOSThread() }

// Namespace is a network namespace, with the mounts of the host it belongs to.
type Namespace struct {
	t        TB
	net, mnt *os.File
	sockets  []func() error
	// daemons holds each *Daemon that was started here. Tests start them from several goroutines.
	daemons sync.Map
}

// onScratchThread runs fn on a thread that ends with it.
func onScratchThread(fn func() error) error {
	done := make(chan error)
	go func() {
		runtime.LockOSThread()
		if err := unix.Unshare(unix.CLONE_FS); err != nil {
			done <- fmt.Errorf("unshare the thread's root: %w", err)
			return
		}
		done <- fn()
	}()
	return <-done
}

// Do runs fn inside the namespace. Sockets that fn opens and programs that it
// starts stay there; goroutines that it starts do not.
func (n *Namespace) Do(fn func() error) error {
	return onScratchThread(func() error {
		if err := unix.Setns(int(n.mnt.Fd()), unix.CLONE_NEWNS); err != nil {
			return fmt.Errorf("enter the mount namespace: %w", err)
		}
		if err := unix.Setns(int(n.net.Fd()), unix.CLONE_NEWNET); err != nil {
			return fmt.Errorf("enter the network namespace: %w", err)
		}
		return fn()
	})
}

// Must is Do, and fails the test on an error.
func (n *Namespace) Must(fn func() error) {
	n.t.Helper()
	if err := n.Do(fn); err != nil {
		n.t.Fatalf("%v", err)
	}
}

// commandTimeout bounds every program that is run to its end.
var commandTimeout = Scaled(2 * time.Minute)

// Try runs a shell script in the namespace and returns its trimmed output.
func (n *Namespace) Try(script string) (string, error) {
	ctx, cancel := context.WithTimeout(context.Background(), commandTimeout)
	defer cancel()
	var stdout, stderr bytes.Buffer
	cmd := exec.CommandContext(ctx, "/bin/sh", "-ec", script)
	cmd.Env = []string{systemPath}
	cmd.Stdout, cmd.Stderr = &stdout, &stderr
	cmd.WaitDelay = Scaled(time.Second)
	err := n.Do(cmd.Run)
	if err != nil {
		err = fmt.Errorf("%s: %w: %s", script, err, bytes.TrimSpace(stderr.Bytes()))
	}
	return strings.TrimSpace(stdout.String()), err
}

// Sh is Try with a format, and fails the test on an error.
func (n *Namespace) Sh(format string, args ...any) string {
	n.t.Helper()
	out, err := n.Try(fmt.Sprintf(format, args...))
	if err != nil {
		n.t.Fatalf("%v", err)
	}
	return out
}

// WriteFile writes a file, and makes the directories above it.
func (n *Namespace) WriteFile(path, text string) {
	n.t.Helper()
	n.Must(func() error {
		return errors.Join(os.MkdirAll(filepath.Dir(path), 0o755), os.WriteFile(path, []byte(text), 0o644))
	})
}

// close drops this process's hold on the network namespace.
func (n *Namespace) close() {
	for _, closeSocket := range n.sockets {
		_ = closeSocket()
	}
	n.sockets = nil
	_ = n.net.Close()
}

// OpenNamespace opens a network namespace that another program has made, with this
// process's mounts. It is held, with its servers, until the test ends.
func OpenNamespace(t TB, path string) *Namespace {
	t.Helper()
	open := func(path string) *os.File {
		file, err := os.Open(path)
		if err != nil {
			t.Fatalf("open a namespace: %v", err)
		}
		t.Cleanup(func() { _ = file.Close() })
		return file
	}
	n := &Namespace{t: t, net: open(path), mnt: open("/proc/self/ns/mnt")}
	t.Cleanup(n.close)
	return n
}
