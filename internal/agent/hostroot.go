package agent

import (
	"fmt"
	"net"
	"os"

	"golang.org/x/sys/unix"

	programs "github.com/cleatnet/cleat/internal/base/program"
	"github.com/cleatnet/cleat/internal/cluster"
	"github.com/cleatnet/cleat/internal/cluster/kube"
)

// enterHost makes the host's root the agent's, and keeps the way to the pod's service account.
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
	if err := programs.EnterHost(o.hostRoot); err != nil {
		return cluster.Errorf("--host-root", "%w", err)
	}
	return nil
}
