package ipam

import (
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"path"
	"strings"
	"testing"
	"time"

	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cluster/calico"
	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/ledger"
)

func (w *world) expect(want string) {
	w.Helper()
	if got := w.describe(); got != want {
		w.Fatalf("the blocks are\n%s, want\n%s", got, want)
	}
	w.requireIndexes()
}

func (n *node) refuses(request agentapi.AssignRequest, code cni.Code, text string) {
	n.world.Helper()
	c, err := n.try(request)
	if cni.CodeOf(err) != code || !strings.Contains(fmt.Sprint(err), text) {
		n.world.Fatalf("got %v and the error %v, want code %d and %q", c.addresses, err, code, text)
	}
	n.world.require(c.del())
}

// oneBlock returns a cluster whose only pool has one block of four addresses.
func oneBlock(t *testing.T) (w *world, a, b *node) {
	w = newWorld(t)
	w.set("ippools", "tiny", `{"cidr": "10.0.0.0/30", "blockSize": 30}`)
	return w, w.join("a", nil), w.join("b", nil)
}

// requests returns what some work sends.
func (w *world) requests(work func()) (sent string) {
	w.intercept = func(verb, at string, do func() error) error {
		sent += verb + " " + path.Base(path.Dir(at)) + ", "
		return do()
	}
	work()
	w.intercept = nil
	return strings.TrimSuffix(sent, ", ")
}

func TestCostInRequests(t *testing.T) {
	w, a, _ := oneBlock(t)
	a.add()
	w.require(a.refresh().Repair(t.Context()))
	var c *container
	for _, step := range []struct {
		work func()
		want string
	}{
		{func() { c = a.add() }, "POST ipamhandles, PUT ipamblocks"},
		{func() { w.require(c.del()) }, "GET ipamhandles, DELETE ipamhandles, PUT ipamblocks"},
		{func() { w.require(a.Repair(t.Context())); w.require(a.KeepTunnelAddresses(t.Context())) }, ""},
	} {
		if got := w.requests(step.work); got != step.want {
			t.Errorf("sent %q, want %q", got, step.want)
		}
	}
}

// The second node's whole ADD comes before each request of the first in turn.
func TestTwoNodesRaceForOneBlock(t *testing.T) {
	for at, raced := 0, true; raced; at++ {
		w, a, b := oneBlock(t)
		count := 0
		w.intercept = func(_, _ string, do func() error) error {
			if count++; count == at+1 {
				b.add()
			}
			return do()
		}
		a.add()
		if raced = len(b.running) > 0; raced && (len(w.blocks()) != 1 ||
			w.blocks()[0].spec.count("net.c1")+w.blocks()[0].spec.count("net.c2") != 2) {
			t.Errorf("before request %d: %s", at, w.describe())
		}
		w.requireIndexes()
	}
}

func TestNamesAreCalicos(t *testing.T) {
	cidr := netip.MustParsePrefix("fd00:1::40/122")
	if got := affinityName("node1", cidr); got != "node1-fd00-1--40-122" {
		t.Errorf("got %s", got)
	}
	if got, want := affinityName(strings.Repeat("n", 250), cidr), strings.Repeat("n", 225)+"-fd00-1--40-122-4394e0b5604"; got != want {
		t.Errorf("got %s, want %s", got, want)
	}
	if got := fmt.Sprint(affinityLabels("node1", cidr)); got != "map[projectcalico.org/affinity-type:host "+
		"projectcalico.org/hostname-hash:7DS2CCNJGGLTHBDQLLFO6SX24SY2YDDEG3W2VN556FA2W4DLLV5A projectcalico.org/ip-version:6]" {
		t.Errorf("got %s", got)
	}
}

func TestKeepsWhatItDoesNotKnow(t *testing.T) {
	w, a, _ := oneBlock(t)
	at := calico.Path("ipamblocks", "10-0-0-0-30")
	w.require(w.put(at, []byte(`{"metadata": {"name": "10-0-0-0-30", "annotations": {"note": "mine"}}, "later": 1, "spec": {
		"cidr": "10.0.0.0/30", "affinity": "host:a", "allocations": [null, 1, null, null], "unallocated": [3, 0, 2], "newer": {"x": 2},
		"attributes": [{"handle_id": "unused"}, {"handle_id": "vm", "alternateOwnerAttrs": {"pod": "target"}}],
		"sequenceNumber": 1800000000000000001, "sequenceNumberForAllocation": {"1": 1800000000000000000}}}`), nil))
	a.refresh().add()
	for _, want := range []string{
		`"note":"mine"`, `"later":1`, `"newer":{"x":2}`,
		`"attributes":[{"handle_id":"vm","alternateOwnerAttrs":{"pod":"target"}},{"handle_id":"net.c1"`,
		`"allocations":[null,0,null,1]`, `"unallocated":[0,2]`, `"sequenceNumber":1800000000000000002`,
		`"sequenceNumberForAllocation":{"1":1800000000000000000,"3":1800000000000000001}`,
	} {
		if !strings.Contains(string(w.objects[at]), want) {
			t.Errorf("%s lacks %s", w.objects[at], want)
		}
	}
}

