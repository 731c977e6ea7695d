package kernel

import (
	"errors"
	"fmt"
	"path/filepath"
	"runtime"
	"slices"

	"golang.org/x/sys/unix"
)

const ownNamespace = "/proc/thread-self/ns/net"

// Namespace is an open network namespace. The namespace exists at least until Close.
type Namespace struct{ fd int }

// OpenNamespace opens the network namespace at path.
func OpenNamespace(path string) (*Namespace, error) {
	// A stale path can lead anywhere, and opening a device can have effects.
	var fs unix.Statfs_t
	if err := unix.Statfs(path, &fs); err != nil {
		return nil, fmt.Errorf("open %q: %w", path, err)
	}
	if fs.Type != unix.NSFS_MAGIC {
		return nil, fmt.Errorf("%q is not a namespace", path)
	}
	fd, err := unix.Open(path, unix.O_RDONLY|unix.O_CLOEXEC|unix.O_NONBLOCK, 0)
	if err != nil {
		return nil, fmt.Errorf("open %q: %w", path, err)
	}
	if kind, err := unix.IoctlRetInt(fd, unix.NS_GET_NSTYPE); err != nil || kind != unix.CLONE_NEWNET {
		_ = unix.Close(fd)
		return nil, fmt.Errorf("%q is not a network namespace", path)
	}
	return &Namespace{fd}, nil
}

// OpenOwnNamespace opens the network namespace of the calling thread.
func OpenOwnNamespace() (*Namespace, error) { return OpenNamespace(ownNamespace) }

// FD returns the descriptor, for netlink requests that name the namespace.
func (n *Namespace) FD() int { return n.fd }

// Close releases the namespace.
func (n *Namespace) Close() { _ = unix.Close(n.fd) }

// Do runs fn with the calling thread inside the namespace.
func (n *Namespace) Do(fn func() error) error {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	home, err := unix.Open(ownNamespace, unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return fmt.Errorf("open %s: %w", ownNamespace, err)
	}
	defer unix.Close(home)
	if err := unix.Setns(n.fd, unix.CLONE_NEWNET); err != nil {
		return fmt.Errorf("enter the container's namespace: %w", err)
	}
	defer func() {
		// Continuing would make changes that are meant for the host inside the container.
		if err := unix.Setns(home, unix.CLONE_NEWNET); err != nil {
			panic(fmt.Errorf("return to the host's namespace: %w", err))
		}
	}()
	return fn()
}

// Identity tells namespaces apart. The kernel reuses an inode at once, and a
// cookie only after a reboot. Cookie is zero where the kernel has none.
type Identity struct {
	Cookie uint64 `json:"cookie,omitempty"`
	Inode  uint64 `json:"inode"`
}

// Matches reports whether the two may be the same namespace. False is certain, but true is certain
// only if both have a cookie.
func (i Identity) Matches(other Identity) bool {
	return i.Inode == other.Inode && (i.Cookie == 0 || other.Cookie == 0 || i.Cookie == other.Cookie)
}

// Identity returns the namespace's identity.
func (n *Namespace) Identity() (identity Identity, err error) {
	err = n.Do(func() error {
		identity, err = OwnIdentity()
		return err
	})
	return identity, err
}

// OwnIdentity returns the identity of the calling thread's namespace.
func OwnIdentity() (Identity, error) {
	var stat unix.Stat_t
	if err := unix.Stat(ownNamespace, &stat); err != nil {
		return Identity{}, fmt.Errorf("stat %s: %w", ownNamespace, err)
	}
	identity := Identity{Inode: stat.Ino}
	if NamespaceCookie.Disabled() {
		return identity, nil
	}
	socket, err := unix.Socket(unix.AF_UNIX, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return Identity{}, fmt.Errorf("open a socket: %w", err)
	}
	defer unix.Close(socket)
	identity.Cookie, err = unix.GetsockoptUint64(socket, unix.SOL_SOCKET, unix.SO_NETNS_COOKIE)
	if err != nil && !errors.Is(err, unix.ENOPROTOOPT) {
		return Identity{}, fmt.Errorf("read the namespace's cookie: %w", err)
	}
	return identity, nil
}

// InInitialNamespace reports whether the calling thread is in the namespace
// that the machine booted with. Only that one has the machine-wide sysctls.
func InInitialNamespace() bool {
	_, err := Sysctl("net/core/netdev_max_backlog").Get()
	return err == nil
}

// HasProcess reports whether some process that the caller can see is provably in the namespace.
func (i Identity) HasProcess() bool {
	paths := ProcessNamespaces()
	return i.Cookie != 0 && slices.ContainsFunc(paths, func(path string) bool {
		if stat := new(unix.Stat_t); unix.Stat(path, stat) != nil || stat.Ino != i.Inode {
			return false
		}
		ns, err := OpenNamespace(path)
		if err != nil {
			return false
		}
		defer ns.Close()
		found, _ := ns.Identity()
		return found == i
	})
}

// InNewNamespace runs fn on a thread in a new network namespace. Programs that
// fn starts stay there, and the thread ends with fn.
func InNewNamespace(fn func() error) error {
	done := make(chan error)
	var run func()
	run = func() {
		runtime.LockOSThread()
		if unix.Gettid() == unix.Getpid() {
			// The main thread cannot exit, and /proc/self shows its namespace. While this goroutine keeps it locked, the
			// new goroutine gets another thread.
			defer runtime.UnlockOSThread()
			relay := make(chan struct{})
			go func() { run(); close(relay) }()
			<-relay
			return
		}
		if err := unix.Unshare(unix.CLONE_NEWNET); err != nil {
			done <- fmt.Errorf("make a network namespace: %w", err)
			return
		}
		done <- fn()
	}
	go run()
	return <-done
}

// ProcessNamespaces returns the path of the network namespace of each process that the caller can see.
func ProcessNamespaces() []string {
	// With the whole path as its pattern, Glob would also list two directories of every process.
	paths, _ := filepath.Glob("/proc/[0-9]*")
	for i := range paths {
		paths[i] += "/ns/net"
	}
	return paths
}
