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

	"github.com/cleatnet/cleat/internal/nettest"
)

const (
	containerdSocket = "/run/containerd/containerd.sock"
	containerdConfig = `version = 2
		disabled_plugins = ["io.containerd.internal.v1.opt"]
		[plugins."io.containerd.grpc.v1.cri"]
		sandbox_image = "localhost/pause:test"
		disable_cgroup = true
		disable_apparmor = true
		restrict_oom_score_adj = true
		containerd = {snapshotter = "native"}
		cni = {bin_dir = "/run/plugins", conf_dir = "` + confDir + `"}`
	importPause = `mkdir -p /run/image/root; cd /run/image; cp /bin/busybox root; tar -C root -cf layer.tar busybox
		printf '{"os": "linux", "architecture": "%s", "config": {"Entrypoint": ["/busybox", "sleep", "600"]}, "rootfs": {"type": "layers", "diff_ids": ["sha256:%s"]}}' \
			$(dpkg --print-architecture) $(sha256sum layer.tar | cut -c-64) >config.json
		echo '[{"Config": "config.json", "RepoTags": ["localhost/pause:test"], "Layers": ["layer.tar"]}]' >manifest.json
		tar -c config.json manifest.json layer.tar | ctr -n k8s.io image import --snapshotter native -`
	// Only this way does runc remove its cgroups, which are the machine's.
	endTasks = "ctr -n k8s.io task ls -q | xargs -r -n 1 ctr -n k8s.io task rm -f"
)

// startContainerd gives it a PID namespace, so that no shim outlives it.
func (n *node) startContainerd() *nettest.Daemon {
	n.t.Helper()
	daemon := n.Start(nil, "unshare", "--pid", "--kill-child", "--mount-proc", "--propagation=unchanged", "containerd", "--log-level=warn", "--config=/run/containerd.toml")
	n.t.Cleanup(func() {
		if !daemon.Ended() {
			_, _ = n.Try(endTasks)
		}
		if n.t.Failed() {
			n.t.Logf("containerd:\n%s", daemon.Log())
		}
	})
	n.awaitThat("test -S %s; ctr version", containerdSocket)
	return daemon
}

// runSandbox does what a kubelet would, and returns the sandbox's ID.
func (n *node) runSandbox(name string) string {
	n.t.Helper()
	conn, err := grpc.NewClient("passthrough:containerd", grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithContextDialer(func(context.Context, string) (conn net.Conn, err error) {
			err = n.Do(func() error {
				conn, err = net.Dial("unix", containerdSocket)
				return err
			})
			return conn, err
		}))
	if err != nil {
		n.t.Fatal(err)
	}
	defer conn.Close()
	await(n.t, "the image", func() bool {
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
	n.write("/run/containerd.toml", containerdConfig)
	n.write(confDir+"/10-local.conflist", strings.Replace(local, "1.1.0", "1.0.0", 1))
	containerd := n.startContainerd()
	n.Sh("%s", importPause)
	id := n.runSandbox("web")
	rounds := func(count int) {
		t.Helper()
		count += strings.Count(n.agent.Log(), "job=sandboxes")
		await(t, "the agent's questions", func() bool { return strings.Count(n.agent.Log(), "job=sandboxes") >= count })
	}
	// A sandbox whose process has ended is still listed, and its DEL is to come.
	n.awaitThat(endTasks) // containerd may be deleting the task too, which fails the first try.
	rounds(4)
	containerd.Kill()
	rounds(4)
	wantEqual(t, "the sandbox while its runtime is down", n.States()[id], "alive")

	n.Sh("mv /var/lib/containerd /var/lib/lost; mv /run/containerd /run/lost; rm -r /var/lib/cni/results")
	n.startContainerd()
	n.awaitLog("event=reap container=" + id)
	wantIn(t, n.agent.Log(), "the runtime at "+containerdSocket+" once listed its sandbox")
	rounds(1)
	wantEqual(t, "changes", difference(before, withoutStores(n.Snapshot())), "")
	plain.isPublished(8082)
}