func TestDamagedAndHalfDeletedBlocks(t *testing.T) {
	w := newWorld(t)
	w.set("ippools", "two", `{"cidr": "10.0.0.0/30", "blockSize": 32}`)
	w.set("ipamblocks", "10-0-0-2-32", `{"cidr": "mistyped"}`)
	w.set("ipamblocks", "10-0-0-3-32", `{"cidr": "10.0.0.3/32", "allocations": [null], "unallocated": [1]}`)
	w.set("ipamblocks", "10-0-0-0-32", `{"cidr": "10.0.0.0/32", "affinity": "host:a", "allocations": [7], "attributes": []}`)
	w.set("ipamblocks", "10-0-0-1-32", `{"cidr": "10.0.0.1/32", "affinity": "host:b", "allocations": [null], "deleted": true}`)
	a := w.join("a", nil)
	if got := a.add().addresses[0].String(); got != "10.0.0.1" {
		t.Errorf("got %s", got)
	}
	if err := a.refresh().Repair(t.Context()); !strings.Contains(fmt.Sprint(err), "IPAMBlock 10-0-0-0-32: it is malformed") {
		t.Errorf("got %v", err)
	}
}

func TestChoiceOfPools(t *testing.T) {
	w := newWorld(t)
	for name, spec := range map[string]string{
		"a-off":      `{"cidr": "10.1.0.0/24", "disabled": true}`,
		"b-manual":   `{"cidr": "10.2.0.0/24", "assignmentMode": "Manual"}`,
		"c-tunnels":  `{"cidr": "10.3.0.0/24", "allowedUses": ["Tunnel"]}`,
		"d-rack":     `{"cidr": "10.4.0.0/24", "nodeSelector": "rack == '1'"}`,
		"e-bank":     `{"cidr": "10.5.0.0/24", "namespaceSelector": "has(bank)"}`,
		"f-shop":     `{"cidr": "10.6.0.0/24", "namespaceSelector": "has(shop)"}`,
		"g-six":      `{"cidr": "fd00:7::/48", "nodeSelector": "rack == '1'"}`,
		"h-mistyped": `{"cidr": "10.8.0.0/24", "nodeSelector": "rack ="}`,
	} {
		w.set("ippools", name, spec)
	}
	w.objects[calico.Path("ippools", "a-deleted")] = []byte(`{"spec": {"cidr": "10.10.0.0/24"},
		"metadata": {"name": "a-deleted", "deletionTimestamp": "2027-01-01T00:00:00Z"}}`)
	w.objects[calico.Path("ippools", "a-unfit")] = []byte(`{"spec": {"cidr": "10.11.0.0/24"}, "metadata": {"name": "a-unfit"},
		"status": {"conditions": [{"type": "Allocatable", "status": "False", "reason": "CIDROverlap"}]}}`)
	w.objects["/api/v1/namespaces/shop"] = []byte(`{"metadata": {"labels": {"shop": ""}}}`)
	inRack, other := w.join("a", map[string]string{"rack": "1"}), w.join("b", nil)
	w.set("ippools", "i-new", `{"cidr": "10.9.0.0/24"}`)
	named := func(names ...string) agentapi.AssignRequest {
		return agentapi.AssignRequest{Families: []kernel.Family{kernel.IPv4}, Pools: kernel.PerFamily[[]string]{V4: names}}
	}
	for _, c := range []struct {
		node    *node
		request agentapi.AssignRequest
		want    string
	}{
		{inRack, agentapi.AssignRequest{}, "d-rack g-six"}, {inRack, named(), "d-rack"}, {other, agentapi.AssignRequest{}, "f-shop"},
		{other, named("b-manual", "d-rack"), "b-manual"}, {other, named("10.4.0.0/24"), "d-rack"}, {other, named("i-new"), "i-new"},
		{other, fixed("10.5.0.9"), "e-bank"},
	} {
		got, err := c.node.try(c.request)
		w.require(err)
		var names []string
		for _, addr := range got.addresses {
			pool, _ := calico.PoolOf(all[calico.Object[calico.Pool]](w, calico.Path("ippools", "")), kernel.SingleIP(addr))
			names = append(names, pool.Meta.Name)
		}
		if strings.Join(names, " ") != c.want {
			t.Errorf("%+v on %s: got %v, want %s", c.request, c.node.name, names, c.want)
		}
	}
	other.refuses(named("a-off"), cni.TryAgainLater, "a-off is disabled")
	other.refuses(named("a-deleted"), cni.TryAgainLater, "disabled by its deletion")
	other.refuses(named("a-unfit"), cni.TryAgainLater, "disabled by the condition Allocatable")
	other.refuses(named("c-tunnels"), cni.TryAgainLater, "lacks Workload")
	other.refuses(named("h-mistyped"), cni.TryAgainLater, "cannot be read")
	other.refuses(named("none"), cni.TryAgainLater, `no IPPool has the name or the cidr "none"`)
	other.refuses(named("g-six"), cni.InvalidConfig, "among the IPv4 pools")
	other.refuses(agentapi.AssignRequest{Families: kernel.Families}, cni.TryAgainLater, "no IPv6 IPPool")
	other.refuses(fixed("10.1.0.1"), cni.TryAgainLater, "which is disabled")
	other.refuses(fixed("192.0.2.1"), cni.TryAgainLater, "in no IPPool")
	inRack.refuses(fixed("10.5.0.9"), cni.NoAddress, "pod shop/c7 on node b has it")
	other.refuses(agentapi.AssignRequest{Key: ledger.Key{Network: "a_b", ContainerID: "c"}}, cni.InvalidConfig,
		"cannot name an IPAMHandle")
	w.requireIndexes()
}

