package dist

import (
	"testing"

	"github.com/cleatnet/cleat/internal/testkit/expect"
)

func TestClone(t *testing.T) {
	t.Parallel()
	h := newHost(t, "/opt/cni/bin")
	h.Sh("%s/bin/cleat install", clone)
	cycle(t, h)
	wantVersions(t, h, h.BinDir)
}

func TestTarball(t *testing.T) {
	t.Parallel()
	h := newHost(t, "/opt/cni/bin")
	h.Sh("install -d -m 750 /opt/cni/bin; tar -C /opt/cni/bin -xzf %s", pack(t, "tgz"))
	expect.Equal(t, "the directory's mode", h.Sh("stat -c %%a /opt/cni/bin"), "750")
	h.Sh("%s/bin/cleat install --bin-dir /opt/installed; diff -r --no-dereference --exclude=.cleat-plugins /opt/installed /opt/cni/bin >&2", clone)
	cycle(t, h)
	wantVersions(t, h, h.BinDir)
}

func TestAnotherModuleImportsOcicni(t *testing.T) {
	t.Parallel()
	module := t.TempDir()
	sh(t, ".", `cp testdata/runtime.go %s/go.sum %s; cd %[2]s
		go mod init example.com/runtime
		go mod edit -require github.com/cleatnet/cleat@v0.0.0 -replace github.com/cleatnet/cleat=%[1]s
		go build -mod=mod -trimpath -buildvcs=false -o runtime`, clone, module)

	h := newHost(t, "/opt/cni/bin")
	c := h.NewContainer("c1")
	h.Sh("%s/bin/cleat install; mkdir /opt/net.d; echo '%s' >/opt/net.d/web.conflist", clone, network)
	h.Sh("%s/runtime up %s", module, c.Path)
	c.Serve("c1", 80)
	h.Reaches("c1", "10.89.0.2", 80)
	h.Sh("%s/runtime down %s", module, c.Path)
	expect.Equal(t, "attachments after the teardown", h.Cleat("ps --json"), "[]")
}
