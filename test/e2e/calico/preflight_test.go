//go:build e2e

package calico

import (
	"encoding/json"
	"fmt"
	"strings"
	"testing"

	"github.com/cleatnet/cleat/internal/testkit/expect"
	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

// preflight runs the check with the agent's own rights, as the chart does on a node, and returns what it prints.
func (n *node) preflight(asOperator bool) (out string, passes bool) {
	name := n.name
	if asOperator {
		name = ""
	}
	out, err := n.Try(fmt.Sprintf("NODE_NAME=%s %s --preflight --calico --kubeconfig-file=%s 2>&1", name, nettest.AgentProgram, kubeconfig))
	return out, err == nil
}

// add makes any object for the rest of the test.
func (c *cluster) add(collection, name, fields string) {
	c.Helper()
	const approval = `{"api-approved.kubernetes.io": "unapproved"}` // A definition in one of Kubernetes' groups needs it.
	must(server.Create(collection, json.RawMessage(fmt.Sprintf(`{"metadata": {"name": %q, "annotations": %s}, %s}`, name, approval, fields))))
	c.Cleanup(func() { _ = server.Delete(collection + "/" + name) })
}

func (c *cluster) define(plural, group, version, kind string) {
	c.Helper()
	c.add("/apis/apiextensions.k8s.io/v1/customresourcedefinitions", plural+"."+group, fmt.Sprintf(`"spec": {"group": %q, "scope": "Cluster",
		"names": {"plural": %q, "kind": %q}, "versions": [{"name": %q, "served": true, "storage": true,
		"schema": {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}}}]}`, group, plural, kind, version))
	nettest.Eventually(c, kind+" to be served", func() bool { return server.Get("/apis/"+group+"/"+version+"/"+plural, nil) == nil })
}

const daemonSets = "/apis/apps/v1/namespaces/kube-system/daemonsets"

func calicoNodeWith(variables string) string {
	return `"spec": {"selector": {"matchLabels": {"a": "b"}}, "template": {"metadata": {"labels": {"a": "b"}}, "spec": {
		"volumes": [{"name": "cni-bin-dir", "hostPath": {"path": "/opt/cni/bin/"}}], "containers": [
		{"name": "calico-node", "image": "cleat.invalid/none", "env": [{"name": "FELIX_DEFAULTENDPOINTTOHOSTACTION", "value": "ACCEPT"},
			{"name": "FELIX_VXLANMTU", "valueFrom": {"configMapKeyRef": {"name": "calico-config", "key": "veth_mtu"}}}, ` + variables + `]}]}}}`
}

func TestPreflight(t *testing.T) {
	c := newCluster(t)
	h, fresh := c.newCalicoHost(), c.newNode(nil)
	const configMaps = "/api/v1/namespaces/kube-system/configmaps"
	c.add(configMaps, "calico-config", fmt.Sprintf(`"data": {"veth_mtu": "0", "cni_network_config": %q}`,
		strings.Replace(calicoConflist, `"mtu": 0`, `"mtu": __CNI_MTU__`, 1)))
	c.add(daemonSets, "calico-node", calicoNodeWith(`{"name": "DATASTORE_TYPE", "value": "kubernetes"}, {"name": "FELIX_HEALTHENABLED", "value": "true"},
		{"name": "FELIX_IPV6SUPPORT", "value": "false"}, {"name": "CALICO_NETWORKING_BACKEND", "value": "vxlan"}`))
	felix := c.create("FelixConfiguration", "default", `{"logSeverityScreen": "Info", "bpfLogLevel": "", "floatingIPs": "Disabled", "vxlanVNI": 7}`)
	check := func(n *node, asOperator, pass bool, phrases ...string) {
		t.Helper()
		out, passes := n.preflight(asOperator)
		if expect.Contains(t, out, phrases...); passes != pass {
			t.Errorf("it passes: %t, want %t:\n%s", passes, pass, out)
		}
	}
	check(h.node, false, true, "logSeverityScreen", "FELIX_HEALTHENABLED", "!Would differ", "!vxlanVNI")

	// Only the host's own iptables can remove Felix's rules from iptables-legacy. This has the capabilities that the chart gives.
	h.Sh("iptables-legacy -N cali-FORWARD")
	check(h.node, false, true, "!iptables")
	out, _ := h.Try(fmt.Sprintf(`unshare -m sh -c 'mount -t tmpfs none /usr/sbin; NODE_NAME=%s setpriv --bounding-set=-all,+sys_chroot,+net_admin \
		%s --preflight --calico --host-root=/ --kubeconfig-file=%s' 2>&1`, h.name, nettest.AgentProgram, kubeconfig))
	expect.Contains(t, out, "Refused", "iptables-legacy-restore", "install iptables")

	// These are listed, and stop nothing.
	c.change(felix, `{"natOutgoingAddress": "192.0.2.9", "fromTheFuture": 1}`)
	c.create("IPPool", "services", `{"cidr": "10.9.0.0/24", "allowedUses": ["LoadBalancer"]}`)
	c.create("BGPPeer", "unused", `{"peerIP": "192.0.2.254"}`)
	c.add("/api/v1/nodes", "windows", `"spec": {}`)
	must(server.Patch("/api/v1/nodes/windows", object{"metadata": object{"labels": labels{"kubernetes.io/os": "windows"}}}))
	c.create("ClusterInformation", "default", `{"calicoVersion": "v3.28.2"}`)
	c.define("adminnetworkpolicies", "policy.networking.k8s.io", "v1alpha1", "AdminNetworkPolicy")
	c.add("/apis/policy.networking.k8s.io/v1alpha1/adminnetworkpolicies", "dormant",
		`"apiVersion": "policy.networking.k8s.io/v1alpha1", "kind": "AdminNetworkPolicy"`)
	check(h.node, true, true, "AdminNetworkPolicy dormant: Calico v3.28.2 ignores",
		"Would differ", "natOutgoingAddress is 192.0.2.9", "fromTheFuture", "IPPool services", "Node windows", "it speaks no BGP")

	// These stop a takeover. They must not keep a new node from joining, since any tenant can write them.
	c.create("NetworkPolicy", "by-path", `{"ingress": [{"action": "Allow", "http": {"paths": [{"exact": "/"}]}}]}`)
	spoofer := h.newPod(object{"annotations": labels{"cni.projectcalico.org/allowedSourcePrefixes": `["10.0.0.0/8"]`}})
	c.add(strings.Replace(daemonSets, "kube-system", c.namespace, 1), "calico-node", calicoNodeWith(`{"name": "FELIX_BPFENABLED", "value": "true"}`))
	c.create("HostEndpoint", "inheriting", `{"node": "`+h.name+`", "interfaceName": "*", "profiles": ["kns.default"]}`)
	c.create("KubeControllersConfiguration", "default",
		`{"controllers": {"node": {"hostEndpoint": {"autoCreate": "Enabled", "templates": [{"interfacePattern": "("}]}}}}`)
	c.change(felix, `{"deviceRouteProtocol": 80}`)
	check(h.node, false, false, "Refused", "deviceRouteProtocol is 80: Cleat could not tell", "NetworkPolicy "+c.namespace+"/by-path", "http", spoofer.ID,
		"HostEndpoint inheriting", "does not inherit", "Set ipv6Support", "loopback", "interfacePattern")
	check(fresh, false, true, "by-path", "!Refused", "!"+spoofer.ID, "!inheriting")

	// These keep Cleat off any node.
	c.change(felix, `{"bpfEnabled": true, "wireguardEnabledV6": true}`)
	must(server.Patch(felix, object{"metadata": object{"annotations": labels{
		"config.projectcalico.org/VXLANPort": "8472", "projectcalico.org/metadata": `{"annotations": {"config.projectcalico.org/IpInIpMtu": "1400"}}`,
	}}}))
	must(server.Patch(configMaps+"/calico-config", object{"data": labels{"veth_mtu": "1400"}}))
	must(server.Delete(daemonSets + "/calico-node"))
	c.add(daemonSets, "calico-node", strings.Replace(calicoNodeWith(`{"name": "CALICO_NETWORKING_BACKEND", "value": "none"},
		{"name": "FELIX_FEATUREDETECTOVERRIDE", "value": "ChecksumOffloadBroken=true"}`), "/opt/cni/bin/", "/var/snap/bin", 1))
	c.create("FelixConfiguration", "node."+fresh.name, `{"defaultEndpointToHostAction": "Drop"}`)
	c.define("ippools", "projectcalico.org", "v1", "IPPool")
	c.define("installations", "operator.tigera.io", "v1", "Installation")
	c.add("/apis/operator.tigera.io/v1/installations", "default",
		`"apiVersion": "operator.tigera.io/v1", "kind": "Installation", "spec": {"calicoNetwork": {"linuxDataplane": "VPP"}}`)
	fresh.WriteFile("/etc/cni/net.d/10-calico.conflist", strings.Replace(calicoConflist, "calico-ipam", "host-local", 1))
	check(fresh, false, false, "eBPF", "WireGuard", "etcd datastore", "projectcalico.org/v3", "linuxDataplane is VPP",
		"FELIX_VXLANMTU is 1400", "another plugin's network", `10-calico.conflist: ipam.type is "host-local"`,
		"move VXLANPort there", "move IpInIpMtu there", "its key featureDetectOverride", "FELIX_DEFAULTENDPOINTTOHOSTACTION overrules")
	out, _ = fresh.preflight(false)
	_, refusals, _ := strings.Cut(out, "Refused:")
	expect.Contains(t, refusals, "/var/snap/bin: give the chart's paths.cniBinDir")

	// A node that Cleat has must get its agent back, whatever has been set since.
	fresh.Sh("ln -s cleat %s/calico", pluginDir)
	check(fresh, false, true, "already")
}