func TestConfigAndReservations(t *testing.T) {
	w, a, b := oneBlock(t)
	w.config, w.reserved = Config{StrictAffinity: true, IPCooldownSeconds: 30}, []netip.Prefix{netip.MustParsePrefix("10.0.0.0/31")}
	first := a.refresh().add()
	b.refresh().refuses(agentapi.AssignRequest{}, cni.NoAddress, "strictAffinity forbids borrowing")
	b.refuses(fixed("10.0.0.3"), cni.TryAgainLater, "strictAffinity forbids borrowing")
	if got := fmt.Sprint(first.addresses, a.add().addresses); got != "[10.0.0.2] [10.0.0.3]" {
		t.Errorf("got %s", got)
	}
	_, err := a.try(fixed("10.0.0.1"))
	w.require(err)
	w.require(first.del())
	a.refuses(agentapi.AssignRequest{}, cni.NoAddress, "no block is left")
	a.refuses(fixed("10.0.0.2"), cni.NoAddress, "cool down")
	w.now = w.now.Add(30 * time.Second)
	a.add()

	w.set("ippools", "wide", `{"cidr": "10.1.0.0/16"}`)
	w.config = Config{MaxBlocksPerHost: 1}
	a.refresh().refuses(agentapi.AssignRequest{}, cni.NoAddress, "no more than 1")
	w.config = Config{AutoAllocateBlocks: new(false)}
	a.refresh().refuses(agentapi.AssignRequest{}, cni.NoAddress, "autoAllocateBlocks")
}

func TestNodesNetworkIsAvoided(t *testing.T) {
	for address, want := range map[string]string{
		"10.0.0.9/29": "10.0.0.0/30 10.0.0.4/30", "10.0.0.9/8": "10.0.0.0/30 10.0.0.12/30 10.0.0.4/30",
	} {
		w := newWorld(t)
		w.set("ippools", "wide", `{"cidr": "10.0.0.0/28", "blockSize": 30}`)
		w.objects[nodesPath+"/b"] = fmt.Appendf(nil, `{"metadata": {"name": "b", "annotations": {%q: %q}}}`,
			calico.AddressKey(kernel.IPv4), address)
		a := w.join("a", nil)
		a.refuses(fixed("10.0.0.9"), cni.NoAddress, "node b has it")
		a.refuses(fixed("10.0.0.10"), cni.NoAddress, "of the nodes' network")
		for range 4 * len(strings.Fields(want)) {
			a.add()
		}
		a.refuses(agentapi.AssignRequest{}, cni.NoAddress, "no address is left")
		var got []string
		for _, b := range w.blocks() {
			got = append(got, b.spec.CIDR.String())
		}
		if strings.Join(got, " ") != want {
			t.Errorf("beside %s: got %v, want %s", address, got, want)
		}
	}
}

