package firewall

import (
	"bytes"
	"os/exec"
	"syscall"
	"time"
)

// daemon runs a program on the host until the test ends, or the test's process does.
func (h *host) daemon(name string, args ...string) {
	h.t.Helper()
	var output bytes.Buffer
	cmd := exec.Command(name, args...)
	cmd.Env = []string{"PATH=/usr/sbin:/usr/bin", "PYTHONDONTWRITEBYTECODE=1"}
	cmd.Stdout, cmd.Stderr, cmd.WaitDelay = &output, &output, time.Second
	// The signal is tied to the thread that starts the program, so that thread waits for it.
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	started, ended := make(chan struct{}), make(chan error)
	go func() {
		ended <- h.Do(func() error {
			if err := cmd.Start(); err != nil {
				return err
			}
			close(started)
			return cmd.Wait()
		})
	}()
	select {
	case err := <-ended:
		h.t.Fatalf("%s: %v", name, err)
	case <-started:
	}
	h.t.Cleanup(func() {
		_ = cmd.Process.Kill()
		if err := <-ended; h.t.Failed() {
			h.t.Logf("%s (%v) said:\n%s", name, err, &output)
		}
	})
}
