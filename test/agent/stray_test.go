package agent

import (
	"strings"
	"testing"

	"github.com/cleatnet/cleat/internal/testkit/expect"
)

func TestStrayFiles(t *testing.T) {
	t.Parallel()
	s := newSite(t, ipv4(hostGW))
	n := s.node()
	const ours, corrupt = "10-cleat.conflist", `{"cniVersion": "1.0.0", "name": "old", "plug`
	leasing := func(subnet string) string {
		return conflist("old", `{"type": "bridge", "ipam": {"type": "host-local", "subnet": "`+subnet+`"}}`)
	}
	multus := func(network string) string {
		return `{"cniVersion": "1.0.0", "name": "multus", "type": "multus", "delegates": [` + network + `]}`
	}
	n.start().agent.Await().Stop()
	own := n.Sh(". /run/flannel/subnet.env; echo ${FLANNEL_SUBNET%%.*}.0/24")
	for _, test := range []struct {
		name  string
		files map[string]string
		crio  bool
		// unready is in the reason, where the node must not be ready.
		unready string
		written bool
	}{
		{name: "a broken file that sorts last", files: map[string]string{"99-old.conflist": corrupt}, written: true},
		{name: "its own file, emptied", files: map[string]string{ours: ""}, written: true},
		{name: "a plugin that is gone", files: map[string]string{"99-old.conflist": conflist("old", `{"type": "weave-net"}`)}, written: true},
		{name: "a plugin that is gone, first", files: map[string]string{"05-old.conflist": conflist("old", `{"type": "weave-net"}`)}, written: true, unready: "weave-net is not in"},
		{name: "a good file that is never reached", files: map[string]string{"50-old.conf": "", "60-flannel.conflist": bridged}, written: true},
		{name: "a broken file that sorts first", files: map[string]string{"05-old.conflist": corrupt}, written: true, unready: "05-old.conflist"},
		{name: "a byte-order mark", files: map[string]string{"05-old.conflist": "\ufeff" + bridged}, written: true, unready: "byte-order mark"},
		{name: "a broken file under CRI-O", files: map[string]string{"05-old.conflist": corrupt}, crio: true, written: true},
		{name: "a good file after it", files: map[string]string{"50-old.conf": "", "60-flannel.conflist": bridged}, crio: true},
		{name: "loopback first", files: map[string]string{"00-lo.conf": `{"name": "lo", "type": "loopback"}`}, written: true, unready: "00-lo.conf"},
		{name: "another subnet", files: map[string]string{"99-old.conflist": leasing("10.88.0.0/16")}, unready: "leases from 10.88.0.0/16"},
		{name: "another subnet behind Multus", files: map[string]string{"00-multus.conf": multus(leasing("10.88.0.0/16"))}, written: true, unready: "00-multus.conf"},
		{name: "a plugin that is gone, behind Multus", files: map[string]string{"00-multus.conf": multus(conflist("old", `{"type": "weave-net"}`))}, written: true, unready: "weave-net"},
		{name: "the node's subnet", files: map[string]string{"05-own.conflist": leasing(own)}},
		{name: "Flannel behind Multus", files: map[string]string{"00-multus.conf": multus(bridged), "10-flannel.conflist": bridged}},
		{name: "Calico", files: map[string]string{"10-calico.conflist": conflist("k8s-pod-network", `{"type": "calico", "ipam": {"type": "calico-ipam"}}`)}},
	} {
		n.Sh("rm -rf %s /run/crio", confDir)
		for name, text := range test.files {
			n.WriteFile(confDir+"/"+name, text)
		}
		if test.crio {
			n.WriteFile("/run/crio/crio.sock", "")
		}
		if n.start("--write-conflist"); test.unready == "" {
			n.agent.Await()
		} else {
			n.awaitUnready(test.unready)
			expect.Contains(t, n.soleProblem(), test.unready)
		}
		expect.Equal(t, test.name+": whether "+ours+" is written", strings.Contains(n.Sh("ls %s", confDir), ours), test.written)
		n.agent.Stop()
	}
}

func TestAFileThatComesLaterAndSortsFirst(t *testing.T) {
	t.Parallel()
	n := newSite(t, ipv4(hostGW)).node()
	n.Sh("cp -a %s /run/plugins; cp /bin/true /run/plugins/other-cni", n.BinDir)
	n.BinDir = "/run/plugins"
	n.start("--write-conflist").agent.Await()
	n.WriteFile(confDir+"/05-other.conflist", conflist("other", `{"type": "other-cni"}`))
	const why = "05-other.conflist first, and its network other is not Cleat's: its plugin other-cni is another maker's"
	n.awaitUnready(why)
	expect.Contains(t, n.soleProblem(), why)
	n.Sh("rm %s/05-other.conflist", confDir)
	n.agent.Await()
}
