package runtimes

import (
	"context"
	"net"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	api "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

// cri is a host where containerd's daemon itself calls the plugins, as it does for a kubelet.
type cri struct {
	*host
	api.RuntimeServiceClient
}

func newCRI(t *testing.T, conflist string) cri {
	t.Helper()
	return newCRIFrom(t, "/usr/bin", conflist)
}

// newCRIFrom runs the containerd and the shim that are in dir.
func newCRIFrom(t *testing.T, dir, conflist string) cri {
	t.Helper()
	h := newHost(t)
	h.Sh("ln -s /opt/cni/bin /run/plugins; mkdir /var/lib/net.d")
	h.writeFile("/var/lib/net.d/10-test.conflist", conflist)
	h.writeFile("/run/containerd.toml", nettest.CRIConfig)
	h.Start([]string{"PATH=" + dir + ":/usr/sbin:/usr/bin:/sbin:/bin"}, dir+"/containerd", "--config=/run/containerd.toml")
	nettest.Eventually(t, "containerd", func() bool {
		_, err := h.Try("test -S " + nettest.ContainerdSocket + "; ctr version")
		return err == nil
	})
	t.Cleanup(func() { _, _ = h.Try(nettest.EndCRITasks) })
	h.Sh("%s", nettest.ImportPause)

	conn, err := grpc.NewClient("passthrough:containerd", grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithContextDialer(func(context.Context, string) (conn net.Conn, err error) {
			err = h.Do(func() error {
				conn, err = net.Dial("unix", nettest.ContainerdSocket)
				return err
			})
			return conn, err
		}))
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = conn.Close() })
	nettest.Eventually(t, "the image", func() bool {
		answer, _ := api.NewImageServiceClient(conn).ListImages(t.Context(), new(api.ListImagesRequest))
		return len(answer.GetImages()) > 0
	})
	return cri{h, api.NewRuntimeServiceClient(conn)}
}

func (c cri) tryRun(name string) (*api.RunPodSandboxResponse, error) {
	return c.RunPodSandbox(c.t.Context(), &api.RunPodSandboxRequest{Config: &api.PodSandboxConfig{
		Metadata: &api.PodSandboxMetadata{Name: name, Namespace: "default", Uid: name}, Hostname: name, Linux: new(api.LinuxPodSandboxConfig),
	}})
}

func (c cri) run(name string) (stop func()) {
	c.t.Helper()
	sandbox, err := c.tryRun(name)
	if err != nil {
		c.t.Fatalf("run sandbox %s: %v", name, err)
	}
	return func() {
		c.t.Helper()
		if _, err := c.StopPodSandbox(c.t.Context(), &api.StopPodSandboxRequest{PodSandboxId: sandbox.PodSandboxId}); err != nil {
			c.t.Fatalf("stop sandbox %s: %v", name, err)
		}
	}
}
