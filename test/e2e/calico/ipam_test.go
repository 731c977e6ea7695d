//go:build e2e

package calico

import (
	"crypto/sha1"
	"encoding/json"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/cleatnet/cleat/internal/testkit/expect"
	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

// allocations returns the handle of each allocated address. It is read here with none of the agent's code.
func (c *cluster) allocations() map[string]string {
	var list struct {
		Items []struct {
			Spec struct {
				CIDR        netip.Prefix
				Allocations []*int
				Attributes  []struct {
					Handle string `json:"handle_id"`
				}
			}
		}
	}
	must(server.Get(calicoAPI+"ipamblocks", &list))
	all := map[string]string{}
	for _, block := range list.Items {
		addr := block.Spec.CIDR.Addr()
		for _, index := range block.Spec.Allocations {
			if index != nil {
				all[addr.String()] = block.Spec.Attributes[*index].Handle
			}
			addr = addr.Next()
		}
	}
	return all
}

// namesOf lists the objects of one of Calico's kinds.
func (c *cluster) namesOf(kind string) (names []string) {
	var list struct {
		Items []struct{ Metadata struct{ Name string } }
	}
	must(server.Get(c.collection(kind), &list))
	for _, item := range list.Items {
		names = append(names, item.Metadata.Name)
	}
	return names
}

// awaitFreed waits until no block, handle or affinity names some pods or nodes.
func (c *cluster) awaitFreed(owners ...string) {
	c.Helper()
	nettest.Eventually(c, fmt.Sprint("the addresses of ", owners, " are freed"), func() bool {
		return !c.mentions(owners...)
	})
}

func (c *cluster) mentions(owners ...string) bool {
	names := slices.Concat(c.namesOf("IPAMHandle"), slices.Collect(maps.Values(c.allocations())), c.namesOf("BlockAffinity"))
	return slices.ContainsFunc(names, func(name string) bool {
		return slices.ContainsFunc(strings.FieldsFunc(name, func(r rune) bool { return r == '.' || r == '-' }),
			func(word string) bool { return slices.Contains(owners, word) })
	})
}

func (n *node) podAsking(annotation, value string) *pod {
	return n.newPod(object{"annotations": object{"cni.projectcalico.org/" + annotation: value}})
}

func (p *pod) requireIn(ranges ...string) *pod {
	p.node.cluster.Helper()
	allocations := p.node.cluster.allocations()
	expect.Equal(p.node.cluster, "the number of addresses", len(p.Result.IPs), len(ranges))
	for i, cidr := range ranges {
		addr := p.Result.Addr(i)
		if !netip.MustParsePrefix(cidr).Contains(netip.MustParseAddr(addr)) || allocations[addr] != "k8s-pod-network."+p.ID {
			p.node.cluster.Fatalf("%s has %s, want an address of its own in %s; the blocks have %v", p.ID, addr, cidr, allocations)
		}
	}
	return p
}

// madeByCalico returns a running pod with a block of its own, as Calico's plugin leaves one.
func (n *node) madeByCalico(addr string) *pod {
	p, c := n.newPod(nil), n.cluster
	handle, cidr := "k8s-pod-network."+p.ID, addr+"/32"
	c.create("IPAMHandle", handle, fmt.Sprintf(`{"handleID": %q, "block": {%q: 1}}`, handle, cidr))
	link := fmt.Sprintf("cali%x", sha1.Sum([]byte(c.namespace+"."+p.ID)))[:15]
	n.Sh("ip link add %s address ee:ee:ee:ee:ee:ee up type veth peer name eth0 netns %s; ip route add %s dev %[1]s", link, p.ID, cidr)
	p.Sh("ip link set eth0 up; ip address add %s dev eth0", cidr)
	c.create("IPAMBlock", strings.NewReplacer(".", "-", "/", "-").Replace(cidr), fmt.Sprintf(`{"cidr": %q, "affinity": "host:%s",
		"allocations": [0], "unallocated": [], "strictAffinity": false, "attributes": [{"handle_id": %q, "secondary":
		{"node": %[2]q, "namespace": %[4]q, "pod": %q, "timestamp": "2020-01-02 03:04:05.6 +0000 UTC"}}]}`,
		cidr, n.name, handle, c.namespace, p.ID))
	nettest.Eventually(c, "the agent has seen the block", func() bool {
		return slices.Contains(c.namesOf("BlockAffinity"), n.name+"-"+strings.NewReplacer(".", "-", "/", "-").Replace(cidr))
	})
	return p
}

// The steps share one cluster of two nodes, which race to give it its first pools.
func TestAddresses(t *testing.T) {
	c := newCluster(t)
	flags := []string{"--calico-pool=10.20.0.0/16", "--calico-pool=fd00:20::/48", "--calico-reclaim=1s"}
	nodes := c.startNodes(2, flags...)
	a, b := nodes[0], nodes[1]
	expect.Equal(t, "the pools", fmt.Sprint(c.namesOf("IPPool")), "[default-ipv4-ippool default-ipv6-ippool]")
	tunnel := a.annotation("IPv4VXLANTunnelAddr")
	expect.Equal(t, "the tunnel's handle", c.allocations()[tunnel], "vxlan-tunnel-addr-"+a.name)
	both := []string{"10.20.0.0/16", "fd00:20::/48"}
	first, second := a.newPod(nil).run().requireIn(both...), b.newPod(nil).run().requireIn(both...)
	first.awaitPath(second)

	t.Log("Two nodes race for the only block of a pool. One gets it, and the other borrows.")
	c.create("IPPool", "tiny", `{"cidr": "10.21.0.0/30", "blockSize": 30, "vxlanMode": "Always",
		"assignmentMode": "Manual", "allowedUses": ["Workload"]}`)
	must(server.Patch("/api/v1/namespaces/"+c.namespace, object{"metadata": object{"annotations": object{
		"cni.projectcalico.org/ipv4pools": `["tiny"]`, "cni.projectcalico.org/ipFamilies": `["IPv4"]`,
	}}}))
	racers := []*pod{a.newPod(nil), b.newPod(nil), a.newPod(nil), b.newPod(nil)}
	must(nettest.InParallel(len(racers), func(i int) error { return racers[i].Run("ADD") }))
	for _, p := range racers {
		p.requireIn("10.21.0.0/30")
	}
	racers[0].awaitPath(racers[1])
	late := a.newPod(nil)
	expect.Refused(t, late.Run("ADD"), 11, "no address is left in [10.21.0.0/30]")
	for _, n := range nodes {
		const labels = `{pool="tiny",range="10.21.0.0/30"}`
		nettest.Eventually(t, "the metrics to show the full pool", func() bool {
			return n.agent.Metric("cleat_pool_addresses"+labels) == 4 && n.agent.Metric("cleat_pool_free_addresses"+labels) == 0
		})
	}

	t.Log("A dead sandbox gives its address back.")
	racers[2].Destroy()
	late.run().requireIn(racers[2].Result.Addr(0) + "/32")
	late.MustRun("CHECK", "DEL", "DEL")
	c.awaitFreed(late.ID, racers[2].ID)

	t.Log("A pod's annotations outrank its namespace's, for the native type too.")
	native := a.podAsking("ipv4pools", `["10.20.0.0/16"]`)
	native.Network = `{"cniVersion": "1.1.0", "name": "k8s-pod-network", "plugins": [{"type": "cleat"}]}`
	native.run().requireIn(both[0]).awaitPath(racers[1])
	fixed := b.podAsking("ipAddrs", `["`+late.Result.Addr(0)+`"]`).run().requireIn(late.Result.Addr(0) + "/32")
	expect.Refused(t, a.podAsking("ipAddrs", `["`+fixed.Result.Addr(0)+`"]`).Run("ADD"), 11, fixed.ID+" on node "+b.name+" has it")

	t.Log("DEL and GC remove pods that Calico's plugin has made.")
	c.create("IPPool", "singles", `{"cidr": "10.22.0.0/24", "blockSize": 32, "assignmentMode": "Manual"}`)
	deleted, omitted, kept := a.madeByCalico("10.22.0.1"), a.madeByCalico("10.22.0.2"), a.madeByCalico("10.22.0.3")
	must(server.Patch(deleted.path(), object{"metadata": object{"annotations": object{
		"cni.projectcalico.org/containerID": deleted.ID, "cni.projectcalico.org/podIP": "10.22.0.1/32",
	}}}))
	deleted.MustRun("DEL")
	nettest.Eventually(t, "the pod's annotation has lost the address", func() bool {
		var found json.RawMessage
		must(server.Get(deleted.path(), &found))
		return !strings.Contains(string(found), "10.22.0.1/32")
	})
	a.GC(strings.Replace(a.Network, `"0.4.0"`, `"1.1.0"`, 1), nettest.ValidAttachments(first.ID, racers[0].ID, native.ID, kept.ID))
	expect.Equal(t, "their links", deleted.Links()+", "+omitted.Links()+", "+kept.Links(), "lo, lo, eth0 lo")
	c.awaitFreed(deleted.ID, omitted.ID)

	t.Log("DEL works while the API server is away, and while the agent is.")
	server.Signal(syscall.SIGSTOP)
	err := native.Run("DEL")
	server.Signal(syscall.SIGCONT)
	must(err)
	a.agent.Stop()
	racers[0].MustRun("DEL")
	expect.Equal(t, "their links", native.Links()+", "+racers[0].Links(), "lo, lo")
	expect.Equal(t, "the address stays until the agent is back", c.mentions(racers[0].ID), true)
	expect.Refused(t, a.newPod(nil).Run("ADD"), 11, "cleatd is not running")
	a.launch(flags...).await()
	c.awaitFreed(native.ID, racers[0].ID)

	t.Log("The cluster loses all its addresses, and the nodes put them back.")
	before := c.allocations()
	for _, n := range nodes {
		n.agent.Signal(syscall.SIGSTOP)
	}
	for _, kind := range []string{"ipamblocks", "ipamhandles", "blockaffinities"} {
		must(server.Delete(calicoAPI + kind))
	}
	for _, n := range nodes {
		n.agent.Signal(syscall.SIGCONT)
	}
	nettest.Eventually(t, "the addresses are back", func() bool { return maps.Equal(c.allocations(), before) })
	first.awaitPath(second)

	t.Log("A node loses its ledger. Its dead pod's address returns, and its living pod's stays until the DEL.")
	b.agent.Kill()
	b.Sh("rm -rf /var/lib/cni/cleat /run/cleat")
	racers[1].Destroy()
	must(server.Delete(racers[1].path()))
	b.launch(flags...).await()
	c.awaitFreed(racers[1].ID)
	second.requireIn(both...).MustRun("DEL")
	c.awaitFreed(second.ID)

	t.Log("A deleted node's addresses and blocks return.")
	b.agent.Kill()
	must(server.Delete(b.path()))
	for _, namespace := range []string{c.namespace, "kube-system"} {
		must(server.Delete("/api/v1/namespaces/" + namespace + "/pods?fieldSelector=spec.nodeName=" + b.name))
	}
	c.awaitFreed(b.name, racers[3].ID, fixed.ID)
	first.requireIn(both...)
	expect.Equal(t, "the tunnel's address", a.annotation("IPv4VXLANTunnelAddr"), tunnel)
}
