package main

import (
	"errors"
	"fmt"
	"os/exec"
	"syscall"

	"golang.org/x/sys/unix"
)

// weighed raises peak to each process's peak resident memory, in bytes.
//
// The ru_maxrss that wait returns will not do: it survives exec, so it is never
// less than this program's own. VmHWM starts afresh at exec but vanishes at
// exit, so the process is traced, only to hold it at its exit for the reading.
// The caller's thread must be locked, as it is inside a host.
func weighed(peak *int64) runner {
	return func(cmd *exec.Cmd) error {
		cmd.SysProcAttr = &syscall.SysProcAttr{Ptrace: true}
		if err := cmd.Start(); err != nil {
			return fmt.Errorf("start traced: %w", err)
		}
		size, err := peakAtExit(cmd.Process.Pid)
		if err != nil {
			// Not waited for: a stopped tracee lingers until this thread ends.
			_ = cmd.Process.Kill()
			return fmt.Errorf("read peak memory: %w", err)
		}
		*peak = max(*peak, size)
		return cmd.Wait()
	}
}

func peakAtExit(pid int) (int64, error) {
	if err := runToExit(pid); err != nil {
		return 0, err
	}
	text, err := procField(fmt.Sprintf("/proc/%d/status", pid), "VmHWM")
	if err != nil {
		return 0, err
	}
	var kib int64
	if _, err := fmt.Sscanf(text, "%d kB", &kib); err != nil {
		return 0, fmt.Errorf("parse VmHWM %q: %w", text, err)
	}
	if err := unix.PtraceDetach(pid); err != nil {
		return 0, fmt.Errorf("detach: %w", err)
	}
	return kib << 10, nil
}

// runToExit lets a new tracee run until it stops on its way out.
func runToExit(pid int) error {
	if _, err := nextStop(pid); err != nil {
		return err
	}
	if err := unix.PtraceSetOptions(pid, unix.PTRACE_O_TRACEEXIT); err != nil {
		return fmt.Errorf("ask for a stop at exit: %w", err)
	}
	for pending := 0; ; {
		// ESRCH: another thread began the exit during this stop.
		if err := unix.PtraceCont(pid, pending); err != nil && !errors.Is(err, unix.ESRCH) {
			return fmt.Errorf("resume: %w", err)
		}
		status, err := nextStop(pid)
		if err != nil || status.TrapCause() == unix.PTRACE_EVENT_EXIT {
			return err
		}
		pending = int(status.StopSignal())
	}
}

func nextStop(pid int) (unix.WaitStatus, error) {
	var status unix.WaitStatus
	if _, err := unix.Wait4(pid, &status, 0, nil); err != nil {
		return 0, fmt.Errorf("wait: %w", err)
	}
	if !status.Stopped() {
		return 0, errors.New("the process ended without stopping")
	}
	return status, nil
}
