package doctest

import (
	"fmt"
	"net/http"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

const (
	// overrideDir comes first on the shell's PATH.
	overrideDir = "/run/overrides"
	// cloneDir stands for the reader's clone of the repository.
	cloneDir = "/run/clone"
)

// Shell runs a getting-started page on a throw-away host where Cleat is not installed yet.
//
// The commands are the page's own, but three things around them are replaced. The shell is root's already, so sudo
// only runs its arguments. "make build" copies the programs that the tests have built. And the host has no systemd,
// so the Shell itself starts the agent after "cleat install".
type Shell struct {
	*nettest.Host
	t *testing.T
}

// NewShell boots the host. The caller's TestMain must have built the agent too.
func NewShell(t *testing.T) *Shell {
	t.Helper()
	s := &Shell{nettest.NewHost(t, "/opt/cni/bin"), t}
	s.PrivateEtc()
	// The programs are copied first, because the mounts may hide them.
	s.Sh(`mkdir -p %[1]s %[2]s /run/built /etc/cni /etc/containers
		cp %[3]s/cleat %[4]s /run/built
		for dir in /etc/cni /etc/containers /opt /usr/local /var/tmp /dev/shm; do mount -t tmpfs tmpfs $dir; done
		mkdir /usr/local/bin`, overrideDir, cloneDir, nettest.Plugins, nettest.AgentProgram)
	s.Override("sudo", `exec "$@"`)
	s.Override("make", `test "$*" = build; cp -r /run/built bin`)
	s.Uplink()
	return s
}

// Override makes the page's commands run a shell script in place of the named program.
func (s *Shell) Override(program, script string) {
	s.t.Helper()
	s.Must(func() error {
		return os.WriteFile(overrideDir+"/"+program, []byte("#!/bin/sh -e\n"+script+"\n"), 0o755)
	})
}

// Run runs commands as the reader would, and returns what they print.
func (s *Shell) Run(script string) string {
	s.t.Helper()
	return s.Sh("PATH=%s:/usr/local/bin:$PATH; umask 022; cd %s\n%s", overrideDir, cloneDir, script)
}

// Follow runs the steps in order, and fails the test unless each succeeds and prints what the page shows.
func (s *Shell) Follow(steps []Step) {
	s.t.Helper()
	if len(steps) == 0 {
		s.t.Fatal("the page has no commands")
	}
	for _, step := range steps {
		printed := s.Run(step.Script)
		if strings.Contains(step.Script, "cleat install") {
			s.startAgent()
		}
		// The agent logs an event a moment after its cause, and to list the events again changes nothing.
		if strings.TrimSpace(step.Script) == "sudo cleat events" {
			for deadline := time.Now().Add(nettest.Scaled(30 * time.Second)); !step.ShownIn(printed) && time.Now().Before(deadline); {
				time.Sleep(50 * time.Millisecond)
				printed = s.Run(step.Script)
			}
		}
		if !step.ShownIn(printed) {
			s.t.Fatalf("under %q, the commands\n%sprinted\n%s\nand the page shows\n%s", step.Heading, step.Script, printed, step.Output)
		}
	}
}

func (s *Shell) startAgent() {
	s.t.Helper()
	s.Start(nil, "/usr/local/bin/cleatd", "--standalone", "--healthz-ip=127.0.0.1", "--healthz-port=9765")
	nettest.Eventually(s.t, "the agent", func() bool {
		status, _ := s.Get("127.0.0.1:9765", "/readyz")
		return status == http.StatusOK
	})
}

// UsePodman lets the page's commands run the Podman at path, with a local image in place of Docker Hub's BusyBox.
// conf is added to containers.conf, after settings that keep Podman within what a test machine can grant.
func (s *Shell) UsePodman(path, conf string) {
	s.t.Helper()
	const confPath = "/etc/containers/containers.conf"
	conf = "[containers]\ndefault_ulimits = []\npids_limit = 0\n[engine]\ncgroup_manager = 'cgroupfs'\nevents_logger = 'none'\n" + conf + "\n"
	s.Must(func() error { return os.WriteFile(confPath, []byte(conf), 0o644) })
	// The vfs driver works on any file system. Podman's default parent cgroup would stay on the machine.
	s.Override("podman", fmt.Sprintf(`if [ "$1" = run ]; then shift; set -- run --pull never --cgroups no-conmon --cgroup-parent . "$@"; fi
		CONTAINERS_CONF=%s exec %s --storage-driver vfs "$@"`, confPath, path))
	s.t.Cleanup(func() { s.Run("podman rm -f -t 0 --all") })
	s.Run(`echo '{"default": [{"type": "insecureAcceptAnything"}]}' >/etc/containers/policy.json
		mkdir -p /run/image/bin; cd /run/image; cp /bin/busybox bin; ln -s busybox bin/sh; ln -s busybox bin/httpd
		tar -c bin | podman import -q - localhost/busybox`)
}
