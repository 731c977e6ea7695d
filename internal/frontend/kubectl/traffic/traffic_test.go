package traffic

import (
	"bytes"
	"encoding/json"
	"encoding/xml"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"pgregory.net/rapid"

	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/base/ipproto"
	"github.com/cleatnet/cleat/internal/ledger"
	"github.com/cleatnet/cleat/internal/policy"
	"github.com/cleatnet/cleat/internal/policy/source"
	"github.com/cleatnet/cleat/internal/testkit/expect"
)

func end(pod string, number int) agentapi.End {
	return agentapi.End{Pod: pod, Address: netip.AddrFrom4([4]byte{10, 0, 0, byte(number)})}
}

func record(from, to agentapi.End, port uint16) agentapi.FlowRecord {
	return agentapi.FlowRecord{Allowed: true, Connections: 1, Flow: agentapi.Flow{From: from, To: to, Protocol: ipproto.TCP, Port: port}}
}

// bothSides returns what the two nodes of a connection record if each knows only its own pod.
func bothSides(connections uint64) (client, server agentapi.FlowRecord) {
	client, server = record(end("shop/web", 1), end("", 2), 80), record(end("", 1), end("shop/db", 2), 80)
	client.Node, client.ClientHere, client.Connections = "n1", true, connections
	server.Node, server.ServerHere, server.Connections, server.Ingress.Policy = "n2", true, connections, "shop/allow"
	return client, server
}

func summary(records []agentapi.FlowRecord) string {
	var lines []string
	for _, r := range records {
		lines = append(lines, fmt.Sprintf("%s>%s via %q on %s by %q: %d", r.From.Pod, r.To.Pod, r.Service, r.Node, r.Ingress.Policy, r.Connections))
	}
	return strings.Join(lines, "\n")
}

func TestMergeCountsAConnectionOnce(t *testing.T) {
	client, server := bothSides(5)
	expect.Equal(t, "two nodes", summary(Merge([]agentapi.FlowRecord{server, client})), `shop/web>shop/db via "" on n1,n2 by "shop/allow": 5`)

	viaService := client
	viaService.Service, viaService.Connections, client.Connections = "shop/db", 2, 3
	expect.Equal(t, "two ways to one server", summary(Merge([]agentapi.FlowRecord{client, viaService, server})),
		`shop/web>shop/db via "" on n1,n2 by "shop/allow": 3`+"\n"+`shop/web>shop/db via "shop/db" on n1,n2 by "shop/allow": 2`)

	client.To.Pod = "shop/earlier"
	expect.Equal(t, "records of an address that was reused", len(Merge([]agentapi.FlowRecord{client, server})), 2)
}

func TestLiveMergerShowsAConnectionOnce(t *testing.T) {
	client, server := bothSides(0)
	m, start := NewLiveMerger(), time.Now()
	m.Add([]agentapi.FlowRecord{server}, start)
	expect.Equal(t, "at once", summary(m.Take(start)), "")
	m.Add([]agentapi.FlowRecord{client}, start.Add(holdTime/2))
	expect.Equal(t, "after the hold", summary(m.Take(start.Add(holdTime))), `shop/web>shop/db via "" on n1,n2 by "shop/allow": 0`)

	m.Add([]agentapi.FlowRecord{client}, start.Add(time.Second))
	expect.Equal(t, "alone", len(m.Take(start.Add(2*time.Second))), 1)
	m.Add([]agentapi.FlowRecord{server}, start.Add(3*time.Second))
	expect.Equal(t, "its late mirror", summary(m.Take(start.Add(time.Hour))), "")
	expect.Equal(t, "what is kept", len(m.waiting)+len(m.queue)+len(m.taken), 0)
}

