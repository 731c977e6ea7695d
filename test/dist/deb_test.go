package dist

import (
	"strings"
	"testing"
)

const (
	root = "/var/lib/root"
	// The root has no shell, so the package's scripts run outside it, and find stand-ins for systemd's programs.
	dpkg  = "PATH=/opt/spies:$PATH dpkg --root=" + root + " --log=/dev/null --force-script-chrootless"
	spies = `mkdir /opt/spies; cd /opt/spies
		printf '#!/bin/sh\necho "$*" >>/opt/calls\n' | tee systemctl >deb-systemd-invoke; chmod +x *`
	units = "cleatd.service cleat-dhcp.socket cleat-dhcp.service"
)

func TestDeb(t *testing.T) {
	t.Parallel()
	deb := pack(t, "deb")
	ours := sh(t, ".", "dpkg-deb --fsys-tarfile %s | tar -t", deb) + "\n"
	// /lib and /usr/lib are one directory.
	for path := range strings.Lines(sh(t, ".", `dpkg -L containernetworking-plugins | xargs -I @ find @ -maxdepth 0 ! -xtype d | sed 's|^/usr||'`)) {
		if path = strings.TrimSpace(path); strings.Contains(ours, path+"\n") {
			t.Errorf("the reference plugins' package has %s too", path)
		}
	}

	h := newHost(t, root+"/usr/libexec/cleat")
	h.Sh("%s", spies)
	h.Sh("mkdir -p %[1]s/var/lib/dpkg %[1]s/run/systemd/system", root)
	run := func(args, wantCalls string) {
		t.Helper()
		h.Sh(": >/opt/calls; %s %s", dpkg, args)
		same(t, "what dpkg "+args+" asked of systemd", h.Sh("cat /opt/calls"), wantCalls)
	}
	before := h.Snapshot()
	run("--install "+deb, "daemon-reload")
	h.Unchanged(before)
	same(t, "what dpkg finds altered", h.Sh("%s --verify cleat", dpkg), "")
	wantVersions(t, h, root+"/usr/bin")
	same(t, "the programs of the units", h.Sh(`for program in $(sed -n 's/^ExecStart=\([^ ]*\).*/\1/p' %[1]s/usr/lib/systemd/system/*); do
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
	run("--install "+deb, "daemon-reload\ntry-restart cleatd.service cleat-dhcp.service")
	check()

	h.Sh("%s/usr/bin/cleat install", root)
	run("--purge cleat", "stop "+units+"\n--quiet disable "+units+"\ndaemon-reload")
	same(t, "what the root still has", h.Sh("ls %s", root), "run\nvar")
	check()

	h.BinDir = "/opt/cni/bin"
	h.Del(network, call)
	same(t, "attachments after DEL", h.Cleat("ps --json"), "[]")
}
