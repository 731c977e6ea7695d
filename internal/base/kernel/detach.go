package kernel

import (
	"math"
	"os"
	"syscall"

	"golang.org/x/sys/unix"
)

// Detach starts this program again under another name, to outlive the caller, and reports whether it has.
// Like a courier, the child holds no lock or pipe, and is only started where init will reap it.
func Detach(name string, input []byte) (started bool) {
	// A runtime may have left a file open that it waits to see closed.
	if !AsyncLinkDeletion || !canLeaveChildren() || unix.CloseRange(3, math.MaxUint32, unix.CLOSE_RANGE_CLOEXEC) != nil {
		return false
	}
	// A pipe would hold up the caller if the input were large.
	fd, err := unix.MemfdCreate(name, unix.MFD_CLOEXEC)
	if err != nil {
		return false
	}
	stdin := os.NewFile(uintptr(fd), name)
	defer stdin.Close()
	if _, err := stdin.WriteAt(input, 0); err != nil {
		return false
	}
	null, err := os.OpenFile(os.DevNull, os.O_WRONLY, 0)
	if err != nil {
		return false
	}
	defer null.Close()
	// os.StartProcess would first fork once more, to try the kernel's pidfds.
	_, err = syscall.ForkExec("/proc/self/exe", []string{name}, &syscall.ProcAttr{
		Dir: "/", Files: []uintptr{stdin.Fd(), null.Fd(), null.Fd()}, Sys: &syscall.SysProcAttr{Setsid: true},
	})
	return err == nil
}