// TestSuggestionsAllowExactlyWhatWasSeen gives the policies to the evaluator, and asks about pods of a later rollout.
func TestSuggestionsAllowExactlyWhatWasSeen(t *testing.T) {
	type member struct{ namespace, app, tier string }
	members := []member{{"shop", "shop", "web"}, {"shop", "shop", "db"}, {"shop", "batch", "job"}, {"other", "shop", "web"}, {}, {}}
	workloads := Workloads{}
	for _, m := range members[:2] {
		workloads.Add(m.namespace, m.tier, &metav1.LabelSelector{MatchLabels: map[string]string{"app": m.app, "tier": m.tier}})
	}
	podOf := func(i int, release string) (agentapi.End, map[string]string) {
		if m := members[i]; m.namespace != "" {
			return end(m.namespace+"/"+m.tier+"-"+release, i+1), map[string]string{"app": m.app, "tier": m.tier, "pod-template-hash": release}
		}
		return end("", i+1), nil
	}
	type path struct {
		from, to int
		port     uint16
	}
	var paths []path
	for from := range members {
		for to := range members {
			if from != to && (members[from].namespace == "shop" || members[to].namespace == "shop") {
				paths = append(paths, path{from, to, 80}, path{from, to, 443})
			}
		}
	}
	rapid.Check(t, func(t *rapid.T) {
		seen := rapid.SliceOf(rapid.SampledFrom(paths)).Draw(t, "seen")
		var records []agentapi.FlowRecord
		for _, p := range seen {
			r := record(agentapi.End{}, agentapi.End{}, p.port)
			r.From, r.FromLabels = podOf(p.from, "old")
			r.To, r.ToLabels = podOf(p.to, "old")
			r.ClientHere, r.ServerHere = r.From.Pod != "", r.To.Pod != ""
			records = append(records, r)
		}
		suggested, remarks := Suggest("shop", records, workloads, new(Nodes), false)
		cluster := policy.NewCluster("n1")
		for _, one := range suggested {
			var spec source.NetworkPolicy
			if err := json.Unmarshal([]byte(keyOf(one.Spec)), &spec); err != nil || len(remarks) > 0 {
				t.Fatal(err, remarks)
			}
			cluster.SetPolicy(spec.Translate(source.Meta{Namespace: "shop", Name: one.Metadata.Name, Annotations: one.Metadata.Annotations}))
		}
		cluster.SetNodes(map[string]*policy.Node{"n1": {}})
		for i, m := range members[:4] {
			at, labels := podOf(i, "new")
			cluster.SetNamespace(m.namespace, policy.Labels{"kubernetes.io/metadata.name": m.namespace})
			cluster.SetPod(&policy.Pod{Pod: ledger.Pod{Namespace: m.namespace, Name: m.tier}, Node: "n1", Labels: labels, Addresses: []netip.Addr{at.Address}})
		}
		for _, p := range paths {
			flow := record(end("", p.from+1), end("", p.to+1), p.port).Flow
			if got := cluster.Judge(flow, func(netip.Addr) bool { return false }); got.Allowed != slices.Contains(seen, p) {
				t.Fatalf("%v: %+v\n%s", p, got, keyOf(suggested))
			}
		}
	})
}

func TestSuggestionsSayWhereTheyDiffer(t *testing.T) {
	var records []agentapi.FlowRecord
	add := func(from, to agentapi.End, port uint16) *agentapi.FlowRecord {
		records = append(records, record(from, to, port))
		r := &records[len(records)-1]
		r.ServerHere, r.ToLabels = true, map[string]string{"app": "Web.Site"}
		return r
	}
	web := end("shop/web", 1)
	for i := range mostAddresses + 1 {
		add(end("", 100+i), web, 443)
	}
	add(end("other/bare", 2), web, 80)
	add(end("", 3), web, 0).Protocol = ipproto.ICMP
	add(end("", 4), web, 8080).FromNode = true
	add(end("", 5), web, 22).Allowed = false
	suggested, remarks := Suggest("shop", records, nil, new(Nodes), true)
	expect.Equal(t, "names", suggested[0].Metadata.Name+" "+suggested[1].Metadata.Name, "suggested-web-site suggested-default-deny")
	expect.Equal(t, "rules", keyOf(suggested[0].Spec.Ingress),
		`[{"from":[{"namespaceSelector":{"matchLabels":{"kubernetes.io/metadata.name":"other"}},"podSelector":{}}],"ports":[{"protocol":"TCP","port":80}]},`+
			`{"ports":[{"protocol":"TCP","port":443}]}]`)
	expect.Contains(t, strings.Join(remarks, "\n"), "protocol icmp", "other/bare has no lasting label", "port 443/TCP, so any address")
}

