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

// The kernel removes a link in a millisecond or two, and then holds the process that
// asked for some twenty more, until no packet can be using the memory. A courier is a
// child that asks in this process's place, on a socket that they share, and sits that out.

// AsyncLinkDeletion is set by a program that exits in a moment, and so leaves its children to init.
// One that lives on would gather them as zombies.
var AsyncLinkDeletion bool

var canLeaveChildren = sync.OnceValue(func() bool {
	// The child needs close_range, which is older than the echo that makes it worth having.
	return !DeleteEcho.Disabled() && unix.CloseRange(math.MaxUint32, math.MaxUint32, 0) == nil && orphansAreReaped()
})

// orphansAreReaped is true of a machine's own init. A container's first process may be anything.
func orphansAreReaped() bool {
	const initialPIDNamespace = 0xeffffffc
	var own unix.Stat_t
	if unix.Stat("/proc/self/ns/pid", &own) == nil && own.Ino == initialPIDNamespace {
		return true
	}
	// A /proc that was mounted in an outer namespace lists several PIDs here, and shows another first process.
	status, _ := os.ReadFile("/proc/self/status")
	if !strings.Contains(string(status), "\nNSpid:\t"+strconv.Itoa(os.Getpid())+"\n") {
		return false
	}
	first, _ := os.ReadFile("/proc/1/comm")
	return slices.Contains([]string{"systemd", "init", "tini", "docker-init", "dumb-init", "catatonit"}, strings.TrimSpace(string(first)))
}

// DeleteLinkAsync reports whether the link is gone from the caller's namespace, with its
// peer, its name and its routes. If not, the caller must delete it, and learns the reason then.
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
	// This says when the courier has ended, which it may do with no answer if it is killed.
	child, err := unix.PidfdOpen(pid, 0)
	if err != nil {
		return false
	}
	defer unix.Close(child)
	for buffer := make([]byte, 8192); ; {
		if _, err := unix.Poll([]unix.PollFd{{Fd: int32(socket), Events: unix.POLLIN}, {Fd: int32(child), Events: unix.POLLIN}}, -1); err == unix.EINTR {
			continue
		}
		size, _, err := unix.Recvfrom(socket, buffer, unix.MSG_DONTWAIT)
		messages, parseErr := syscall.ParseNetlinkMessage(buffer[:max(size, 0)])
		if err != nil || parseErr != nil {
			return false
		}
		for _, message := range messages {
			if message.Header.Type == unix.NLMSG_ERROR { // Linux before 6.2 has no echo, and this comes after the wait.
				return nl.NativeEndian().Uint32(message.Data) == 0
			} else if message.Header.Type == unix.RTM_DELLINK && nl.DeserializeIfInfomsg(message.Data).Index == header.Index {
				return true
			}
		}
	}
}

// startDeleter starts a courier and returns its PID, or 0. It has every signal blocked, since no handler of Go's could run in it.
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

// forkAndWrite has a child close all else, write, and exit. Nobody then waits for its output or its
// locks. The child has no Go runtime: like that of syscall.ForkExec, it may only make raw system calls.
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
