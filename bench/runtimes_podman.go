package main

import (
	"fmt"
	"time"

	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

const (
	// The vfs driver works on any file system, and the default parent cgroup would stay on the machine.
	podmanCommand = "podman --storage-driver vfs "
	podmanRun     = podmanCommand + "run --rm --cgroups no-conmon --cgroup-parent . "
	podmanBusybox = " --rootfs /var/lib/rootfs /bin/busybox "
	podmanNetwork = "--network web -p 8080:80"
	// The ulimits and the limit on processes may be more than the machine can grant.
	podmanSetUp = `mkdir -p /etc/cni /etc/containers /var/lib/rootfs/bin
		for dir in /etc/cni /dev/shm; do mount -t tmpfs tmpfs $dir; done
		cp /bin/busybox /var/lib/rootfs/bin
		cat >/etc/containers/containers.conf <<-END
		containers = {default_ulimits = [], pids_limit = 0}
		engine = {cgroup_manager = "cgroupfs", events_logger = "none"}
		network = {network_backend = "cni", cni_plugin_dirs = ["%s"]}
		END
		` + podmanCommand + "network create web"
)

// measurePodman times a container that does nothing, on the network that Podman writes itself.
func measurePodman(t nettest.TB, opts options, installed string) (string, error) {
	ours, theirs := bootPodman(t, installed), bootPodman(t, opts.reference)
	run := func(h *nettest.Host, network string) func() (time.Duration, error) {
		return func() (time.Duration, error) {
			time.Sleep(100 * time.Millisecond) // The last container's conmon is still tidying up.
			start := time.Now()
			_, err := h.Try(podmanRun + network + podmanBusybox + "true")
			return time.Since(start), err
		}
	}
	return race("`podman run --rm -p 8080:80`, "+says("podman", "--version"), opts.rounds,
		contender{"Cleat", run(ours, podmanNetwork)},
		contender{"Reference plugins", run(theirs, podmanNetwork)},
		contender{"No network and no port", run(ours, "--network none")})
}

// bootPodman returns a host on which a published port has answered from outside.
func bootPodman(t nettest.TB, binDir string) *nettest.Host {
	h := nettest.NewHost(t, binDir)
	h.PrivateEtc()
	h.Sh(podmanSetUp, binDir)
	t.Cleanup(func() { _, _ = h.Try(podmanCommand + "rm -f -t 0 --all") })
	outside := h.Uplink()
	h.Sh("%s", podmanRun+"-d --name proof "+podmanNetwork+podmanBusybox+"nc -ll -p 80 -e /bin/busybox echo -n proof")
	nettest.Eventually(t, fmt.Sprintf("a port that the plugins in %s published", binDir), func() bool {
		reply, _ := outside.Fetch("tcp", nettest.HostV4, 8080, time.Second)
		return reply.Name == "proof"
	})
	h.Sh("%s", podmanCommand+"rm -f -t 0 proof")
	return h
}