func TestSuggestionsKeepWorkloadsApart(t *testing.T) {
	workloads := Workloads{}
	workloads.Add("shop", "web", &metav1.LabelSelector{MatchLabels: map[string]string{"app": "shop"}})
	workloads.Add("shop", "db", &metav1.LabelSelector{MatchLabels: map[string]string{"app": "shop", "tier": "db"}})
	var records []agentapi.FlowRecord
	for _, labels := range []map[string]string{{"app": "shop"}, {"app": "shop", "tier": "db"}, {"app": "shop", jobLabel: "backup-29301120"}} {
		r := record(end("shop/pod", 1), end("", 2), 80)
		r.ClientHere, r.FromLabels = true, labels
		records = append(records, r)
	}
	suggested, remarks := Suggest("shop", records, workloads, new(Nodes), true)
	expect.Equal(t, "names", suggested[0].Metadata.Name+" "+suggested[1].Metadata.Name, "suggested-backup suggested-db")
	expect.Equal(t, "the Job's selector", metav1.FormatLabelSelector(&suggested[0].Spec.PodSelector), "app=shop,job-name")
	expect.Equal(t, "remarks", strings.Join(remarks, "\n"), "The selector of shop/web also matches shop/backup, which is allowed the same.\n"+
		"The selector of shop/web also matches shop/db, which is allowed the same.")
}

func TestSuggestionsLetAServicesPodLeaveItsClientsNode(t *testing.T) {
	var nodes Nodes
	nodes.Add("n1", end("", 1).Address)
	nodes.Add("n1", end("", 2).Address)
	nodes.Add("n1", netip.MustParseAddr("fd00::1"))
	nodes.Add("n2", end("", 3).Address)
	r := record(end("", 1), end("shop/web", 9), 80)
	r.Node, r.ServerHere, r.FromNode, r.Service, r.ToLabels = "n1", true, true, "shop/web", map[string]string{"app": "web"}
	nameless := r
	nameless.From, nameless.FromNode, nameless.Service = end("", 8), false, ""
	nodes.PodRanges = []netip.Prefix{netip.MustParsePrefix("10.0.0.0/24")}
	r.Dialled = netip.MustParseAddrPort("10.96.0.5:80")
	untranslated := record(r.To, agentapi.End{Address: r.Dialled.Addr()}, 80)
	untranslated.ClientHere, untranslated.FromLabels = true, r.ToLabels
	suggested, remarks := Suggest("shop", []agentapi.FlowRecord{r, nameless, untranslated}, nil, &nodes, true)
	expect.Equal(t, "egress rules", len(suggested[0].Spec.Egress), 0)
	expect.Equal(t, "peers", keyOf(suggested[0].Spec.Ingress[0].From), `[{"ipBlock":{"cidr":"10.0.0.1/32"}},{"ipBlock":{"cidr":"10.0.0.2/32"}}]`)
	expect.Contains(t, strings.Join(remarks, "\n"), "Some peers are nodes", "have no name")
	nodes.Name(&r)
	expect.Equal(t, "the client", r.From.String(), "node/n1 (10.0.0.1)")
}

func TestNoArrowRunsBehindABox(t *testing.T) {
	var edges []edge
	for i := range 40 {
		edges = append(edges, edge{vertex{name: fmt.Sprint(i % 12)}, vertex{name: fmt.Sprint(i * i % 11)}, true})
	}
	placed := layOut(edges)
	for _, layer := range placed.layers {
		for i, lower := range layer[1:] {
			if upper := layer[i]; lower.y-upper.y < (lower.height+upper.height)/2-0.01 {
				t.Errorf("in layer %d, the slots at %f and %f overlap", lower.layer, upper.y, lower.y)
			}
		}
	}
	for e, route := range placed.routes {
		expect.Equal(t, fmt.Sprint("the slots of ", e), len(route), route[len(route)-1].layer-route[0].layer+1)
	}
}

func TestGraphIsWellFormedWhateverTheNames(t *testing.T) {
	a, b, outside := end("shop/a", 1), end("shop/b", 2), agentapi.End{Name: "<script>&\x00"}
	records := []agentapi.FlowRecord{record(a, b, 80), record(b, a, 81), record(a, a, 82), record(b, outside, 443)}
	records[3].Allowed = false
	var svg bytes.Buffer
	if err := Draw(&svg, records, nil); err != nil {
		t.Fatal(err)
	}
	expect.Contains(t, svg.String(), `<path class="denied"`, "&lt;script&gt;", ">82/tcp<")
	counts := map[string]int{}
	for decoder := xml.NewDecoder(&svg); ; {
		token, err := decoder.Token()
		if errors.Is(err, io.EOF) {
			break
		} else if err != nil {
			t.Fatal(err)
		} else if start, ok := token.(xml.StartElement); ok {
			counts[start.Name.Local]++
		}
	}
	expect.Equal(t, "boxes, and arrows with their two heads", [2]int{counts["g"], counts["path"]}, [2]int{3, 4 + 2})
}
