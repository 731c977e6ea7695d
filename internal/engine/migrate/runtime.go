package migrate

import (
	"bytes"
	"cmp"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cni/resultcache"
	"github.com/cleatnet/cleat/internal/ledger"
)

// AnyRunning reports whether the runtime's cache has a container whose namespace still exists, whichever plugins attached it.
func AnyRunning() bool {
	for _, entry := range resultcache.All(resultcache.RuntimeDir) {
		// After a reboot, a path in /proc leads to some other process.
		if path := entry.Namespace(); strings.HasPrefix(path, "/proc/") {
			continue
		} else if ns, err := kernel.OpenNamespace(path); err == nil {
			ns.Close()
			return true
		}
	}
	return false
}

// Pods returns what the runtime's own cache says of containers, by their IDs.
func Pods() map[string]ledger.Pod {
	pods := map[string]ledger.Pod{}
	for _, entry := range resultcache.All(resultcache.RuntimeDir) {
		if entry.ContainerID == "" {
			continue
		}
		known := pods[entry.ContainerID]
		pods[entry.ContainerID] = ledger.Pod{
			Namespace: cmp.Or(entry.Arg("K8S_POD_NAMESPACE"), known.Namespace),
			Name:      cmp.Or(entry.Arg("K8S_POD_NAME"), known.Name),
			UID:       cmp.Or(entry.Arg("K8S_POD_UID"), known.UID),
		}
	}
	return pods
}

// Adding lists the containers that some plugin in this network namespace is
// running ADD for. complete is false where this process cannot see every plugin.
func Adding() (containerIDs []string, complete bool) {
	own, _ := os.Stat("/proc/thread-self/ns/net")
	isHere := func(path string) bool { other, _ := os.Stat(path); return os.SameFile(own, other) }
	processes, _ := filepath.Glob("/proc/[0-9]*")
	for _, process := range processes {
		data, _ := os.ReadFile(process + "/environ")
		if !bytes.Contains(data, []byte("CNI_COMMAND=ADD\x00")) {
			continue
		}
		// Some of its threads may be visiting the container.
		threads, _ := filepath.Glob(process + "/task/*/ns/net")
		for variable := range strings.SplitSeq(string(data), "\x00") {
			if id, ok := strings.CutPrefix(variable, "CNI_CONTAINERID="); ok && slices.ContainsFunc(threads, isHere) {
				containerIDs = append(containerIDs, id)
			}
		}
	}
	return containerIDs, seesAll()
}

// seesAll reports whether this process is among the host's, and may look into any of them.
func seesAll() bool {
	// The first PID namespace has a fixed inode, and so has the first user namespace.
	for path, first := range map[string]uint64{"/proc/self/ns/pid": 0xeffffffc, "/proc/self/ns/user": 0xeffffffd} {
		if stat := new(unix.Stat_t); unix.Stat(path, stat) != nil || stat.Ino != first {
			return false
		}
	}
	var capabilities [2]unix.CapUserData
	err := unix.Capget(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &capabilities[0])
	return err == nil && capabilities[0].Effective&(1<<unix.CAP_SYS_PTRACE) != 0
}

// Given is what a plugin's ADD gave a container.
type Given struct {
	Addresses []netip.Addr
	// MAC is nil if the result has none.
	MAC  net.HardwareAddr
	Time time.Time
}

// GivenByLink returns the latest result in the runtimes' caches for each link of the host's that a result names. A
// container cannot change those caches, so they can be trusted.
func GivenByLink() map[string]Given {
	all := map[string]Given{}
	// The second is cri-dockerd's.
	for _, dir := range []string{resultcache.RuntimeDir, "/var/lib/cni/cache/results"} {
		for path, entry := range resultcache.All(dir) {
			result, resultErr := entry.DecodeResult()
			info, err := os.Lstat(path)
			if err != nil || resultErr != nil || len(result.IPs) == 0 {
				continue
			}
			given := Given{Time: info.ModTime()}
			for _, ip := range result.IPs {
				given.Addresses = append(given.Addresses, ip.Address.Addr())
			}
			var links []string
			for _, in := range result.Interfaces {
				if in.Sandbox == "" {
					links = append(links, in.Name)
				} else if given.MAC == nil {
					given.MAC, _ = net.ParseMAC(in.MAC)
				}
			}
			for _, name := range links {
				if all[name].Time.Before(given.Time) {
					all[name] = given
				}
			}
		}
	}
	return all
}
