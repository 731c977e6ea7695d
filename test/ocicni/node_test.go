package ocicni_test

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	types100 "github.com/containernetworking/cni/pkg/types/100"
	"github.com/google/go-cmp/cmp"

	"github.com/cleatnet/cleat/internal/testkit/nettest"
	"github.com/cleatnet/cleat/ocicni"
)

const (
	debian  = "/usr/lib/cni"
	results = "/var/lib/cni/results/"
)

// node is a throw-away host with a runtime's directories.
type node struct {
	*nettest.Host
	t *testing.T
	// conf is the configuration directory. extra is searched for plugins before BinDir.
	conf, extra string
	cni         ocicni.CNIPlugin
}

func newNode(t *testing.T, binDir string) *node {
	t.Helper()
	t.Parallel()
	return &node{Host: nettest.NewHost(t, binDir), t: t, conf: filepath.Join(t.TempDir(), "cni", "net.d"), extra: t.TempDir()}
}

// withEachMaker runs a test with Cleat's plugins, and with Debian's.
func withEachMaker(t *testing.T, test func(*testing.T, *node)) {
	t.Parallel()
	for name, dir := range map[string]string{"cleat": nettest.Plugins, "debian": debian} {
		t.Run(name, func(t *testing.T) { test(t, newNode(t, dir)) })
	}
}

// network returns a list with a masqueraded bridge on 10.21.n.0/24, and then more plugins.
func network(name, version string, n int, more ...string) string {
	return list(name, version, append([]string{fmt.Sprintf(`{"type": "bridge", "bridge": "br%[1]d", "isGateway": true, "ipMasq": true,
		"ipam": {"type": "host-local", "subnet": "10.21.%[1]d.0/24"}}`, n)}, more...)...)
}

func list(name, version string, plugins ...string) string {
	return fmt.Sprintf("{\n\"cniVersion\": %q,\n\"name\": %q,\n\"plugins\": [%s]\n}\n", version, name, strings.Join(plugins, ",\n"))
}

const (
	portmap   = `{"type": "portmap", "capabilities": {"portMappings": true}}`
	bandwidth = `{"type": "bandwidth", "capabilities": {"bandwidth": true}}`
)

func (n *node) check(err error) {
	n.t.Helper()
	if err != nil {
		n.t.Fatal(err)
	}
}

func (n *node) write(name, text string) {
	n.t.Helper()
	path := filepath.Join(n.conf, name)
	n.check(os.MkdirAll(filepath.Dir(path), 0o755))
	n.check(os.WriteFile(path, []byte(text), 0o644))
}

func (n *node) remove(name string) {
	n.t.Helper()
	n.check(os.RemoveAll(filepath.Join(n.conf, name)))
}

// start starts the runtime, or starts it again, with no watcher.
func (n *node) start() {
	n.t.Helper()
	n.Must(func() (err error) {
		n.cni, err = ocicni.InitCNINoInotify("", n.conf, "", n.extra, n.BinDir)
		return err
	})
}

func (n *node) startWatching(defaultName string) {
	n.t.Helper()
	n.Must(func() (err error) {
		n.cni, err = ocicni.InitCNI(defaultName, n.conf, n.extra, n.BinDir)
		return err
	})
	cni := n.cni
	n.t.Cleanup(func() { n.check(cni.Shutdown()) })
}

// pod is a sandbox, and what the runtime says of it.
type pod struct {
	ocicni.PodNetwork
	ns *nettest.Container
}

func (n *node) newPod(id string, networks ...string) pod {
	n.t.Helper()
	ns := n.NewContainer(id)
	p := pod{ocicni.PodNetwork{Namespace: "default", Name: "pod-" + id, ID: id, UID: "uid-" + id, NetNS: ns.Path}, ns}
	for _, name := range networks {
		p.Networks = append(p.Networks, ocicni.NetAttachment{Name: name})
	}
	return p
}

// publish gives the pod a host port and a rate limit on a network.
func (p pod) publish(network string, port int32) pod {
	p.RuntimeConfig = map[string]ocicni.RuntimeConfig{network: {
		PortMappings: []ocicni.PortMapping{{HostPort: port, ContainerPort: 80, Protocol: "tcp"}},
		Bandwidth:    &ocicni.BandwidthConfig{IngressRate: 1e8, IngressBurst: 1e7, EgressRate: 1e8, EgressBurst: 1e7},
	}}
	return p
}

// bare is the pod as a runtime knows it after it lost all but the ID.
func (p pod) bare(netns string) pod {
	p.PodNetwork = ocicni.PodNetwork{ID: p.ID, NetNS: netns}
	return p
}

func (n *node) trySetUp(ctx context.Context, p pod) (attached []ocicni.NetResult, err error) {
	err = n.Do(func() error {
		attached, err = n.cni.SetUpPodWithContext(ctx, p.PodNetwork)
		return err
	})
	return attached, err
}

func (n *node) setUp(p pod) (attached []ocicni.NetResult) {
	n.t.Helper()
	n.Must(func() (err error) {
		attached, err = n.cni.SetUpPod(p.PodNetwork)
		return err
	})
	return attached
}

func (n *node) failSetUp(p pod, want string) {
	n.t.Helper()
	_, err := n.trySetUp(n.t.Context(), p)
	n.wantError(err, want)
}

func (n *node) tryTearDown(p pod) error {
	return n.Do(func() error { return n.cni.TearDownPod(p.PodNetwork) })
}

func (n *node) tearDown(p pod) {
	n.t.Helper()
	n.check(n.tryTearDown(p))
}

func (n *node) podStatus(p pod) (attached []ocicni.NetResult, err error) {
	err = n.Do(func() error {
		attached, err = n.cni.GetPodNetworkStatus(p.PodNetwork)
		return err
	})
	return attached, err
}

func (n *node) gc(pods ...pod) error {
	var valid []*ocicni.PodNetwork
	for _, p := range pods {
		valid = append(valid, &p.PodNetwork)
	}
	return n.Do(func() error { return n.cni.GC(n.t.Context(), valid) })
}

func (n *node) status() error { return n.Do(n.cni.Status) }

func (n *node) address(attached ocicni.NetResult) string {
	n.t.Helper()
	result, err := types100.GetResult(attached.Result)
	n.check(err)
	return result.IPs[0].Address.IP.String()
}

func (n *node) cached() []string {
	return strings.Fields(n.Sh("ls -A %s 2>/dev/null || true", results))
}

// baseline makes what the pod's networks share, and returns a check that the
// host is back to just that.
func (n *node) baseline(warmUp pod) (wantClean func()) {
	n.t.Helper()
	n.setUp(warmUp)
	n.tearDown(warmUp)
	before := n.Snapshot()
	return func() {
		n.t.Helper()
		// The kernel removes the links of an ended namespace a moment later.
		var diff string
		defer func() {
			if diff != "" {
				n.t.Errorf("the host is not as it was (-before +after):\n%s", diff)
			}
		}()
		nettest.Eventually(n.t, "a clean host", func() bool {
			diff = cmp.Diff(before, n.Snapshot())
			return diff == ""
		})
	}
}

func (n *node) wantError(err error, parts ...string) {
	n.t.Helper()
	for _, part := range parts {
		if err == nil || !strings.Contains(err.Error(), part) {
			n.t.Fatalf("got the error %v, want one with %q", err, part)
		}
	}
}

func words(text string) []string { return strings.Fields(text) }
