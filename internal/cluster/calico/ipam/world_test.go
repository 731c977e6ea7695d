package ipam

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"net/netip"
	"path"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cluster/calico"
	"github.com/cleatnet/cleat/internal/cluster/kube"
	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/ledger"
	"github.com/cleatnet/cleat/internal/testkit/proptest"
)

func TestMain(m *testing.M) {
	slog.SetDefault(slog.New(slog.DiscardHandler))
	proptest.Main(m, 40)
}

// server keeps objects in memory, so that a test can decide what happens between any two requests. The real server is
// in test/e2e/calico.
type server struct {
	objects map[string]json.RawMessage
	version int
	// intercept, if set, is given each request, and a function that carries it out.
	intercept func(verb, path string, do func() error) error
}

func (s *server) serve(verb, path string, do func() error) error {
	if s.intercept != nil {
		return s.intercept(verb, path, do)
	}
	return do()
}

func decode(data json.RawMessage, into any) error {
	if into == nil {
		return nil
	}
	return json.Unmarshal(data, into)
}

func (s *server) list(collection string) (items []json.RawMessage) {
	for _, name := range slices.Sorted(maps.Keys(s.objects)) {
		if path.Dir(name) == collection {
			items = append(items, s.objects[name])
		}
	}
	return items
}

func (s *server) Get(_ context.Context, at string, result any) error {
	return s.serve("GET", at, func() error {
		if path.Dir(at) == "/apis/"+calico.APIVersion {
			return decode(cni.JSON(map[string]any{"items": s.list(at)}), result)
		} else if s.objects[at] == nil {
			return apierrors.NewNotFound(schema.GroupResource{}, at)
		}
		return decode(s.objects[at], result)
	})
}

func metaOf(data json.RawMessage) kube.Meta {
	var o struct{ Metadata kube.Meta }
	_ = json.Unmarshal(data, &o)
	return o.Metadata
}

func (s *server) put(at string, data json.RawMessage, result any) error {
	var whole cni.Object
	if err := json.Unmarshal(data, &whole); err != nil {
		return err
	}
	s.version++
	metadata := whole.Child("metadata")
	metadata.Set("resourceVersion", strconv.Itoa(s.version))
	whole.Set("metadata", metadata)
	s.objects[at] = cni.JSON(whole)
	return decode(s.objects[at], result)
}

func (s *server) requireVersion(at, version string) error {
	if s.objects[at] == nil {
		return apierrors.NewNotFound(schema.GroupResource{}, at)
	} else if metaOf(s.objects[at]).ResourceVersion != version {
		return apierrors.NewConflict(schema.GroupResource{}, at, errors.New("it has changed"))
	}
	return nil
}

func (s *server) CreateAndRead(_ context.Context, collection string, object, result any) error {
	data := cni.JSON(object)
	at := collection + "/" + metaOf(data).Name
	return s.serve("POST", at, func() error {
		if s.objects[at] != nil {
			return apierrors.NewAlreadyExists(schema.GroupResource{}, at)
		}
		return s.put(at, data, result)
	})
}

func (s *server) UpdateAndRead(_ context.Context, at string, object, result any) error {
	data := cni.JSON(object)
	return s.serve("PUT", at, func() error {
		if err := s.requireVersion(at, metaOf(data).ResourceVersion); err != nil {
			return err
		}
		return s.put(at, data, result)
	})
}

func (s *server) DeleteVersion(_ context.Context, at string, seen kube.Meta) error {
	return s.serve("DELETE", at, func() error {
		err := s.requireVersion(at, seen.ResourceVersion)
		if err == nil {
			delete(s.objects, at)
		}
		return err
	})
}

// Patch knows only a node's annotations.
func (s *server) Patch(_ context.Context, status string, change, _ any) error {
	return s.serve("PATCH", status, func() error {
		var node nodeObject
		at := path.Dir(status)
		if err := errors.Join(json.Unmarshal(s.objects[at], &node), json.Unmarshal(cni.JSON(change), &node)); err != nil {
			return err
		}
		return s.put(at, cni.JSON(node), nil)
	})
}

func (s *server) HasPods(_ context.Context, node string) (bool, error) {
	return slices.ContainsFunc(s.list(podsPath), func(pod json.RawMessage) bool {
		return strings.Contains(string(pod), `"`+node+`"`)
	}), nil
}

