package nettest

// What it takes to run sandboxes under containerd's CRI on a host.
const (
	ContainerdSocket = "/run/containerd/containerd.sock"
	// CRIConfig takes plugins from /run/plugins and networks from /var/lib/net.d.
	CRIConfig = `version = 2
		disabled_plugins = ["io.containerd.internal.v1.opt"]
		[plugins."io.containerd.grpc.v1.cri"]
		sandbox_image = "localhost/pause:test"
		disable_cgroup = true
		disable_apparmor = true
		restrict_oom_score_adj = true
		containerd = {snapshotter = "native"}
		cni = {bin_dir = "/run/plugins", conf_dir = "/var/lib/net.d"}`
	// ImportPause is a script that makes the sandboxes' image.
	ImportPause = `mkdir -p /run/image/root; cd /run/image; cp /bin/busybox root; tar -C root -cf layer.tar busybox
		printf '{"os": "linux", "architecture": "%s", "config": {"Entrypoint": ["/busybox", "sleep", "600"]}, "rootfs": {"type": "layers", "diff_ids": ["sha256:%s"]}}' \
			$(dpkg --print-architecture) $(sha256sum layer.tar | cut -c-64) >config.json
		echo '[{"Config": "config.json", "RepoTags": ["localhost/pause:test"], "Layers": ["layer.tar"]}]' >manifest.json
		tar -c config.json manifest.json layer.tar | ctr -n k8s.io image import --snapshotter native -`
	// EndCRITasks is a script for clean-up. Only this way does runc remove its cgroups, which are the machine's.
	EndCRITasks = "ctr -n k8s.io task ls -q | xargs -r -n 1 ctr -n k8s.io task rm -f"
)
