//go:build e2e

package api

import (
	"fmt"
	"testing"
)

func TestWaysToNameTheDefaultNetwork(t *testing.T) {
	s := newSite(t)
	n := s.newNode("").start()
	s.define("kube-system/defined", routed("inner", 2))
	s.define("elsewhere", routed("inner3", 3))
	s.define("kube-system/empty", "")
	n.WriteFile("/etc/cni/multus/net.d/a.conflist", routed("filed", 4))
	n.WriteFile("/etc/cni/multus/net.d/b.conflist", routed("empty", 5))
	n.WriteFile("/etc/other/a.conflist", routed("filed6", 6))
	n.WriteFile("/etc/cni/net.d/10-a.conflist", routed("path", 7))
	n.WriteFile("/etc/single/a.conf", `{"cniVersion": "0.3.1", "name": "single", "type": "ptp", "ipam": {"type": "host-local", "subnet": "10.8.0.0/24"}}`)
	n.WriteFile("/etc/dir/1.conflist", routed("first", 9))
	n.WriteFile("/etc/dir/2.conflist", routed("second", 99))
	for i, test := range []struct{ keys, name string }{
		{``, "main"},
		{`, "clusterNetwork": "defined"`, "kube-system/defined"},
		{`, "clusterNetwork": "elsewhere", "multusNamespace": "` + s.namespace + `"`, "elsewhere"},
		{`, "clusterNetwork": "filed"`, "filed"},
		{`, "clusterNetwork": "empty"`, "kube-system/empty"},
		{`, "clusterNetwork": "filed6", "confDir": "/etc/other"`, "filed6"},
		{`, "clusterNetwork": "/host/etc/cni/net.d/10-a.conflist"`, "path"},
		{`, "clusterNetwork": "/etc/single/a.conf"`, "single"},
		{`, "clusterNetwork": "/etc/dir"`, "first"},
	} {
		n.Network = shim(test.keys)
		n.newPod(nil).must("ADD").requireStatus(fmt.Sprintf("%s eth0 [10.%d.0.2]", test.name, i+1)).must("CHECK").must("DEL")
	}
	n.requireClean()
}

func TestDefaultNetworksComeBeforeThePodsOwn(t *testing.T) {
	s := newSite(t)
	n := s.newNode(shim(`, "clusterNetwork": "/etc/main.conflist", "defaultNetworks": ["all"]`)).start()
	n.WriteFile("/etc/main.conflist", routed("main", 1))
	s.define("kube-system/all", side(2))
	s.define("own", side(3))
	n.newPod(wants("own")).must("ADD").requireStatus("main eth0 [10.1.0.2]", "kube-system/all net1 [10.2.0.2]", "own net2 [10.3.0.2]")

	n.Network = shim(`, "clusterNetwork": "/etc/main.conflist", "defaultNetworks": ["all"], "systemNamespaces": ["` + s.namespace + `"]`)
	n.newPod(wants("own")).must("ADD").requireStatus("main eth0 [10.1.0.3]", "own net1 [10.3.0.3]")
}

func TestNamespaceIsolation(t *testing.T) {
	s := newSite(t)
	n, other := s.newNode(shim(`, "namespaceIsolation": true`)).start(), newNamespace()
	s.define("own", side(2))
	s.define("default/common", side(3))
	s.define(other+"/theirs", side(4))
	n.newPod(wants("own, default/common")).must("ADD").must("DEL")
	for _, key := range []string{networksKey, defaultKey} {
		s.refused(n.newPod(annotations{key: other + "/theirs"}).try("ADD"), invalidConfig, key, "namespaceIsolation", other)
	}
	n.Network = shim(`, "namespaceIsolation": true, "globalNamespaces": "unused, ` + other + `"`)
	n.newPod(wants(other + "/theirs")).must("ADD").must("DEL")
	s.refused(n.newPod(wants("default/common")).try("ADD"), invalidConfig, "namespaceIsolation")

	// The daemon's keys replace the plugin's.
	n.agent.Stop()
	n.start(n.withDaemonConfig(`{"globalNamespaces": "default"}`))
	s.refused(n.newPod(wants(other+"/theirs")).try("ADD"), invalidConfig, "namespaceIsolation")
	n.requireClean()
}
