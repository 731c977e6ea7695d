//go:build e2e

package api

import (
	"fmt"
	"strings"
	"testing"

	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

const calicoKey = "cni.projectcalico.org/"

func calico(ipam string) string {
	return list("k8s-pod-network", `"type": "calico", "datastore_type": "kubernetes", "policy": {"type": "k8s"}, "kubernetes": {"kubeconfig": "`+kubeconfig+`"}, `+ipam)
}

const calicoIPAM = `"ipam": {"type": "calico-ipam"}`

func TestCalicoAnnotations(t *testing.T) {
	s := newSite(t)
	n := s.newNode(calico(calicoIPAM)).startOverlay()
	address := n.subnet + "77"
	p := n.newPod(annotations{calicoKey + "ipAddrs": `["` + address + `"]`, calicoKey + "hwAddr": "02:00:00:00:00:77"}).must("ADD").requireLinks("eth0 " + address + "/32")
	p.Sh("ip link show eth0 | grep 02:00:00:00:00:77")
	written := func(p *pod) []string {
		all := p.metadata().Annotations
		return []string{all[calicoKey+"podIP"], all[calicoKey+"podIPs"], all[calicoKey+"containerID"]}
	}
	s.equal("the annotations", written(p), []string{address + "/32", address + "/32", p.ID})
	for _, bad := range [][3]string{
		{"ipAddrs", `["` + address + `"]`, address}, {"ipAddrs", `["10.9.9.9"]`, "10.9.9.9"}, {"ipAddrs", "10.9.9.9", "JSON"},
		{"hwAddr", "zz", "hwAddr"}, {"floatingIPs", `["10.9.9.9"]`, "floatingIPs"}, {"ipv4pools", `["blue"]`, "blue"},
	} {
		other := n.newPod(annotations{calicoKey + bad[0]: bad[1]})
		s.refused(other.try("ADD"), anyCode, bad[2])
		other.requireLinks()
	}

	// The late DEL of a pod's earlier sandbox leaves the annotations and the link of its new one.
	old := n.newPod(nil).must("ADD")
	next := old.again().must("ADD")
	want := written(next)
	old.must("DEL")
	// The agent clears them in order, so it is done with the old sandbox's once these are empty.
	p.must("DEL")
	nettest.Eventually(t, "podIP to be cleared", func() bool { return written(p)[0]+written(p)[1] == "" })
	s.equal("the new sandbox's annotations", written(next), want)
	next.Serve("next", 80)
	n.Reaches("next", strings.TrimSuffix(want[0], "/32"), 80)
	next.must("DEL")
	n.requireClean()
}

func TestCalicoWithThePodCIDRAndNoAgent(t *testing.T) {
	s := newSite(t)
	n := s.newNode("")
	n.Network = calico(`"nodename": "` + n.name + `", "ipam": {"type": "host-local", "subnet": "usePodCidr"}`)
	p := n.newPod(nil).must("ADD").requireLinks("eth0 " + n.subnet + "2/32").must("DEL")
	s.equal("podIP", p.metadata().Annotations[calicoKey+"podIP"], "")
	n.requireClean()
}

// defineCalicoKind returns the collection of a new kind.
func defineCalicoKind(t *testing.T, group, version, plural string) string {
	const kinds = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
	must(server.Create(kinds, object{"metadata": object{"name": plural + "." + group}, "spec": object{
		"group": group, "scope": "Cluster", "names": object{"plural": plural, "kind": "X" + plural},
		"versions": []object{{"name": version, "served": true, "storage": true, "schema": object{"openAPIV3Schema": object{"type": "object"}}}},
	}}))
	t.Cleanup(func() { kubectl("delete crd " + plural + "." + group) })
	nettest.Eventually(t, "the kind "+plural, func() bool {
		var served object
		return server.Get("/apis/"+group+"/"+version, &served) == nil && strings.Contains(fmt.Sprint(served), "name:"+plural)
	})
	return "/apis/" + group + "/" + version + "/" + plural
}

func TestCalicosOwnObjectsStopTheTakeover(t *testing.T) {
	s := newSite(t)
	n := s.newNode(calico(calicoIPAM)).startOverlay()
	preflight := nettest.AgentProgram + " --preflight --kubeconfig-file=" + kubeconfig
	for _, kind := range [][3]string{
		{"crd.projectcalico.org", "v1", "ipamblocks"}, {"crd.projectcalico.org", "v1", "networkpolicies"}, {"projectcalico.org", "v3", "globalnetworkpolicies"},
	} {
		collection := defineCalicoKind(t, kind[0], kind[1], kind[2])
		n.Sh("%s", preflight)
		must(server.Create(collection, object{"apiVersion": kind[0] + "/" + kind[1], "kind": "X" + kind[2], "metadata": object{"name": "theirs"}}))
		if out := n.Sh("! %s 2>&1", preflight); !strings.Contains(out, kind[2]) || !strings.Contains(out, "plugins-only") {
			t.Errorf("--preflight said %q, want it to name %s and the way out", out, kind[2])
		}
		s.refused(n.newPod(nil).try("ADD"), invalidConfig, kind[2], "theirs", "plugins-only")
		n.requireClean()
		must(server.Delete(collection + "/theirs"))
	}
	n.newPod(nil).must("ADD")
}
