package whereabouts

import (
	"encoding/json"
	"flag"
	"fmt"
	"log/slog"
	"maps"
	"math/rand/v2"
	"net/http/httptest"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/cluster/kube"
	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/ledger"
)

var histories = flag.Int("histories", 40, "how many histories of a cluster to try")

const (
	modelTick   = 90 * time.Second
	modelPeriod = 2 * modelTick
	modelPool   = "/apis/" + group + "/namespaces/pools/ippools/10.5.0.0-24"
)

var modelSpan = agentapi.Span{Subnet: netip.MustParsePrefix("10.5.0.0/24"), First: netip.MustParseAddr("10.5.0.1"), Last: netip.MustParseAddr("10.5.0.12")}

// world is the truth about a cluster whose agents are the real Pools.
type world struct {
	*testing.T
	dice    *rand.Rand
	server  *memoryServer
	client  *kube.Client
	backup  map[string]json.RawMessage
	now     time.Time
	hosts   []*host
	living  []*sandbox
	history []string
	// diskLost says that an agent may have forgotten another's claim, which is all that speaks for a pod of Whereabouts'.
	diskLost bool
}

type host struct {
	name   string
	ledger *ledger.Ledger
	// pools is nil while the agent is down.
	pools *Pools
	// shown is the Nodes as its watch last brought them.
	shown         map[string]bool
	behind, woken bool
	// vacant counts the ticks with no Node and no pod.
	vacant int
}

type sandbox struct {
	*ledger.Record
	host *host
	addr netip.Addr
	// heardBy has the hosts whose watch has brought a claim to it.
	heardBy map[*host]bool
}

func nodePath(name string) string { return "/api/v1/nodes/" + name }
func (s *sandbox) path() string   { return "/api/v1/namespaces/default/pods/" + s.Pod.Name }

func (w *world) note(format string, args ...any) {
	w.history = append(w.history, fmt.Sprintf(format, args...))
}

func (w *world) require(err error) {
	w.Helper()
	if err != nil {
		w.Fatal(err)
	}
}

func (w *world) pool() *pool {
	if p, err := parsePool(w.server.objects[modelPool]); err == nil {
		return p
	}
	return poolOf(modelSpan.Subnet.String())
}

func (w *world) annotations(h *host) (_ map[string]string, exists bool) {
	var node struct {
		Metadata struct{ Annotations map[string]string }
	}
	exists = json.Unmarshal(w.server.objects[nodePath(h.name)], &node) == nil
	return node.Metadata.Annotations, exists
}

// listed reports whether a sandbox's Node claims its address.
func (w *world) listed(s *sandbox) bool {
	annotations, _ := w.annotations(s.host)
	return parseClaim(annotations[claimAnnotation]).has("", netip.PrefixFrom(s.addr, 24))
}

// checkPatch holds the first rule: whatever the API says, nobody frees what a pool keeps for a living sandbox.
func (w *world) checkPatch(beforeText, afterText json.RawMessage) {
	before, _ := parsePool(beforeText)
	after, _ := parsePool(afterText)
	for _, s := range w.living {
		if !before.Spec.Range.IsValid() || before.nodeOf(before.offsetOf(s.addr)) == "" && w.diskLost {
			continue
		}
		offset := before.offsetOf(s.addr)
		_, taken := after.Spec.Allocations[offset]
		had, has := before.Spec.Allocations[offset].ID == s.ContainerID, after.Spec.Allocations[offset].ID == s.ContainerID
		if had && !has || before.nodeOf(offset) == s.host.name && !taken {
			w.Errorf("%s was taken from %s on %s", s.addr, s.ContainerID, s.host.name)
		}
	}
}

func (w *world) register(h *host) {
	if _, exists := w.annotations(h); !exists {
		w.server.create(nodePath(h.name), tree{})
	}
}

func (w *world) startAgent(h *host) {
	h.pools, h.behind, h.shown = New(&kube.Pods{Client: w.client}, "pools", h.ledger, modelPeriod), false, map[string]bool{}
	h.pools.claims.absences.now = func() time.Time { return w.now }
	h.pools.Join(Node{
		Name: h.name, Wake: func() { h.woken = true }, MayLive: func(*ledger.Record) bool { return true },
		HasPod: func(pod ledger.Pod) bool {
			return slices.ContainsFunc(w.server.list("pods", h.name), func(text json.RawMessage) bool { return treeOf(text)["metadata"].(tree)["name"] == pod.Name })
		},
		Scan: func() func(netip.Addr) bool {
			return func(addr netip.Addr) bool {
				return slices.ContainsFunc(w.living, func(s *sandbox) bool { return s.host == h && s.addr == addr })
			}
		},
	})
	w.watch(h)
	h.pools.NodesListed()
	w.round(h)
}