func TestBlocksOfTwoSizesNeverOverlap(t *testing.T) {
	w, a, b := oneBlock(t)
	w.set("ippools", "wide", `{"cidr": "10.0.0.0/28", "blockSize": 29, "assignmentMode": "Manual"}`)
	b.refresh()
	a.add()
	// The second node has yet to see the first one's block.
	b.refuses(fixed("10.0.0.5"), cni.NoAddress, "would overlap 10.0.0.0/30")
	for range 8 {
		_, err := b.try(agentapi.AssignRequest{Families: []kernel.Family{kernel.IPv4}, Pools: kernel.PerFamily[[]string]{V4: []string{"wide"}}})
		w.require(err)
	}
	// A block outlives its pool.
	delete(w.objects, calico.Path("ippools", "tiny"))
	if _, err := b.refresh().try(fixed("10.0.0.5")); !errors.Is(err, errOverlap) || len(w.blocks()) != 2 {
		t.Errorf("got %v and %s", err, w.describe())
	}
}

func TestFixedAddressPassesToThePodsNextSandbox(t *testing.T) {
	w, a, _ := oneBlock(t)
	request := fixed("10.0.0.1")
	request.Pod.Name = "db"
	first, err := a.try(request)
	w.require(err)
	a.refuses(request, cni.NoAddress, "pod shop/db")
	first.stop() // It has a record, so it is the reaper's.
	a.refuses(request, cni.NoAddress, "pod shop/db")
	first.vanish()
	a.refuses(fixed("10.0.0.1"), cni.NoAddress, "pod shop/db")
	_, err = a.try(request)
	w.require(err)
	w.expect("10.0.0.0/30 host:a net.c5")
}

func TestMachinesAddressIsPutBack(t *testing.T) {
	w, a, _ := oneBlock(t)
	backup := maps.Clone(w.objects)
	w.set("ipamblocks", "10-0-0-0-30", `{"cidr": "10.0.0.0/30", "affinity": "host:a", "allocations": [0, null, null, null],
		"unallocated": [1, 2, 3], "attributes": [{"handle_id": "vm", "secondary": {"node": "a", "vmi-name": "vm"}}]}`)
	a.running[netip.MustParseAddr("10.0.0.0")] = new(container)
	w.pass(0, a)
	w.objects = backup
	w.pass(0, a)
	w.expect("10.0.0.0/30 host:a vm")
}

func TestNodeThatComesBackWhileItIsReclaimed(t *testing.T) {
	w, a, b := oneBlock(t)
	a.add().vanish()
	object := w.objects[nodesPath+"/a"]
	delete(w.objects, nodesPath+"/a")
	w.intercept = func(_, at string, do func() error) error {
		err := do()
		if at == nodesPath+"/a" {
			w.intercept, w.objects[at] = nil, object
			a.refresh().add()
		}
		return err
	}
	w.pass(2*grace, b)
	w.expect("10.0.0.0/30 host:a net.c1 net.c2")
}

func TestEmptyBlockIsTakenOnceItIsOld(t *testing.T) {
	w, a, b := oneBlock(t)
	w.require(a.add().del())
	borrower := b.refresh().add()
	w.expect("10.0.0.0/30 host:a net.c2")
	w.require(borrower.del())
	w.now = w.now.Add(minClaimAge)
	b.add()
	w.expect("10.0.0.0/30 host:b net.c3")
}

func TestInterfacesOfOneContainerShareAHandle(t *testing.T) {
	w, a, _ := oneBlock(t)
	a.add()
	second, err := a.try(agentapi.AssignRequest{Key: ledger.Key{Network: "net", ContainerID: "c1", IfName: "net1"}})
	w.require(err)
	w.expect("10.0.0.0/30 host:a net.c1 net.c1")
	if o := w.blocks()[0].spec.attributeOf(second.addresses[0]); o.pod().String() != "shop/c1" || o.Secondary["pod"] != "" {
		t.Errorf("calico-kube-controllers would free the second interface's address, or Cleat could not: %v", o.Secondary)
	}
	clear(a.running) // The first interface is down.
	w.require(second.del())
	w.expect("10.0.0.0/30 host:a net.c1")
}

