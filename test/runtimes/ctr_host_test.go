package runtimes

import (
	"bytes"
	"crypto/rand"
	"fmt"
	"os/exec"
	"testing"

	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

// containerd is a host that runs the daemon.
type containerd struct{ *host }

func newContainerd(t *testing.T, conflist string) containerd {
	t.Helper()
	c := containerd{newHost(t)}
	c.writeFile("/etc/cni/net.d/10-test.conflist", conflist)
	c.writeFile("/run/containerd.toml", "version = 2\ndisabled_plugins = ['io.containerd.grpc.v1.cri']")
	c.start("containerd --log-level error --config /run/containerd.toml")
	nettest.Eventually(t, "containerd", func() bool {
		_, err := c.Try("test -S /run/containerd/containerd.sock; ctr version")
		return err == nil
	})
	t.Cleanup(func() { c.Sh("ctr task ls -q | xargs -r ctr task rm -f") })
	return c
}

// start runs a command in the background, until the test ends at the latest.
func (c containerd) start(command string) *exec.Cmd {
	c.t.Helper()
	var output bytes.Buffer
	cmd := exec.Command("/bin/sh", "-c", "exec "+command)
	cmd.Env = []string{"PATH=/usr/sbin:/usr/bin:/sbin:/bin"}
	cmd.Stdout, cmd.Stderr = &output, &output
	c.Must(cmd.Start)
	c.t.Cleanup(func() {
		_ = cmd.Process.Kill()
		_ = cmd.Wait()
		if c.t.Failed() {
			c.t.Logf("%s:\n%s", command, &output)
		}
	})
	return cmd
}

// run starts a server in the foreground of a ctr, which sends DEL at stop.
func (c containerd) run(name, greeting string) (stop func()) {
	c.t.Helper()
	ctr := c.start(ctrRun("--rm", name, greeting))
	c.await(name)
	return func() {
		c.t.Helper()
		c.Sh("ctr task kill -s KILL %s", name)
		_ = ctr.Wait() // ctr exits with the status of the killed container
	}
}

func (c containerd) runDetached(name, greeting string) {
	c.t.Helper()
	c.Sh("%s", ctrRun("-d", name, greeting))
	c.await(name)
}

func (c containerd) remove(name string) {
	c.t.Helper()
	c.Sh("ctr task rm -f %[1]s; ctr container rm %[1]s", name)
}

func (c containerd) await(name string) {
	c.t.Helper()
	var pid string
	nettest.Eventually(c.t, "task "+name, func() bool {
		pid = c.Sh(`ctr task ls | awk '$1 == "%s" && $3 == "RUNNING" {print $2}'`, name)
		return pid != ""
	})
	c.awaitServer(pid)
}

// Cgroups are the machine's, so each container's has a name of its own. With no
// CPU share, it needs no controller.
func ctrRun(mode, name, greeting string) string {
	return fmt.Sprintf("ctr run %s --cni --null-io --cpu-shares 0 --cgroup cleat-test-%s --rootfs %s %s %s %s",
		mode, rand.Text(), rootfs, name, server, greeting)
}
