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

// The kernel caches the net/ipv4 and net/ipv6 of every namespace under one hash,
// so walking either name costs more with each container. The host's are walked once.
var home struct {
	sync.Mutex
	inode uint64
	dirs  map[string]int
}

// StayHome declares that the process lives in the calling thread's namespace.
func StayHome() {
	home.Lock()
	defer home.Unlock()
	home.inode, _ = ownInode()
	home.dirs = map[string]int{}
}

func (s Sysctl) open(mode int) (*os.File, error) {
	dir, path := unix.AT_FDCWD, "/proc/sys/"+string(s)
	if parts := strings.SplitN(string(s), "/", 3); len(parts) == 3 && parts[0] == "net" {
		if fd, ok := homeDir(parts[1]); ok {
			dir, path = fd, parts[2]
		}
	}
	fd, err := unix.Openat(dir, path, mode|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	return os.NewFile(uintptr(fd), string(s)), nil
}

func homeDir(name string) (fd int, ok bool) {
	home.Lock()
	defer home.Unlock()
	if inode, err := ownInode(); err != nil || inode != home.inode {
		return 0, false
	}
	if fd, ok = home.dirs[name]; ok {
		return fd, true
	}
	fd, err := unix.Open("/proc/sys/net/"+name, unix.O_PATH|unix.O_CLOEXEC, 0)
	if err == nil {
		home.dirs[name] = fd
	}
	return fd, err == nil
}

// Ensure writes the value unless it is set already.
func (s Sysctl) Ensure(value string) error {
	if current, err := s.Get(); err == nil && current == value {
		return nil
	}
	return s.Set(value)
}