func (w *world) stopAgent(h *host) {
	if h.pools != nil {
		h.pools.Save()
	}
	h.pools = nil
}

func (w *world) watch(h *host) {
	for _, other := range w.hosts {
		annotations, exists := w.annotations(other)
		if exists || h.shown[other.name] {
			h.pools.NoteNode(other.name, annotations, !exists)
		}
		if h.shown[other.name] = true; !exists {
			delete(h.shown, other.name)
		}
	}
	for _, s := range w.living {
		s.heardBy[h] = s.heardBy[h] || w.listed(s)
	}
}

// round is one of the agent's. It holds the second rule: afterwards the Node lists all that runs there, even if the watch is behind.
func (w *world) round(h *host) {
	h.woken = false
	if err := h.pools.Keep(w.Context(), maps.Keys(h.shown)); err != nil && !strings.Contains(err.Error(), "restart one of the two") {
		w.Fatal(err)
	}
	_, err := h.pools.Reclaim(w.Context())
	w.require(err)
	w.require(h.pools.AddPlaceholders(w.Context()))
	if s := w.unlisted(h); s != nil {
		w.Errorf("after a round, %s does not claim %s", h.name, s.addr)
	}
}

func (w *world) unlisted(h *host) *sandbox {
	for _, s := range w.living {
		if _, exists := w.annotations(h); exists && s.host == h && !w.listed(s) {
			return s
		}
	}
	return nil
}

// tick lets time pass. A node that stays out of the cluster for a whole period is taken to be switched off.
func (w *world) tick() {
	w.now = w.now.Add(modelTick)
	for _, h := range w.hosts {
		h.vacant++
		if _, exists := w.annotations(h); exists || len(w.server.list("pods", h.name)) > 0 {
			h.vacant = 0
		}
		if modelTick*time.Duration(h.vacant) >= modelPeriod {
			w.switchOff(h)
		}
	}
	for _, i := range w.dice.Perm(len(w.hosts)) {
		if w.hosts[i].pools != nil {
			w.round(w.hosts[i])
		}
	}
}

func (w *world) switchOff(h *host) {
	w.living = slices.DeleteFunc(w.living, func(s *sandbox) bool { return s.host == h })
	w.wipe(h)
}

// wipe ends the agent, and deletes its files.
func (w *world) wipe(h *host) {
	w.require(os.RemoveAll(filepath.Dir(h.ledger.RunDir)))
	h.pools, w.diskLost = nil, true
	for _, s := range w.living {
		delete(s.heardBy, h)
	}
}

func (w *world) newSandbox(h *host) *sandbox {
	name := fmt.Sprint("pod", w.server.serial)
	s := &sandbox{host: h, heardBy: map[*host]bool{}, Record: &ledger.Record{
		Key: ledger.Key{Network: "lan", ContainerID: name, IfName: "net1"}, Pod: ledger.Pod{Namespace: "default", Name: name},
		Steps: []ledger.Step{{Plugin: "whereabouts", Parts: ledger.Parts{Pooled: &ledger.Pooled{Subnets: []netip.Prefix{modelSpan.Subnet}}}}},
	}}
	w.server.create(s.path(), tree{"spec": tree{"nodeName": h.name}})
	return s
}

// add holds the third rule: no living sandbox's address is given again by an agent that has ever been shown it.
func (w *world) add(s *sandbox) {
	allocated, err := s.host.pools.Allocate(w.Context(), agentapi.AllocateRequest{Key: s.Key, Pod: s.Pod, Spans: []agentapi.Span{modelSpan}, Exclusive: true}, s.host.name)
	if w.note("  %s gets %v, %v", s.ContainerID, allocated.Addresses, err); err != nil {
		w.del(s)
		return
	}
	s.addr, s.Steps[0].Pooled.Addresses, s.Steps[0].Pooled.Namespace = allocated.Addresses[0].Addr(), allocated.Addresses, allocated.Namespace
	for _, other := range w.living {
		if other.addr != s.addr {
			continue
		} else if other.host == s.host || other.heardBy[s.host] {
			w.Errorf("%s is given again, while %s on %s has it", s.addr, other.ContainerID, other.host.name)
		}
		w.del(s)
		return
	}
	w.require(s.host.ledger.Save(s.Record))
	w.living = append(w.living, s)
}

