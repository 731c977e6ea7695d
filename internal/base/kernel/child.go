package kernel

import (
	"math"
	"os"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"unsafe"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// The kernel removes a link in a millisecond or two, but then blocks the calling process for about twenty more, until no
// packet can be using the link's memory. Asynchronous link deletion avoids that wait: a child process sends the request
// on a shared socket and is blocked instead, while this process reads the kernel's early answer.

// AsyncLinkDeletion allows DeleteLinkAsync and Detach to start children. Only a program that exits in a moment may set
// it, since init then reaps them. A long-running program would collect zombies.
var AsyncLinkDeletion bool

var canLeaveChildren = sync.OnceValue(func() bool {
	// The child needs close_range. Every kernel that sends the early answer has that, so nothing is lost without it.
	return !DeleteEcho.Disabled() && unix.CloseRange(math.MaxUint32, math.MaxUint32, 0) == nil && orphansAreReaped()
})

// orphansAreReaped reports whether PID 1 is known to reap orphans. A machine's own init does, but a container's first
// process may be any program.
func orphansAreReaped() bool {
	const initialPIDNamespace = 0xeffffffc
	var own unix.Stat_t
	if unix.Stat("/proc/self/ns/pid", &own) == nil && own.Ino == initialPIDNamespace {
		return true
	}
	// If /proc was mounted in an outer PID namespace, it lists several PIDs here, and its PID 1 is not ours.
	status, _ := os.ReadFile("/proc/self/status")
	if !strings.Contains(string(status), "\nNSpid:\t"+strconv.Itoa(os.Getpid())+"\n") {
		return false
	}
	first, _ := os.ReadFile("/proc/1/comm")
	reapers := []string{"systemd", "init", "tini", "docker-init", "dumb-init", "catatonit"}
	return slices.Contains(reapers, strings.TrimSpace(string(first)))
}

// DeleteLinkAsync deletes a link without waiting for the kernel's clean-up. If it returns true, the link is gone, along
// with its peer, its name and its routes. Otherwise the caller must delete the link in the usual way, which also gives
// the reason for a failure.
func DeleteLinkAsync(index int) (gone bool) {
	if !AsyncLinkDeletion || !canLeaveChildren() {
		return false
	}
	socket, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_CLOEXEC, unix.NETLINK_ROUTE)
	if err != nil {
		return false
	}
	defer unix.Close(socket)
	request, header := nl.NewNetlinkRequest(unix.RTM_DELLINK, unix.NLM_F_ACK|unix.NLM_F_ECHO), nl.NewIfInfomsg(unix.AF_UNSPEC)
	header.Index = int32(index)
	request.AddData(header)
	pid := startDeleter(socket, request.Serialize())
	if pid == 0 {
		return false
	}
	// The pidfd reports the end of the child, which leaves no answer if it is killed.
	child, err := unix.PidfdOpen(pid, 0)
	if err != nil {
		return false
	}
	defer unix.Close(child)
	for buffer := make([]byte, 8192); ; {
		events := []unix.PollFd{{Fd: int32(socket), Events: unix.POLLIN}, {Fd: int32(child), Events: unix.POLLIN}}
		if _, err := unix.Poll(events, -1); err == unix.EINTR {
			continue
		}
		size, _, err := unix.Recvfrom(socket, buffer, unix.MSG_DONTWAIT)
		messages, parseErr := syscall.ParseNetlinkMessage(buffer[:max(size, 0)])
		if err != nil || parseErr != nil {
			return false
		}
		for _, message := range messages {
			if message.Header.Type == unix.NLMSG_ERROR {
				// Linux before 6.2 sends no early answer, only this acknowledgement after the wait.
				return nl.NativeEndian().Uint32(message.Data) == 0
			} else if message.Header.Type == unix.RTM_DELLINK && nl.DeserializeIfInfomsg(message.Data).Index == header.Index {
				return true
			}
		}
	}
}

// startDeleter starts the child that sends the request, and returns its PID, or 0 on failure. All signals are blocked in
// the child, since Go's handlers could not run there.
func startDeleter(socket int, request []byte) int {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	var all, before unix.Sigset_t
	for i := range all.Val {
		all.Val[i] = ^all.Val[i]
	}
	if unix.PthreadSigmask(unix.SIG_SETMASK, &all, &before) != nil {
		return 0
	}
	pid := forkAndWrite(uintptr(socket), &request[0], uintptr(len(request)))
	_ = unix.PthreadSigmask(unix.SIG_SETMASK, &before, nil)
	return int(pid)
}

// forkAndWrite forks a child that closes all other files, writes data to fd and exits. Closing them means that nobody
// waits for the child's output or its locks. The child has no Go runtime, so like that of syscall.ForkExec it may
// only make raw system calls.
//
//go:nosplit
//go:norace
func forkAndWrite(fd uintptr, data *byte, size uintptr) uintptr {
	flags, stack := uintptr(unix.SIGCHLD), uintptr(0)
	if runtime.GOARCH == "s390x" {
		flags, stack = stack, flags
	}
	pid, _, errno := syscall.RawSyscall6(unix.SYS_CLONE, flags, stack, 0, 0, 0, 0)
	if errno != 0 {
		return 0
	} else if pid != 0 {
		return pid
	}
	_, _, _ = syscall.RawSyscall6(unix.SYS_CLOSE_RANGE, 0, fd-1, 0, 0, 0, 0)
	_, _, _ = syscall.RawSyscall6(unix.SYS_CLOSE_RANGE, fd+1, math.MaxUint32, 0, 0, 0, 0)
	_, _, _ = syscall.RawSyscall6(unix.SYS_WRITE, fd, uintptr(unsafe.Pointer(data)), size, 0, 0, 0)
	for {
		_, _, _ = syscall.RawSyscall6(unix.SYS_EXIT_GROUP, 0, 0, 0, 0, 0, 0)
	}
}

// Detach starts this program again under another name, as a child that outlives the caller, and reports whether it did.
// The child holds no lock or pipe, and is started only where init will reap it.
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