func TestRestoredBackup(t *testing.T) {
	for _, lose := range []string{"nothing", "the ledger", "the cache"} {
		w, a, b := oneBlock(t)
		empty := maps.Clone(w.objects)
		gone := a.add()
		backup := maps.Clone(w.objects)
		w.require(gone.del())
		w.now = w.now.Add(time.Second)
		_, err := a.try(fixed("10.0.0.0"))
		w.require(err)
		a.add()
		w.require(a.refresh().Repair(t.Context()))
		switch lose {
		case "the ledger":
			clear(a.records)
		case "the cache":
			clear(a.cache)
		}

		// The backup has an earlier owner of one address, and lacks the other. An ADD comes before the repair.
		w.objects = backup
		a.restart().add()
		w.require(a.refresh().Repair(t.Context()))
		w.expect("10.0.0.0/30 host:a net.c2 net.c3 net.c4")

		// With the block gone, another node takes a block that it has never seen.
		w.pass(0, b)
		w.objects = empty
		w.set("ippools", "wide", `{"cidr": "10.1.0.0/30", "blockSize": 30}`)
		b.restart().add()
		w.require(a.refresh().Repair(t.Context()))
		w.expect("10.0.0.0/30 host:a net.c2 net.c3 net.c4; 10.1.0.0/30 host:b net.c5")
	}
}

func TestRestoredLedger(t *testing.T) {
	w, a, _ := oneBlock(t)
	gone, backup := a.add(), maps.Clone(a.records)
	w.require(gone.del())
	backup[gone.key].Steps[0].Failed, w.now = time.Time{}, w.now.Add(time.Second)
	_, err := a.try(fixed("10.0.0.0"))
	w.require(err)
	a.records = backup
	w.require(a.restart().Repair(t.Context()))
	w.require(gone.del())
	w.expect("10.0.0.0/30 host:a net.c2")
}

// Nothing repeats the DEL of a container with no record.
func TestInterruptedReleaseLeavesNothing(t *testing.T) {
	for at := range 3 {
		w, a, _ := oneBlock(t)
		c, count := a.add(), 0
		c.vanish()
		w.intercept = func(_, _ string, do func() error) error {
			if count++; count > at {
				return errOutage
			}
			return do()
		}
		if err := c.del(); !errors.Is(err, errOutage) {
			t.Fatalf("got %v", err)
		}
		w.intercept = nil
		w.pass(grace, a)
		w.expect("10.0.0.0/30 host:a")
	}
}

func TestAffinityAloneGivesANodeABlock(t *testing.T) {
	w, a, _ := oneBlock(t)
	w.config.AutoAllocateBlocks = new(false)
	w.set("blockaffinities", "a-10-0-0-0-30", `{"cidr": "10.0.0.0/30", "node": "a", "state": "confirmed", "deleted": "false"}`)
	w.pass(grace, a)
	a.add()
	w.expect("10.0.0.0/30 host:a net.c1")
}

func TestAddressGivenTwiceAfterARestoreIsReported(t *testing.T) {
	w, a, b := oneBlock(t)
	backup := maps.Clone(w.objects)
	a.add()
	w.objects, w.nodes = backup, []*node{b}
	b.add()
	if err := a.refresh().Repair(t.Context()); !strings.Contains(fmt.Sprint(err), "pod shop/c2 on node b has it; restart one") {
		t.Errorf("got %v", err)
	}
}

func TestLeakedAddresses(t *testing.T) {
	w := newWorld(t)
	w.set("ippools", "one", `{"cidr": "10.0.0.0/26"}`)
	a, b := w.join("a", nil), w.join("b", nil)
	for _, pod := range []string{
		``, `{"spec": {"nodeName": "b"}}`, `{"spec": {"nodeName": "a"}, "status": {"phase": "Failed"}}`,
		`{"spec": {"nodeName": "a"}, "status": {"podIPs": [{"ip": "10.0.0.60"}]}}`,
		`{"spec": {"nodeName": "a"}, "metadata": {"annotations": {"cni.projectcalico.org/containerID": "later"}}}`,
		// These two may have the address where the host cannot see it.
		`{"spec": {"nodeName": "a"}, "status": {"podIPs": [{"ip": "10.0.0.5"}]}}`,
		`{"spec": {"nodeName": "a"}, "metadata": {"annotations": {"cni.projectcalico.org/containerID": "c7"}}}`,
	} {
		c := a.add()
		if c.vanish(); pod != "" {
			w.objects[podsPath+"/"+c.key.ContainerID] = []byte(pod)
		}
	}
	delete(a.records, a.add().key) // It runs, with no record and no object.
	a.add().stop()                 // It has a record, so it is the reaper's.
	before := w.describe()
	w.pass(2*grace, b)
	w.pass(grace-time.Second, a)
	w.expect(before)
	w.pass(time.Second, a)
	w.expect("10.0.0.0/26 host:a net.c6 net.c7 net.c8 net.c9")
}

