package kernel

import "golang.org/x/sys/unix"

// CloseInBackground calls closeFile, but leaves the last reference to the file with the kernel, so that the caller does
// not wait for the file to be released.
//
// The file is sent over a socket pair, along with the receiving end. That makes a reference cycle, which the kernel's
// garbage collector frees: in the background from Linux 6.9 on, and before that in the close below. Either way the file
// is gone within milliseconds. If anything here fails, the caller's close merely waits.
func CloseInBackground(fd int, closeFile func()) {
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		closeFile()
		return
	}
	_ = unix.Sendmsg(pair[0], nil, unix.UnixRights(fd, pair[1]), nil, unix.MSG_DONTWAIT)
	closeFile()
	_ = unix.Close(pair[1])
	_ = unix.Close(pair[0])
}
