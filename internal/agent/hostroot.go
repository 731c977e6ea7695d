package agent

import (
	"errors"
	"fmt"
	"net"
	"os"

	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/cluster"
	"github.com/cleatnet/cleat/internal/cluster/kube"
)

// enterHost makes the host's root the agent's. It then sees the paths that the
// plugins recorded, and runs the iptables and the third-party plugins that they ran.
func (o *options) enterHost() error {
	if host := os.Getenv("KUBERNETES_SERVICE_HOST"); host != "" {
		o.access.Service = net.JoinHostPort(host, os.Getenv("KUBERNETES_SERVICE_PORT"))
	}
	// The descriptor stays open for good: the kubelet replaces the token in this directory.
	if account, err := unix.Open(kube.AccountDir, unix.O_PATH|unix.O_DIRECTORY|unix.O_CLOEXEC, 0); err == nil {
		o.access.Account = fmt.Sprintf("/proc/self/fd/%d", account)
	}
	if o.hostRoot == "" {
		return nil
	}
	if _, err := os.Stat(o.hostRoot + "/proc/self/ns/net"); err != nil {
		return cluster.Errorf("--host-root", "%w; mount the host's / there, with all that is mounted below it", err)
	}
	if err := errors.Join(unix.Chroot(o.hostRoot), unix.Chdir("/")); err != nil {
		return cluster.Errorf("--host-root", "enter %s (the container must be privileged): %w", o.hostRoot, err)
	}
	return nil
}