func TestEmptyBlocksAreGivenUp(t *testing.T) {
	w := newWorld(t)
	w.set("ippools", "one", `{"cidr": "10.0.0.0/31", "blockSize": 32}`)
	a := w.join("a", nil)
	for _, c := range []*container{a.add(), a.add()} {
		w.require(c.del())
	}
	w.pass(grace, a)
	w.expect("10.0.0.1/32 host:a")
	w.set("ippools", "one", `{"cidr": "10.0.0.0/31", "blockSize": 32, "disabled": true}`)
	w.pass(grace, a)
	w.expect("")
}

func TestDeletedNode(t *testing.T) {
	w := newWorld(t)
	w.set("ippools", "one", `{"cidr": "10.0.0.0/30", "blockSize": 30, "ipipMode": "Always"}`)
	a, b := w.join("a", nil), w.join("b", nil)
	w.require(a.KeepTunnelAddresses(t.Context()))
	a.add()
	borrower := b.add()
	const before = "10.0.0.0/30 host:a ipip-tunnel-addr-a net.c1 net.c2"
	w.objects[podsPath+"/c1"] = []byte(`{"spec": {"nodeName": "a"}}`)
	delete(w.objects, nodesPath+"/a")
	w.pass(2*grace, b)
	w.expect(before)
	delete(w.objects, podsPath+"/c1")
	w.pass(grace-time.Second, b)
	w.expect(before)
	w.pass(2*grace, b)
	w.expect("10.0.0.0/30 net.c2")
	w.require(borrower.del())
	w.expect("")
}

func TestTunnelAddresses(t *testing.T) {
	w := newWorld(t)
	w.set("ippools", "four", `{"cidr": "10.0.0.0/30", "blockSize": 30, "ipipMode": "Always"}`)
	w.set("ippools", "six", `{"cidr": "fd00::/126", "blockSize": 126, "vxlanMode": "CrossSubnet"}`)
	a := w.join("a", nil)
	w.objects[nodesPath+"/a"] = fmt.Appendf(nil, `{"metadata": {"name": "a", "annotations": {%q: "10.0.0.2"}}}`, calico.IPIPAddressKey)
	keep := func(published, blocks string) {
		t.Helper()
		a.refresh()
		for range 2 { // The second round has a view that lags.
			w.require(a.KeepTunnelAddresses(t.Context()))
		}
		self := a.refresh().seen.Nodes["a"]
		got := fmt.Sprint(self.IPIPAddress, self.VXLANAddress.V4, self.VXLANAddress.V6)
		if got = strings.ReplaceAll(got, "invalid IP", "-"); got != published {
			t.Errorf("published %s, want %s", got, published)
		}
		w.expect(blocks)
	}
	const six = "; fd00::/126 host:a vxlan-v6-tunnel-addr-a"
	keep("10.0.0.2 - fd00::", "10.0.0.0/30 host:a ipip-tunnel-addr-a"+six)

	// A Node that has registered again gets the same addresses.
	w.objects[nodesPath+"/a"] = []byte(`{"metadata": {"name": "a"}}`)
	clear(a.cache)
	a.restart()
	keep("10.0.0.2 - fd00::", "10.0.0.0/30 host:a ipip-tunnel-addr-a"+six)

	w.set("ippools", "four", `{"cidr": "10.0.0.0/30", "blockSize": 30, "vxlanMode": "Always"}`)
	keep("- 10.0.0.0 fd00::", "10.0.0.0/30 host:a vxlan-tunnel-addr-a"+six)

	// A disabled pool's tunnel stays for as long as a pod needs it.
	c, err := a.try(fixed("10.0.0.3"))
	w.require(err)
	w.set("ippools", "four", `{"cidr": "10.0.0.0/30", "blockSize": 30, "vxlanMode": "Always", "disabled": true}`)
	keep("- 10.0.0.0 fd00::", "10.0.0.0/30 host:a vxlan-tunnel-addr-a net.c1"+six)
	w.require(c.del())
	keep("- - fd00::", "10.0.0.0/30 host:a"+six)
}
