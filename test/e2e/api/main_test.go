//go:build e2e

// Package api runs the plugins and the agent against a real API server with no
// kubelet, and with no more rights than deploy/cleat.yaml gives. It needs $BED_K8S.
package api

import (
	"flag"
	"os"
	"path/filepath"
	"testing"

	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

// All tests of a shard share these, and so run one at a time.
var (
	lan    *nettest.LAN
	etcd   *nettest.Daemon
	server *nettest.APIServer
	// program outlasts the tests.
	program = new(nettest.Program)
	// running is the test that the LAN and its hosts report to.
	running struct{ nettest.TB }
)

func TestMain(m *testing.M) {
	flag.Duration("wait", 0, "accepted and unused, since make e2e gives both packages the same arguments")
	if flag.Parse(); flag.Lookup("test.list").Value.String() != "" {
		os.Exit(m.Run())
	} else if flag.Lookup("test.run").Value.String() == "" {
		os.Exit(runShards())
	}
	os.Exit(nettest.MainWithAgent(func() int {
		defer program.Close()
		running.TB = program
		lan = nettest.NewLAN(&running)
		etcd = lan.StartEtcd()
		server = lan.StartAPIServer(kubernetesProgram("kube-apiserver"), "--allow-privileged")
		kubectl("apply -f " + absolute("../../../deploy/cleat.yaml") + " -f " + absolute("../../../deploy/crds.yaml"))
		kubectl("wait --for condition=established crd --all")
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
func kubectl(args string) string {
	running.Helper()
	return lan.Sh("%s --kubeconfig %s --cache-dir /run/kubectl %s", kubernetesProgram("kubectl"), server.Kubeconfig, args)
}

func must(err error) {
	running.Helper()
	if err != nil {
		running.Fatalf("%v", err)
	}
}
