package calico

import (
	"encoding/json"
	"fmt"
	"net"
	"strings"
	"testing"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cluster/kube"
)

func decode[S any](t *testing.T, text string) (object Object[S]) {
	t.Helper()
	if err := json.Unmarshal([]byte(text), &object); err != nil {
		t.Fatal(err)
	}
	return object
}

func TestLabelsOfTheAnnotationWin(t *testing.T) {
	object := decode[Felix](t, `{"metadata": {"name": "x", "labels": {"a": "1", "b": "1"},
		"annotations": {"projectcalico.org/metadata": "{\"labels\": {\"b\": \"2\"}}"}}}`)
	if got, want := fmt.Sprint(object.Meta.Name, object.Meta.Labels), "xmap[a:1 b:2]"; got != want {
		t.Errorf("got %s, want %s", got, want)
	}
}

func TestNodeHasTheLabelsOfCalicoctl(t *testing.T) {
	n := NodeOf("n", &kube.Description{Labels: map[string]string{"a": "1"}, Calico: map[string]string{labelsKey: `{"a": "2", "b": "2"}`}})
	if got, want := fmt.Sprint(n.Labels), "map[a:1 b:2]"; got != want {
		t.Errorf("got %s, want %s", got, want)
	}
}

func TestPoolDefaults(t *testing.T) {
	for spec, want := range map[string]string{
		`"cidr": "10.1.2.3/16"`:                                       "10.1.0.0/16 26 none false false [Workload Tunnel] <nil>",
		`"cidr": "fd00::/64", "vxlanMode": "CrossSubnet"`:             "fd00::/64 122 vxlan true false [Workload Tunnel] <nil>",
		`"cidr": "10.0.0.0/8", "ipipMode": "Always", "blockSize": 28`: "10.0.0.0/8 28 ipip false false [Workload Tunnel] <nil>",
		`"cidr": "10.0.0.0/8", "nodeSelector": "has("`: "10.0.0.0/8 26 none false true [Workload Tunnel] " +
			`the selector "has(": it ends where it needs a label's key`,
	} {
		object := decode[Pool](t, `{"metadata": {}, "spec": {`+spec+`}}`)
		p := object.Spec
		if got := fmt.Sprintln(p.CIDR, p.BlockSize, p.Encapsulation, p.CrossSubnet, p.Disabled, p.AllowedUses, object.Err); got != want+"\n" {
			t.Errorf("%s: got %s, want %s", spec, got, want)
		}
	}
}

func TestBlockNamesOnlyOtherNodesAddresses(t *testing.T) {
	object := decode[Block](t, `{"metadata": {}, "spec": {"cidr": "10.0.0.252/30", "affinity": "host:a", "allocations": [0, null, 7, 1, 1],
		"attributes": [{"secondary": {"node": "a"}}, {"secondary": {"node": "b"}}]}}`)
	if got, want := fmt.Sprint(object.Spec), "{10.0.0.252/30 a [{10.0.0.255 b}]}"; got != want {
		t.Errorf("got %s, want %s", got, want)
	}
}

func TestNodeOf(t *testing.T) {
	n := NodeOf("node1", &kube.Description{Calico: map[string]string{
		AddressKey(kernel.IPv4): "192.0.2.1/24", AddressKey(kernel.IPv6): "192.0.2.1", asNumberKey: "64513",
	}})
	got := fmt.Sprintln(n.Address.V4, n.Address.V6.IsValid(), n.ASNumber, net.HardwareAddr(n.VXLANMAC.V4[:]), n.Err)
	want := `192.0.2.1/24 false 64513 66:f9:37:c3:7e:94 the annotation projectcalico.org/IPv6Address of node node1 is "192.0.2.1", not an IPv6 address`
	if got != want+"\n" {
		t.Errorf("got %s, want %s", got, want)
	}
}

func TestNodesASNumberMayBeDotted(t *testing.T) {
	for text, want := range map[string]uint32{"1.10": 65546, "4294967295": 4294967295, "1.65536": 0, "1.2.3": 0, "1.": 0} {
		if n := NodeOf("n", &kube.Description{Calico: map[string]string{asNumberKey: text}}); n.ASNumber != want || (n.Err == nil) != (want != 0) {
			t.Errorf("%s: got %d and the error %v, want %d", text, n.ASNumber, n.Err, want)
		}
	}
}

func TestTheNodesOwnFelixConfigurationWins(t *testing.T) {
	var all []Object[Felix]
	for _, one := range [][2]string{
		{"default", `"a": 1, "b": 1, "c": 1`}, {"edge", `"nodeSelector": "has(edge)", "b": 2, "c": 2`},
		{"core", `"nodeSelector": "has(core)", "a": 9`}, {"node.n", `"c": 3, "d": "text"`}, {"node.other", `"a": 9`},
	} {
		all = append(all, decode[Felix](t, fmt.Sprintf(`{"metadata": {"name": %q}, "spec": {%s}}`, one[0], one[1])))
	}
	var got struct{ A, B, C, D int }
	err := FelixFor(all, NodeOf("n", &kube.Description{Labels: map[string]string{"edge": ""}})).Decode(&got)
	if fmt.Sprint(got) != "{1 2 3 0}" || err == nil || !strings.Contains(err.Error(), "FelixConfiguration's d") {
		t.Errorf("got %v and the error %v", got, err)
	}
}
