package agent

import (
	"context"
	"net"
	"os"
	"strings"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	api "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/cleatnet/cleat/internal/testkit/expect"
	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

// startContainerd gives it a PID namespace, so that no shim outlives it.
func (n *node) startContainerd() *nettest.Daemon {
	n.t.Helper()
	daemon := n.Start(nil, "unshare", "--pid", "--kill-child", "--mount-proc", "--propagation=unchanged", "containerd", "--log-level=warn", "--config=/run/containerd.toml")
	n.t.Cleanup(func() {
		if !daemon.Ended() {
			_, _ = n.Try(nettest.EndCRITasks)
		}
		if n.t.Failed() {
			n.t.Logf("containerd:\n%s", daemon.Log())
		}
	})
	n.awaitThat("test -S %s; ctr version", nettest.ContainerdSocket)
	return daemon
}

// runSandbox does what a kubelet would, and returns the sandbox's ID.
func (n *node) runSandbox(name string) string {
	n.t.Helper()
	conn, err := grpc.NewClient("passthrough:containerd", grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithContextDialer(func(context.Context, string) (conn net.Conn, err error) {
			err = n.Do(func() error {
				conn, err = net.Dial("unix", nettest.ContainerdSocket)
				return err
			})
			return conn, err
		}))
	if err != nil {
		n.t.Fatal(err)
	}
	defer conn.Close()
	nettest.Eventually(n.t, "the image", func() bool {
		answer, _ := api.NewImageServiceClient(conn).ListImages(n.t.Context(), new(api.ListImagesRequest))
		return len(answer.GetImages()) > 0
	})
	answer, err := api.NewRuntimeServiceClient(conn).RunPodSandbox(n.t.Context(), &api.RunPodSandboxRequest{Config: &api.PodSandboxConfig{
		Metadata: &api.PodSandboxMetadata{Name: name, Namespace: "default", Uid: name}, Hostname: name,
		Linux: new(api.LinuxPodSandboxConfig), PortMappings: []*api.PortMapping{{HostPort: 8080, ContainerPort: 80}},
	}})
	if err != nil {
		n.t.Fatal(err)
	}
	return answer.PodSandboxId
}

func TestContainerdLosesItsState(t *testing.T) {
	t.Parallel()
	n := standalone(t, "--cri-grace=1s", "-v=1")
	plain := n.pod("plain", local, 8082)
	before := withoutStores(n.Snapshot())
	// The agent must see the namespaces that containerd pins.
	n.Sh("mount --make-shared /run; mount --make-shared /var/lib")
	n.Must(func() error { return os.Symlink(n.BinDir, "/run/plugins") })
	n.WriteFile("/run/containerd.toml", nettest.CRIConfig)
	n.WriteFile(confDir+"/10-local.conflist", strings.Replace(local, "1.1.0", "1.0.0", 1))
	containerd := n.startContainerd()
	n.Sh("%s", nettest.ImportPause)
	id := n.runSandbox("web")
	rounds := func(count int) {
		t.Helper()
		count += strings.Count(n.agent.Log(), "job=sandboxes")
		nettest.Eventually(t, "the agent's questions", func() bool { return strings.Count(n.agent.Log(), "job=sandboxes") >= count })
	}
	// A sandbox whose process has ended is still listed, and its DEL is to come.
	n.awaitThat(nettest.EndCRITasks) // containerd may be deleting the task too, which fails the first try.
	rounds(4)
	containerd.Kill()
	rounds(4)
	expect.Equal(t, "the sandbox while its runtime is down", n.States()[id], "alive")

	n.Sh("mv /var/lib/containerd /var/lib/lost; mv /run/containerd /run/lost; rm -r /var/lib/cni/results")
	n.startContainerd()
	n.awaitLog("event=reap container=" + id)
	expect.Contains(t, n.agent.Log(), "the runtime at "+nettest.ContainerdSocket+" once listed its sandbox")
	rounds(1)
	expect.Equal(t, "changes", difference(before, withoutStores(n.Snapshot())), "")
	wantPublished(plain, 8082)
}
