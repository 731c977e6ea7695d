package runtimes

import (
	"fmt"
	"testing"
)

// The vfs driver works on any file system.
const podmanCommand = "podman --storage-driver vfs"

var publish = fmt.Sprintf(" -p %d:80", hostPort)

// The ulimits and the limit on processes may be more than the machine can grant.
const containersConf = `
[containers]
default_ulimits = []
pids_limit = 0
[engine]
cgroup_manager = "cgroupfs"
events_logger = "none"
[network]
network_backend = "cni"
cni_plugin_dirs = ["/opt/cni/bin"]
`

// podman is a host that is set up for Podman's CNI back end.
type podman struct {
	*host
	command, runFlags string
}

func newPodman(t *testing.T) podman {
	t.Helper()
	p := setUpPodman(newHost(t), podmanCommand)
	// The default parent cgroup would stay on the machine.
	p.runFlags = "--cgroups no-conmon --cgroup-parent ."
	return p
}

func setUpPodman(h *host, command string) podman {
	h.t.Helper()
	p := podman{host: h, command: command}
	p.writeFile("/etc/containers/containers.conf", containersConf)
	p.t.Cleanup(func() { p.remove("--all") })
	return p
}

func (p podman) do(format string, args ...any) string {
	p.t.Helper()
	return p.Sh("%s %s", p.command, fmt.Sprintf(format, args...))
}

// run starts a server that answers with the container's name, and returns the container's ID.
func (p podman) run(name, flags string) string {
	p.t.Helper()
	id := p.do("run -d --name %s %s %s --rootfs %s %s %[1]s", name, p.runFlags, flags, rootfs, server)
	p.awaitServer(p.do("inspect -f {{.State.Pid}} %s", name))
	return id
}

// fetch returns what a server says to a container.
func (p podman) fetch(name, address string, port int) string {
	p.t.Helper()
	return p.do("exec %s /bin/busybox nc -w 10 %s %d", name, address, port)
}

func (p podman) remove(name string) {
	p.t.Helper()
	p.do("rm -f -t 0 %s", name)
}
