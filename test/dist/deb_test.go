package dist

import (
	"strings"
	"testing"

	"github.com/cleatnet/cleat/internal/testkit/expect"
)

const (
	root = "/var/lib/root"
	// The root has no shell, so the package's scripts run outside it. Nothing runs in it, as when an image is built.
	dpkg = "dpkg --root=" + root + " --log=/dev/null --force-script-chrootless"
)

func TestDeb(t *testing.T) {
	t.Parallel()
	deb := debPackage(t)
	ours := sh(t, ".", "dpkg-deb --fsys-tarfile %s | tar -t", deb) + "\n"
	// /lib and /usr/lib are one directory.
	for path := range strings.Lines(sh(t, ".", `dpkg -L containernetworking-plugins | xargs -I @ find @ -maxdepth 0 ! -xtype d | sed 's|^/usr||'`)) {
		if path = strings.TrimSpace(path); strings.Contains(ours, path+"\n") {
			t.Errorf("the reference plugins' package has %s too", path)
		}
	}

	h := newHost(t, root+"/usr/libexec/cleat")
	h.Sh("mkdir -p %s/var/lib/dpkg", root)
	before := h.Snapshot()
	expect.Contains(t, h.Sh("%s --install %s", dpkg, deb), "healing is off")
	expect.Equal(t, "the agent at the next boot", h.Sh("systemctl --root=%s is-enabled cleatd.service", root), "enabled")
	h.Unchanged(before)
	expect.Equal(t, "what dpkg finds altered", h.Sh("%s --verify cleat", dpkg), "")
	wantVersions(t, h, root+"/usr/bin")
	expect.Equal(t, "the programs of the units", h.Sh(`for program in $(sed -n 's/^ExecStart=\([^ ]*\).*/\1/p' %[1]s/usr/lib/systemd/system/*); do
			test -x %[1]s$program; echo $program
		done`, root), "/usr/libexec/cleat/dhcp\n/usr/bin/cleatd")
	for file, want := range map[string]string{
		"man/man8/cleat.8.gz": "cleat-doctor(8)", "man/man8/cleat-install.8.gz": "--bin-dir", "man/man8/cleatd.8.gz": `\fB--standalone\fP`,
		"bash-completion/completions/cleat": "__start_cleat", "zsh/vendor-completions/_cleat": "#compdef cleat", "fish/vendor_completions.d/cleat.fish": "complete -c cleat",
	} {
		if !strings.Contains(h.Sh("zcat -f %s/usr/share/%s", root, file), want) {
			t.Errorf("%s lacks %q", file, want)
		}
	}

	check, call := serve(t, h)
	h.Sh("%s --install %s", dpkg, deb)
	check()

	h.Sh("%s/usr/bin/cleat install", root)
	h.Sh("%s --purge cleat", dpkg)
	expect.Equal(t, "what the root still has", h.Sh("find %s ! -type d ! -path '*/dpkg/*'", root), "")
	check()

	h.BinDir = "/opt/cni/bin"
	h.Del(network, call)
	expect.Equal(t, "attachments after DEL", h.Cleat("ps --json"), "[]")
}
