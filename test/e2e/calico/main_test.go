//go:build e2e || vm

// Package calico runs the chart's mode calico against a real API server with no kubelet, and with no more rights than
// deploy/calico.yaml gives. It needs $BED_K8S.
package calico

import (
	"flag"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

// All tests share these, and so run one at a time.
var (
	lan    *nettest.LAN
	server *nettest.APIServer
	// running is the test that the LAN and its hosts report to.
	running struct{ nettest.TB }
)

func TestMain(m *testing.M) {
	flag.Duration("wait", 0, "accepted and unused, since make e2e gives all packages the same arguments")
	os.Exit(nettest.MainWithAgent(func() int {
		program := new(nettest.Program)
		defer program.Close()
		running.TB = program
		lan = nettest.NewLAN(&running)
		lan.StartEtcd()
		server = lan.StartAPIServer(kubernetesProgram("kube-apiserver"), "--allow-privileged")
		kubectl("create -f " + absolute("../../../deploy/calico.yaml") + " -f " + absolute("../../../deploy/crds-calico.yaml"))
		kubectl("wait --for condition=established crd --all --timeout " + nettest.Scaled(time.Minute).String())
		return m.Run()
	}))
}

func kubernetesProgram(name string) string { return filepath.Join(os.Getenv("BED_K8S"), "bin", name) }

// absolute returns a path that holds inside a host.
func absolute(path string) string {
	path, err := filepath.Abs(path)
	must(err)
	return path
}

// kubectl takes shell text.
func kubectl(args string) {
	running.Helper()
	lan.Sh("%s --kubeconfig %s --cache-dir /run/kubectl %s", kubernetesProgram("kubectl"), server.Kubeconfig, args)
}

func must(err error) {
	running.Helper()
	if err != nil {
		running.Fatalf("%v", err)
	}
}
