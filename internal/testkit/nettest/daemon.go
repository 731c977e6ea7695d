package nettest

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"time"
)

// Path leads other programs to the namespace, for as long as this process holds it.
func (n *Namespace) Path() string { return fmt.Sprintf("/proc/%d/fd/%d", os.Getpid(), n.net.Fd()) }

// Daemon is a program that runs in a namespace until it is stopped, or the test ends.
type Daemon struct {
	cmd   *exec.Cmd
	log   string
	ended chan struct{}
}

// Start starts a daemon, with env added to a bare environment.
func (n *Namespace) Start(env []string, program string, args ...string) *Daemon {
	n.t.Helper()
	d := &Daemon{cmd: exec.Command(program, args...), log: filepath.Join(n.t.TempDir(), "log"), ended: make(chan struct{})}
	log, err := os.Create(d.log)
	if err != nil {
		n.t.Fatalf("%v", err)
	}
	defer log.Close()
	d.cmd.Env, d.cmd.Stdout, d.cmd.Stderr = append([]string{systemPath}, env...), log, log
	// It must not outlive a test that is killed. The kernel ties that to the thread that starts it.
	d.cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	started := make(chan error, 2)
	go func() {
		defer close(d.ended)
		started <- n.Do(func() error {
			if err := d.cmd.Start(); err != nil {
				return err
			}
			started <- nil
			return d.cmd.Wait()
		})
	}()
	if err := <-started; err != nil {
		n.t.Fatalf("start %s: %v", program, err)
	}
	n.t.Cleanup(d.Kill)
	n.daemons.Store(d, true)
	return d
}

// PID returns the process's ID.
func (d *Daemon) PID() int { return d.cmd.Process.Pid }

// Signal sends a signal, and does not wait.
func (d *Daemon) Signal(signal syscall.Signal) { _ = d.cmd.Process.Signal(signal) }

// Kill ends the program with no chance to clean up.
func (d *Daemon) Kill() {
	d.Signal(syscall.SIGKILL)
	<-d.ended
}

// Stop asks the program to end, and returns its exit code.
func (d *Daemon) Stop() int {
	d.Signal(syscall.SIGTERM)
	return d.Wait()
}

// Wait returns the exit code. It is -1 if the program had to be killed, after half a minute.
func (d *Daemon) Wait() int {
	select {
	case <-d.ended:
	case <-time.After(Scaled(30 * time.Second)):
		d.Kill()
	}
	return d.cmd.ProcessState.ExitCode()
}

// Ended reports whether the program has ended.
func (d *Daemon) Ended() bool {
	select {
	case <-d.ended:
		return true
	default:
		return false
	}
}

// Log returns all that the program has printed.
func (d *Daemon) Log() string {
	text, _ := os.ReadFile(d.log)
	return string(text)
}

// Get asks an HTTP server at an address and port. With no answer, the status is 0.
func (n *Namespace) Get(address, path string) (status int, body string) {
	return n.request(http.MethodGet, address, path, nil)
}

func (n *Namespace) request(method, address, path string, content []byte) (status int, body string) {
	_ = n.Do(func() error {
		conn, err := net.DialTimeout("tcp", address, Scaled(time.Second))
		if err != nil {
			return err
		}
		defer conn.Close()
		// The transport would dial on another thread, outside the namespace.
		client := http.Client{Timeout: Scaled(10 * time.Second), Transport: &http.Transport{DialContext: func(context.Context, string, string) (net.Conn, error) { return conn, nil }}}
		request, err := http.NewRequest(method, "http://"+address+path, bytes.NewReader(content))
		if err != nil {
			return err
		}
		answer, err := client.Do(request)
		if err != nil {
			return err
		}
		defer answer.Body.Close()
		text, err := io.ReadAll(answer.Body)
		status, body = answer.StatusCode, string(text)
		return err
	})
	return status, body
}