func (w *world) del(s *sandbox) {
	w.living = slices.DeleteFunc(w.living, func(other *sandbox) bool { return other == s })
	w.require(s.host.pools.Return(w.Context(), agentapi.ReturnRequest{Key: s.Key, Pooled: *s.Steps[0].Pooled}))
	w.require(s.host.ledger.Delete(s.Tag()))
}

// step makes one thing happen, to one host or one of the sandboxes.
func (w *world) step() {
	h := w.hosts[w.dice.IntN(len(w.hosts))]
	var s *sandbox
	if len(w.living) > 0 {
		s = w.living[w.dice.IntN(len(w.living))]
	}
	events := []string{
		"pod starts", "pod starts", "pod starts", "pod starts", "pod ends", "pod ends", "pod's object is deleted", "interface is plugged again",
		"Node is deleted", "pods' objects are deleted", "Node registers", "Node registers", "backup", "restore", "restore", "pool is deleted", "pool is rolled back",
		"agent stops", "agent restarts", "agent restarts", "disk is lost", "watch stalls or resumes", "round", "round", "tick", "tick", "tick",
	}
	w.happen(events[w.dice.IntN(len(events))], h, s)
}

// happen applies an event, and lets the watches bring it.
func (w *world) happen(event string, h *host, s *sandbox) {
	w.note("%s: %s", h.name, event)
	w.apply(event, h, s)
	for _, h := range w.hosts {
		if h.pools == nil || h.behind {
			continue
		} else if w.watch(h); w.unlisted(h) != nil && !h.woken {
			w.Errorf("%s sees that its Node lacks an address, and waits for its timer", h.name)
		}
	}
}

func (w *world) apply(event string, h *host, s *sandbox) {
	objects := w.server.objects
	switch {
	case event == "pod starts" && h.pools != nil:
		w.add(w.newSandbox(h))
	case event == "pod ends" && s != nil && s.host.pools != nil:
		w.note("  %s", s.ContainerID)
		w.del(s)
		delete(objects, s.path())
	case strings.HasPrefix(event, "interface") && s != nil && s.host.pools != nil:
		if w.del(s); event == "interface is unplugged during a restore" {
			w.apply("restore", h, nil)
		}
		s.heardBy, s.Steps[0].Pooled.Addresses = map[*host]bool{}, nil
		w.add(s)
	case event == "pod's object is deleted" && s != nil:
		w.note("  %s", s.ContainerID)
		delete(objects, s.path())
	case event == "pods' objects are deleted":
		for _, text := range w.server.list("pods", h.name) {
			delete(objects, fmt.Sprint("/api/v1/namespaces/default/pods/", treeOf(text)["metadata"].(tree)["name"]))
		}
	case event == "Node is deleted":
		delete(objects, nodePath(h.name))
	case event == "Node registers":
		w.register(h)
	case event == "backup":
		w.backup = maps.Clone(objects)
	case event == "restore":
		w.server.objects = maps.Clone(w.backup)
	case event == "pool is deleted":
		maps.DeleteFunc(objects, func(at string, _ json.RawMessage) bool { return strings.Contains(at, group) })
	case event == "pool is rolled back" && w.backup[modelPool] != nil:
		w.server.create(modelPool, treeOf(w.backup[modelPool]))
	case event == "agent stops":
		w.stopAgent(h)
	case event == "disk is lost":
		w.wipe(h)
		// With no trace in its files, its Node or the pool, an address is beyond help.
		w.living = slices.DeleteFunc(w.living, func(s *sandbox) bool {
			return s.host == h && !w.listed(s) && w.pool().nodeOf(w.pool().offsetOf(s.addr)) != h.name
		})
		w.startAgent(h)
	case event == "agent restarts":
		w.stopAgent(h)
		w.startAgent(h)
	case event == "watch stalls or resumes":
		h.behind = !h.behind
	case event == "round" && h.pools != nil:
		w.round(h)
	case event == "tick":
		w.tick()
	}
}

