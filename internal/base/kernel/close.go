package kernel

import "golang.org/x/sys/unix"

// CloseInBackground leaves the last reference to a file with the kernel, so that the
// caller's close does not wait for whatever the file's release waits for.
//
// The file is sent over a socket pair, along with the receiving end. That makes
// a cycle which nothing refers to, and the kernel collects it: in the background
// from Linux 6.9 on, and before that in the close below. Either way it is gone
// within milliseconds, and if anything here fails, the caller's close merely waits.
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
