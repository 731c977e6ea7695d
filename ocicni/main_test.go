package ocicni_test

import (
	"fmt"
	"os"
	"os/exec"
	"testing"

	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

const confined = "CLEAT_TEST_CONFINED"

// TestMain runs the examples on a throw-away host that has what they assume.
func TestMain(m *testing.M) {
	if os.Getenv(confined) != "" {
		os.Exit(m.Run())
	}
	os.Exit(nettest.Main(func() int {
		var program nettest.Program
		defer program.Close()
		h := nettest.NewHost(&program, nettest.Plugins)
		h.PrivateEtc()
		h.Sh(`mkdir -p /etc/cni; mount -t tmpfs tmpfs /etc/cni; mount -t tmpfs tmpfs /opt; mkdir /etc/cni/net.d
			n=0
			for name in pods front back; do
				printf '{"cniVersion": "1.1.0", "name": "%%s", "plugins": [{"type": "cleat", "subnets": ["10.89.%%s.0/24"],
					"capabilities": {"portMappings": true}}]}' $name $n >/etc/cni/net.d/$n.conflist
				n=$((n + 1))
			done`)
		h.Cleat("install")
		h.NewContainer("web")
		cmd := exec.Command("/proc/self/exe", os.Args[1:]...)
		cmd.Env = append(os.Environ(), confined+"=1")
		cmd.Stdout, cmd.Stderr = os.Stdout, os.Stderr
		if err := h.Do(cmd.Run); err != nil {
			fmt.Fprintln(os.Stderr, err)
			return 1
		}
		return 0
	}))
}
