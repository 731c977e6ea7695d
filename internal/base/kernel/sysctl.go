package kernel

import (
	"fmt"
	"io"
	"os"
	"strings"
	"sync"

	"golang.org/x/sys/unix"
)

// Sysctl is a path below /proc/sys. Those under net/ belong to the namespace
// of the calling thread.
type Sysctl string

// LinkSysctl names a setting of one link, for the family "ipv4" or "ipv6".
func LinkSysctl(family, link, setting string) Sysctl {
	return Sysctl("net/" + family + "/conf/" + link + "/" + setting)
}

// Forwarding returns the sysctl that turns on forwarding for a family.
func Forwarding(family Family) Sysctl {
	return Pick[Sysctl](family, "net/ipv4/ip_forward", "net/ipv6/conf/all/forwarding")
}

// Get returns the value, with each run of white space as one space.
func (s Sysctl) Get() (string, error) {
	var data []byte
	file, err := s.open(unix.O_RDONLY)
	if err == nil {
		defer file.Close()
		data, err = io.ReadAll(file)
	}
	if err != nil {
		return "", fmt.Errorf("read sysctl %s: %w", s, err)
	}
	return strings.Join(strings.Fields(string(data)), " "), nil
}

// Set writes the value.
func (s Sysctl) Set(value string) error {
	file, err := s.open(unix.O_WRONLY)
	if err == nil {
		defer file.Close()
		_, err = file.WriteString(value)
	}
	if err != nil {
		return fmt.Errorf("set sysctl %s to %q: %w", s, value, err)
	}
	return nil
}

// ownProc is the descriptor of a private /proc mount that is attached nowhere, or -1 if none can be made.
//
// In the shared /proc, the net/ipv4 and net/ipv6 directories of all namespaces are cached under one hash value, so each
// look-up costs more with every container on the host.
var ownProc = sync.OnceValue(func() int {
	var shared unix.Statfs_t
	if unix.Statfs("/proc/sys/net", &shared) != nil || shared.Flags&unix.ST_RDONLY != 0 {
		return -1 // Whoever made it read-only meant that.
	}
	context, err := unix.Fsopen("proc", unix.FSOPEN_CLOEXEC)
	if err != nil {
		return -1
	}
	defer unix.Close(context)
	if unix.FsconfigCreate(context) != nil {
		return -1
	}
	mount, err := unix.Fsmount(context, unix.FSMOUNT_CLOEXEC, 0)
	if err != nil {
		return -1
	}
	return mount
})

// PrepareSysctls mounts the private /proc now, so that the first use of a Sysctl does not wait for it.
func PrepareSysctls() { ownProc() }

func (s Sysctl) open(mode int) (*os.File, error) {
	dir, path := ownProc(), "sys/"+string(s)
	if dir < 0 {
		dir, path = unix.AT_FDCWD, "/proc/"+path
	}
	fd, err := unix.Openat(dir, path, mode|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	return os.NewFile(uintptr(fd), string(s)), nil
}

// Ensure writes the value unless it is set already.
func (s Sysctl) Ensure(value string) error {
	if current, err := s.Get(); err == nil && current == value {
		return nil
	}
	return s.Set(value)
}
