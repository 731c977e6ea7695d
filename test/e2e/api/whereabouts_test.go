//go:build e2e

package api

import (
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/ledger"
	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

const (
	poolGroup    = "whereabouts.cni.cncf.io/v1alpha1"
	pools        = "/apis/" + poolGroup + "/namespaces/kube-system/ippools"
	reservations = "/apis/" + poolGroup + "/namespaces/kube-system/overlappingrangeipreservations"
)

// pooled is a network on the LAN, with keys for whereabouts.
func pooled(keys string) string {
	return list("pooled", `"type": "macvlan", "master": "eth0", "ipam": {"type": "whereabouts", `+keys+`}`)
}

func newPoolSite(t *testing.T) *site {
	t.Cleanup(func() { must(errors.Join(server.Delete(pools), server.Delete(reservations))) })
	return newSite(t)
}

// specs returns those of a collection's objects, by name.
func specs(collection string) map[string]object {
	var found struct {
		Items []struct {
			Metadata struct{ Name string }
			Spec     object
		}
	}
	must(server.Get(collection, &found))
	all := map[string]object{}
	for _, item := range found.Items {
		all[item.Metadata.Name] = item.Spec
	}
	return all
}

// allocated lists the IDs in all pools.
func allocated() (ids []string) {
	for _, spec := range specs(pools) {
		allocations, _ := spec["allocations"].(object)
		for _, allocation := range allocations {
			ids = append(ids, fmt.Sprint(allocation.(object)["id"]))
		}
	}
	return slices.Sorted(slices.Values(ids))
}

// awaitAllocated waits until these IDs alone have an allocation and a reservation, one each.
func (s *site) awaitAllocated(ids ...string) {
	s.Helper()
	slices.Sort(ids)
	nettest.Eventually(s, fmt.Sprint("the pools to have only ", ids), func() bool { return slices.Equal(allocated(), ids) && len(specs(reservations)) == len(ids) })
}

func TestPoolsAreWhereaboutsOwn(t *testing.T) {
	s := newPoolSite(t)
	n := s.newNode(pooled(`"range": "10.5.0.0/24"`)).start("--whereabouts-reclaim=1s")
	oldPod := n.newPod(nil)
	ref := func(p *pod) string { return s.namespace + "/" + p.name }
	theirs := object{"id": oldPod.ID, "podref": ref(oldPod), "ifname": "eth0"}
	must(server.Create(pools, object{"apiVersion": poolGroup, "kind": "IPPool", "metadata": object{"name": "10.5.0.0-24"},
		"spec": object{"range": "10.5.0.0/24", "allocations": object{"1": theirs, "9": object{"id": "leaked", "podref": s.namespace + "/gone"}}}}))
	must(server.Create(reservations, object{"apiVersion": poolGroup, "kind": "OverlappingRangeIPReservation", "metadata": object{"name": "10.5.0.1"},
		"spec": object{"podref": ref(oldPod), "ifname": "eth0"}}))

	p := n.newPod(nil).must("ADD").requireLinks("eth0 10.5.0.2/24")
	s.awaitAllocated(oldPod.ID, p.ID)
	s.equal("the pools", specs(pools), map[string]object{
		"10.5.0.0-24": {"range": "10.5.0.0/24", "allocations": object{"1": theirs, "2": object{"id": p.ID, "podref": ref(p), "ifname": "eth0"}}},
	})
	s.equal("the reservation", specs(reservations)["10.5.0.2"], object{"containerid": p.ID, "podref": ref(p), "ifname": "eth0"})
	nettest.Eventually(t, "the metrics to show the pool", func() bool {
		const labels = `{pool="10.5.0.0-24",range="10.5.0.1-10.5.0.254"}`
		return n.agent.Metric("cleat_pool_addresses"+labels) == 254 && n.agent.Metric("cleat_pool_free_addresses"+labels) == 252
	})
	oldPod.must("DEL")
	s.equal("the holders", allocated(), []string{p.ID})
	p.must("DEL")
	s.awaitAllocated()
	// Whereabouts' schema requires the field.
	s.equal("the empty pool", specs(pools)["10.5.0.0-24"]["allocations"], object{})
	n.requireClean()
}

func TestRangeKeys(t *testing.T) {
	s := newPoolSite(t)
	n := s.newNode("").start()
	n.WriteFile("/etc/cni/net.d/whereabouts.d/whereabouts.conf", `{"datastore": "kubernetes", "kubernetes": {"kubeconfig": "`+kubeconfig+`"}, "reconciler_cron_expression": "30 4 * * *"}`)
	n.WriteFile("/etc/flat.conf", `{"range": "10.5.9.0/24", "range_start": "10.5.9.9"}`)
	for keys, want := range map[string]string{
		`"range": "10.5.0.0/24"`:            "10.5.0.1/24",
		`"range": "10.5.0.225/28"`:          "10.5.0.225/28",
		`"range": "10.5.0.20-10.5.0.30/24"`: "10.5.0.20/24",
		`"range": "10.5.0.0/24", "range_start": "10.5.0.40", "range_end": "10.5.0.40"`:                "10.5.0.40/24",
		`"range": "10.5.0.0/24", "exclude": ["10.5.0.0/30", "10.5.0.4/32"]`:                           "10.5.0.5/24",
		`"range": "10.5.0.0/24", "gateway": "10.5.0.1"`:                                               "10.5.0.2/24",
		`"range": "10.5.0.0/24", "network_name": "blue"`:                                              "10.5.0.1/24",
		`"range": "10.5.0.0/24", "addresses": [{"address": "10.6.0.6/24"}]`:                           "10.5.0.1/24 10.6.0.6/24",
		`"range": "fd00:5::/64", "exclude": ["fd00:5::/65"]`:                                          "fd00:5:0:0:8000::/64",
		`"ipRanges": [{"range": "10.5.0.0/24", "range_start": "10.5.0.7"}, {"range": "fd00:5::/64"}]`: "10.5.0.7/24 fd00:5::1/64",
		`"range": "10.5.0.0/24", "range_start": "10.005.0.010", "range_end": "10.6.0.1"`:              "10.5.0.10/24",
		`"configuration_path": "/etc/flat.conf"`:                                                      "10.5.9.9/24",
	} {
		n.Network = pooled(keys)
		p := n.newPod(nil).must("ADD")
		s.equal(keys, p.Sh(`ip -oneline addr show scope global | awk '{print $4}' | xargs`), want)
		p.must("CHECK").must("DEL")
		s.awaitAllocated()
	}
	n.Sh("%s/cleat events | grep 'range_end is ignored'", n.BinDir)
	s.define("asked", pooled(`"range": "10.5.0.0/24"`))
	n.Network = shim("")
	n.newPod(wants(`[{"name": "asked", "ips": ["10.6.0.50/24"]}]`)).must("ADD").requireLinks("eth0 10.1.0.2/24", "net1 10.5.0.1/24", "net1 10.6.0.50/24").must("DEL")
	s.equal("the pools", slices.Sorted(maps.Keys(specs(pools))), []string{"10.5.0.0-24", "10.5.0.224-28", "10.5.9.0-24", "blue-10.5.0.0-24", "fd00-5---64"})

	// With no agent, the kubeconfig in the node's file counts.
	n.agent.Stop()
	n.Network = pooled(`"range": "10.5.0.0/30", "gateway": "10.5.0.1", "routes": [{"dst": "10.7.0.0/16"}], "dns": {"nameservers": ["10.5.0.53"]}`)
	p := n.newPod(nil)
	result, err := p.add()
	if must(err); !strings.Contains(string(result.Raw), "10.5.0.53") {
		t.Errorf("got %s, want the name server", result.Raw)
	}
	p.Sh("ip route show 10.7.0.0/16 | grep 'via 10.5.0.1'")
	s.refused(n.newPod(nil).try("ADD"), tryAgainLater, "no address is free", "10.5.0.0-30")
	p.must("STATUS").must("DEL")
	s.awaitAllocated()
	for keys, word := range map[string]string{
		`"range": "10.5.0.0"`: "ipam.range", `"range": "10.6.0.1-10.5.0.9/24"`: "10.6.0.1", `"gateway": "10.5.0.1"`: "ipam.range",
		`"range": "10.5.0.0/24", "exclude": ["x"]`: "ipam.exclude[0]", `"range": "10.5.0.0/24", "node_slice_size": "/28"`: "node_slice_size",
	} {
		n.Network = pooled(keys)
		s.refused(n.newPod(nil).try("ADD"), anyCode, word)
	}
	n.requireClean()
}

func TestOverlappingRanges(t *testing.T) {
	s := newPoolSite(t)
	n := s.newNode(pooled(`"range": "10.5.0.0/24"`)).start()
	first := n.newPod(nil).must("ADD").requireLinks("eth0 10.5.0.1/24")
	n.Network = pooled(`"range": "10.5.0.0/16"`)
	// Not even the same pod shares an address.
	second := first.again().must("ADD").requireLinks("eth0 10.5.0.2/16")
	n.Network = pooled(`"range": "10.5.0.0/20", "enable_overlapping_ranges": false`)
	first.again().must("ADD").requireLinks("eth0 10.5.0.1/20").must("DEL")
	s.awaitAllocated(first.ID, second.ID)
}

func TestAHundredPodsAtOnce(t *testing.T) {
	s := newPoolSite(t)
	s.define("pooled", pooled(`"range": "10.5.0.0/24"`))
	nodes := []*node{s.newNode(shim("")).start(), s.newNode(shim("")).start()}
	pods := make([]*pod, 100)
	for i := range pods {
		pods[i] = nodes[i%2].newPod(wants("pooled"))
	}
	all := func(verb string) {
		failures := make([]error, len(pods))
		var calls sync.WaitGroup
		for i, p := range pods {
			calls.Go(func() { failures[i] = p.try(verb) })
		}
		calls.Wait()
		must(errors.Join(failures...))
	}
	all("ADD")
	addresses, ids := map[string]bool{}, []string{}
	for _, p := range pods {
		addresses[p.links()[1]], ids = true, append(ids, p.ID)
	}
	s.equal("different addresses", len(addresses), len(pods))
	s.awaitAllocated(ids...)
	all("DEL")
	s.awaitAllocated()
}

// A killed plugin's allocation goes on in the agent, beside the release by its DEL. Whichever wins, all or nothing is left.
func TestAnAllocationBesideItsRelease(t *testing.T) {
	s := newPoolSite(t)
	n := s.newNode("").start()
	ask := func(op agentapi.Op, body any) error {
		return n.Do(func() error {
			_, err := agentapi.Ask[json.RawMessage]("/run/cleat", op, body, time.Minute)
			return err
		})
	}
	subnet := netip.MustParsePrefix("10.5.0.0/24")
	spans := []agentapi.Span{{Subnet: subnet, First: subnet.Addr().Next(), Last: netip.MustParseAddr("10.5.0.254")}}
	failures := make([]error, 2*60)
	var calls sync.WaitGroup
	for i := 0; i < len(failures); i += 2 {
		key := ledger.Key{Network: "pooled", ContainerID: fmt.Sprint("sandbox-", i), IfName: "eth0"}
		calls.Go(func() {
			failures[i] = ask(agentapi.Allocate, agentapi.AllocateRequest{Key: key, Spans: spans, Exclusive: true})
		})
		calls.Go(func() {
			failures[i+1] = ask(agentapi.Return, agentapi.ReturnRequest{Key: key, Pooled: ledger.Pooled{Subnets: []netip.Prefix{subnet}}})
		})
	}
	calls.Wait()
	must(errors.Join(failures...))
	var reserved []string
	for _, spec := range specs(reservations) {
		reserved = append(reserved, fmt.Sprint(spec["containerid"]))
	}
	s.equal("the holders of reservations", slices.Sorted(slices.Values(reserved)), allocated())
}

func TestAddressesReturn(t *testing.T) {
	s := newPoolSite(t)
	network := pooled(`"range": "10.5.0.0/24"`)
	n, deadNode := s.newNode(network).start(often), s.newNode(network).start()
	stays, reaped, late, stranded := n.newPod(nil).must("ADD"), n.newPod(nil).must("ADD"), n.newPod(nil).must("ADD"), deadNode.newPod(nil).must("ADD")
	// The end of a pod's object says nothing of its sandbox.
	must(server.Delete(stays.path()))

	n.Kill(reaped.Container)
	s.awaitAllocated(stays.ID, late.ID, stranded.ID)

	restore := n.cutOff(closedPort)
	late.must("DEL").requireLinks()
	s.awaitAllocated(stays.ID, late.ID, stranded.ID)
	restore()
	s.awaitAllocated(stays.ID, stranded.ID)

	deadNode.agent.Kill()
	must(server.Delete(deadNode.path()))
	deadNode.deletePods()
	s.awaitAllocated(stays.ID)
}

func TestANodeThatLostItsDiskReturnsItsAddresses(t *testing.T) {
	s := newPoolSite(t)
	n := s.newNode(pooled(`"range": "10.5.0.0/24"`)).start()
	lost, running := n.newPod(nil).must("ADD"), n.newPod(nil).must("ADD")
	n.agent.Kill()
	lost.Destroy()
	n.Sh("rm -rf /var/lib/cni /run/cleat")
	must(server.Delete(lost.path()))
	n.start("--whereabouts-reclaim=1s")
	next := n.newPod(nil).must("ADD")
	must(server.Delete(next.path()))
	s.awaitAllocated(running.ID, next.ID)
}

func TestASuccessorNeitherSharesNorLosesAnAddress(t *testing.T) {
	s := newPoolSite(t)
	network := pooled(`"range": "10.5.0.0/24"`)
	a, b := s.newNode(network).start("--whereabouts-reclaim=1s"), s.newNode(network).start()
	old := a.createPod(object{"name": "db-0"}).must("ADD").requireLinks("eth0 10.5.0.1/24")
	must(server.Delete(old.path()))
	next := b.createPod(object{"name": "db-0"}).must("ADD").requireLinks("eth0 10.5.0.2/24")
	s.awaitAllocated(old.ID, next.ID)
	old.must("DEL").must("DEL")
	s.awaitAllocated(next.ID)
	next.Serve("next", 80)
	a.newPod(nil).must("ADD").requireLinks("eth0 10.5.0.1/24").Reaches("next", "10.5.0.2", 80)
}

// Whereabouts' reservation names only the pod, so the next sandbox counts on the one that a late DEL is removing.
func TestASuccessorKeepsTheReservation(t *testing.T) {
	s := newPoolSite(t)
	n := s.newNode(pooled(`"range": "10.5.0.0/24"`))
	n.start(n.intercept(func(answer *http.Response) error {
		if answer.Request.Method != http.MethodDelete {
			return nil
		}
		return server.Patch(pools+"/10.5.0.0-24", object{"spec": object{"allocations": object{"1": object{"id": "heir"}}}})
	}))
	oldPod := n.newPod(nil)
	ref := s.namespace + "/" + oldPod.name
	must(server.Create(pools, object{"apiVersion": poolGroup, "kind": "IPPool", "metadata": object{"name": "10.5.0.0-24"},
		"spec": object{"range": "10.5.0.0/24", "allocations": object{"1": object{"id": oldPod.ID, "podref": ref, "ifname": "eth0"}}}}))
	must(server.Create(reservations, object{"apiVersion": poolGroup, "kind": "OverlappingRangeIPReservation", "metadata": object{"name": "10.5.0.1"},
		"spec": object{"podref": ref, "ifname": "eth0"}}))

	oldPod.must("DEL")
	s.equal("the holders", allocated(), []string{"heir"})
	s.equal("the reservations", specs(reservations), map[string]object{"10.5.0.1": {"containerid": "heir", "podref": ref, "ifname": "eth0"}})
}

func TestStickyAddresses(t *testing.T) {
	s := newPoolSite(t)
	network := pooled(`"range": "10.5.0.0/24", "sticky": true`)
	a, b := s.newNode(network).start("--whereabouts-reclaim=1s"), s.newNode(network).start()
	sets, labels := "/apis/apps/v1/namespaces/"+s.namespace+"/statefulsets", object{"app": "db"}
	must(server.Create(sets, object{"metadata": object{"name": "db"}, "spec": object{"replicas": 2, "selector": object{"matchLabels": labels},
		"template": object{"metadata": object{"labels": labels}, "spec": object{"containers": []object{{"name": "main", "image": "cleat.invalid/none"}}}}}}))
	member := func(n *node, name string) *pod {
		return n.createPod(object{"name": name, "ownerReferences": []object{{"apiVersion": "apps/v1", "kind": "StatefulSet", "name": "db", "uid": "db"}}})
	}
	old, second := member(a, "db-0").must("ADD").requireLinks("eth0 10.5.0.1/24"), member(a, "db-1").must("ADD")
	must(server.Delete(old.path()))
	next := member(b, "db-0")
	s.refused(next.try("ADD"), anyCode, "10.5.0.1", "earlier sandbox")
	old.must("DEL")
	// Nobody else gets it meanwhile, and a pod of no set keeps nothing.
	a.newPod(nil).must("ADD").requireLinks("eth0 10.5.0.3/24").must("DEL")
	next.must("ADD").requireLinks("eth0 10.5.0.1/24")
	old.must("DEL")
	s.awaitAllocated(next.ID, second.ID)

	// A sandbox that died with no DEL gives way.
	b.Kill(next.Container)
	next.again().must("ADD").requireLinks("eth0 10.5.0.1/24").must("DEL")
	second.must("DEL")
	s.awaitAllocated("parked", "parked")
	must(server.Patch(sets+"/db", object{"spec": object{"replicas": 1}}))
	s.awaitAllocated("parked")
	must(server.Delete(sets + "/db"))
	s.awaitAllocated()
}

// The ADD finds nobody left to reap, since the agent was quicker.
func TestPoolFreedAsItRefuses(t *testing.T) {
	s := newPoolSite(t)
	n := s.newNode(pooled(`"range": "10.5.0.1-10.5.0.1/24"`)).start()
	holder, late := n.newPod(nil).must("ADD"), n.newPod(nil)
	refused, reaped, ended := make(chan struct{}), make(chan struct{}), make(chan error, 1)
	release := sync.OnceFunc(func() { close(reaped) })
	defer release()
	hold := sync.OnceFunc(func() { close(refused); <-reaped })
	n.interceptAgent(func(answer agentapi.Answer) {
		if answer.Code == cni.NoAddress {
			hold()
		}
	})
	go func() { ended <- late.try("ADD") }()
	select {
	case <-refused:
	case err := <-ended:
		t.Fatalf("the ADD ended with %v, want it to find the pool full", err)
	}
	n.Kill(holder.Container)
	nettest.Eventually(t, "the agent to reap the holder", func() bool { return !slices.Contains(n.podResources(), holder.ID) })
	release()
	must(<-ended)
	late.requireLinks("eth0 10.5.0.1/24").must("DEL")
	s.awaitAllocated()
}

// With the reaper held back, nothing but the DEL's own request can free the address.
func TestAReleaseOutlastsItsDEL(t *testing.T) {
	s := newPoolSite(t)
	s.define("pooled", pooled(`"range": "10.5.0.0/24"`))
	n := s.newNode(shim(""))
	var slow sync.RWMutex
	n.start(n.intercept(func(answer *http.Response) error {
		if strings.Contains(answer.Request.URL.Path, "/ippools/") {
			slow.RLock()
			defer slow.RUnlock()
		}
		return nil
	}))
	n.Cleat("reaper report-only")
	p := n.newPod(wants("pooled")).must("ADD")
	slow.Lock()
	err := p.try("DEL")
	held := allocated()
	slow.Unlock()
	must(err)
	s.equal("the allocations as DEL ends", len(held), 1)
	s.awaitAllocated()
}