const podsPath, nodesPath = "/api/v1/namespaces/shop/pods", "/api/v1/nodes"

type nodeObject struct {
	Metadata struct {
		Name        string            `json:"name"`
		Labels      map[string]string `json:"labels"`
		Annotations map[string]string `json:"annotations"`
	} `json:"metadata"`
}

// tester is a *testing.T or a *rapid.T.
type tester interface {
	Helper()
	Context() context.Context
	Fatalf(string, ...any)
}

// world is a cluster with a clock of its own.
type world struct {
	tester
	*server
	now      time.Time
	config   Config
	reserved []netip.Prefix
	nodes    []*node
	serial   int
}

const grace = 5 * time.Minute

func newWorld(t tester) *world {
	return &world{tester: t, server: &server{objects: map[string]json.RawMessage{}}, now: time.Unix(1800000000, 0)}
}

func (w *world) require(err error) {
	w.Helper()
	if err != nil {
		w.Fatalf("%v", err)
	}
}

func (w *world) set(resource, name, spec string) {
	w.require(w.put(calico.Path(resource, name), fmt.Appendf(nil, `{"metadata": {"name": %q}, "spec": %s}`, name, spec), nil))
}

func all[T any](w *world, collection string) (objects []T) {
	w.require(json.Unmarshal(cni.JSON(w.list(collection)), &objects))
	return objects
}

func (w *world) blocks() []*object[block] {
	return all[*object[block]](w, calico.Path("ipamblocks", ""))
}

// describe lists the blocks, each with its affinity and its addresses' handles.
func (w *world) describe() string {
	var text strings.Builder
	for _, b := range w.blocks() {
		fmt.Fprint(&text, b.spec.CIDR)
		if b.spec.Affinity != nil {
			text.WriteString(" " + *b.spec.Affinity)
		}
		for _, o := range b.spec.owners() {
			text.WriteString(" " + o.Handle)
		}
		text.WriteString("; ")
	}
	return strings.TrimSuffix(text.String(), "; ")
}

// requireIndexes requires that the handles and the affinities say what the blocks say.
func (w *world) requireIndexes() {
	w.Helper()
	want, got := map[string]int{}, map[string]int{}
	for _, b := range w.blocks() {
		if b.spec.Affinity != nil {
			want[fmt.Sprint(*b.spec.Affinity, " ", b.spec.CIDR, " confirmed")]++
		}
		for _, o := range b.spec.owners() {
			want[fmt.Sprint(o.Handle, " ", b.spec.CIDR)]++
		}
	}
	for _, a := range all[*object[affinity]](w, calico.Path("blockaffinities", "")) {
		got[fmt.Sprint(hostAffinity(a.spec.Node), " ", a.spec.CIDR, " ", a.spec.State)]++
	}
	for _, h := range all[*object[handle]](w, calico.Path("ipamhandles", "")) {
		for cidr, count := range h.spec.Blocks {
			got[fmt.Sprint(h.spec.ID, " ", cidr)] = count
		}
	}
	if !maps.Equal(got, want) {
		w.Fatalf("the affinities and handles say %v, and the blocks %v", got, want)
	}
}

// node is a host and its agent. Its view stays as it is until refresh.
type node struct {
	*Allocator
	world   *world
	name    string
	seen    View
	running map[netip.Addr]*container
	records map[ledger.Key]*ledger.Record
	cache   map[string]json.RawMessage
}

type container struct {
	node      *node
	key       ledger.Key
	addresses []netip.Addr
}

func (w *world) join(name string, labels map[string]string) *node {
	var object nodeObject
	object.Metadata.Name, object.Metadata.Labels = name, labels
	w.require(w.put(nodesPath+"/"+name, cni.JSON(object), nil))
	n := &node{
		world: w, name: name, running: map[netip.Addr]*container{}, records: map[ledger.Key]*ledger.Record{},
		cache: map[string]json.RawMessage{},
	}
	w.nodes = append(w.nodes, n)
	return n.restart()
}