// settle holds the last rule: once the cluster is left alone, the pool has
// the living pods and no others, and nothing is left when they end. The last node is gone for good.
func (w *world) settle() {
	w.note("settle")
	gone := w.hosts[len(w.hosts)-1]
	w.switchOff(gone)
	delete(w.server.objects, nodePath(gone.name))
	maps.DeleteFunc(w.server.objects, func(at string, _ json.RawMessage) bool {
		return strings.Contains(at, "/pods/") && !slices.ContainsFunc(w.living, func(s *sandbox) bool { return s.path() == at })
	})
	staying := w.hosts[:len(w.hosts)-1]
	for _, h := range staying {
		if w.register(h); h.pools == nil {
			w.startAgent(h)
		}
	}
	rest := func() {
		for range 3 * modelPeriod / modelTick {
			for _, h := range staying {
				w.watch(h)
			}
			w.tick()
		}
	}
	rest()
	p := w.pool()
	for _, s := range w.living {
		if _, taken := p.Spec.Allocations[p.offsetOf(s.addr)]; !taken {
			w.Errorf("the pool lacks %s of %s", s.addr, s.ContainerID)
		}
		delete(p.Spec.Allocations, p.offsetOf(s.addr))
	}
	for _, s := range slices.Clone(w.living) {
		maps.DeleteFunc(p.Spec.Allocations, func(_ string, a allocation) bool { return a.ID == s.ContainerID })
		w.apply("pod ends", s.host, s)
	}
	if len(p.Spec.Allocations) > 0 {
		w.Errorf("these have leaked: %v", p.Spec.Allocations)
	}
	rest()
	if left, reserved := w.pool().Spec.Allocations, w.server.list(reservationsResource, ""); len(left)+len(reserved) > 0 {
		w.Errorf("with no pod, these are left: %v %s", left, reserved)
	}
}

func newWorld(t *testing.T, seed uint64) *world {
	w := &world{T: t, dice: rand.New(rand.NewPCG(seed, 0)), now: time.Now()}
	w.server = &memoryServer{objects: map[string]json.RawMessage{}, patched: w.checkPatch}
	listener := httptest.NewServer(w.server)
	level := slog.SetLogLoggerLevel(slog.LevelWarn)
	t.Cleanup(func() {
		listener.Close()
		if slog.SetLogLoggerLevel(level); t.Failed() {
			t.Log("the history:\n" + strings.Join(w.history, "\n"))
		}
	})
	var err error
	w.client, err = kube.Connect(kube.Access{Server: listener.URL})
	w.require(err)
	// Whereabouts has served one pod on each node.
	allocations := map[string]allocation{}
	for i, addr := 1, modelSpan.First; i <= 3; i, addr = i+1, addr.Next() {
		dir := t.TempDir()
		h := &host{name: fmt.Sprint("n", i), ledger: &ledger.Ledger{StateDir: dir + "/host/state", RunDir: dir + "/host/run"}}
		w.register(h)
		s := w.newSandbox(h)
		s.addr, allocations[fmt.Sprint(i)] = addr, allocation{s.ContainerID, s.Pod.String(), s.IfName}
		w.hosts, w.living = append(w.hosts, h), append(w.living, s)
	}
	w.server.create(modelPool, tree{"spec": treeOf(cni.JSON(tree{"range": modelSpan.Subnet, "allocations": allocations}))})
	w.backup = maps.Clone(w.server.objects)
	for _, h := range w.hosts {
		w.startAgent(h)
	}
	for _, h := range w.hosts {
		w.watch(h)
	}
	return w
}

// These are too rare among the random histories. Each event names its host, and befalls the newest sandbox there.
func TestChosenOrdersOfEvents(t *testing.T) {
	for name, history := range map[string]string{
		"a Node and its pods are deleted for less than a period": "2 pod starts; 2 agent stops; 2 Node is deleted; 2 pods' objects are deleted; " +
			"1 tick; 2 Node registers; 1 tick; 1 tick; 1 tick; 1 pod starts",
		"a deleted Node's pods stay":                "2 pod starts; 2 agent stops; 2 Node is deleted; 1 tick; 1 tick; 1 tick; 1 tick; 1 pool is deleted; 1 pod starts; 1 pod starts",
		"a pod of Whereabouts' outlives its object": "2 pod's object is deleted; 1 tick; 1 tick; 1 tick; 1 tick; 1 pod starts",
		"a restore brings back an unplugged interface's allocation": "1 pod starts; 2 pod starts; 1 backup; 1 pod ends; 2 interface is plugged again; 3 pod starts; " +
			"2 interface is unplugged during a restore",
	} {
		t.Run(name, func(t *testing.T) {
			w, newest := newWorld(t, 0), map[*host]*sandbox{}
			for line := range strings.SplitSeq(history, "; ") {
				for _, s := range w.living {
					newest[s.host] = s
				}
				h := w.hosts[line[0]-'1']
				w.happen(line[2:], h, newest[h])
			}
			w.settle()
		})
	}
}

func TestNoOrderOfEventsHarmsTheLivingOrLeaks(t *testing.T) {
	for seed := range uint64(*histories) {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			w := newWorld(t, seed)
			for range 50 {
				if w.step(); t.Failed() {
					return
				}
			}
			w.settle()
		})
	}
}