func (n *node) restart() *node {
	n.Allocator = New(Settings{
		API: n.world.server, Host: n, Node: n.name, Grace: grace,
		View: func() View { return n.seen }, Now: func() time.Time { return n.world.now },
	})
	return n.refresh()
}

func (n *node) refresh() *node {
	w := n.world
	n.seen = View{
		Pools:      all[calico.Object[calico.Pool]](w, calico.Path("ippools", "")),
		Blocks:     all[calico.Object[calico.Block]](w, calico.Path("ipamblocks", "")),
		Affinities: all[calico.Object[calico.Affinity]](w, calico.Path("blockaffinities", "")),
		Nodes:      map[string]*calico.Node{}, Reserved: kernel.Aggregate(w.reserved), Config: w.config,
	}
	for _, o := range all[nodeObject](w, nodesPath) {
		n.seen.Nodes[o.Metadata.Name] = calico.NodeOf(o.Metadata.Name,
			&kube.Description{Labels: o.Metadata.Labels, Calico: o.Metadata.Annotations})
	}
	return n
}

func (n *node) Routes(addr netip.Addr) bool { return n.running[addr] != nil }
func (n *node) Scan() func(netip.Addr) bool { return n.Routes }

func (n *node) Records() ([]*ledger.Record, error) {
	return slices.Collect(maps.Values(n.records)), nil
}
func (n *node) LoadCache(name string, value any) bool {
	return json.Unmarshal(n.cache[name], value) == nil
}
func (n *node) StoreCache(name string, value any) { n.cache[name] = cni.JSON(value) }

// try does what an ADD does. After an error, the container still needs its DEL.
func (n *node) try(request agentapi.AssignRequest) (*container, error) {
	if n.world.serial++; request.Key.ContainerID == "" {
		request.Key = ledger.Key{Network: "net", ContainerID: fmt.Sprint("c", n.world.serial), IfName: "eth0"}
	}
	request.Pod = ledger.Pod{Namespace: "shop", Name: cmp.Or(request.Pod.Name, request.Key.ContainerID)}
	c, part := &container{node: n, key: request.Key}, new(ledger.Assigned)
	n.records[c.key] = &ledger.Record{
		Key: c.key, Pod: request.Pod, Created: n.world.now, Steps: []ledger.Step{{Parts: ledger.Parts{Assigned: part}}},
	}
	assigned, err := n.Assign(n.world.Context(), request)
	if err != nil {
		return c, err
	}
	for _, addr := range assigned {
		for _, other := range n.world.nodes {
			if holder := other.running[addr]; holder != nil {
				n.world.Fatalf("%s got %s, which %s has on %s", c.key.ContainerID, addr, holder.key.ContainerID, other.name)
			}
		}
		n.running[addr], c.addresses, part.Addresses = c, append(c.addresses, addr), append(part.Addresses, kernel.SingleIP(addr))
	}
	return c, nil
}

func (n *node) add() *container {
	n.world.Helper()
	c, err := n.try(agentapi.AssignRequest{})
	n.world.require(err)
	return c
}

func fixed(text string) (request agentapi.AssignRequest) {
	addr := netip.MustParseAddr(text)
	request.Families, *request.Fixed.Of(kernel.FamilyOf(addr)) = []kernel.Family{kernel.FamilyOf(addr)}, addr
	return request
}

func (c *container) stop() {
	maps.DeleteFunc(c.node.running, func(_ netip.Addr, other *container) bool { return other == c })
}

// vanish ends the container with no DEL, and loses its record.
func (c *container) vanish() {
	c.stop()
	delete(c.node.records, c.key)
}

func (c *container) del() error {
	c.stop()
	request, record := agentapi.ReleaseRequest{Key: c.key}, c.node.records[c.key]
	if record != nil {
		request.Assigned, record.Steps[0].Failed = *record.Steps[0].Assigned, c.node.world.now
	}
	err := c.node.Release(c.node.world.Context(), request)
	if err == nil {
		c.vanish()
	}
	return err
}

// pass lets time pass for some nodes' agents.
func (w *world) pass(period time.Duration, nodes ...*node) {
	w.Helper()
	for _, step := range []time.Duration{0, period} {
		w.now = w.now.Add(step)
		for _, n := range nodes {
			w.require(n.refresh().Reclaim(w.Context()))
		}
	}
}
