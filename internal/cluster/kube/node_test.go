package kube

import (
	"encoding/json"
	"fmt"
	"strings"
	"testing"
)

const stockNode = `{
	"metadata": {"name": "one", "annotations": {
		"a.b/kube-subnet-manager": "true", "a.b/backend-type": "vxlan",
		"a.b/public-ip": "192.0.2.1", "a.b/backend-data": "{\"VNI\":1}", "a.b/public-ipv6": "2001:db8::1", "a.b/backend-v6-data": "null",
		"a.b/node-public-ip": " 192.0.2.5", "a.b/public-ipv6-overwrite": "2001:db8::6"}},
	"spec": {"podCIDR": "fd00::/64", "podCIDRs": ["fd00::/64", "10.244.1.0/24"]},
	"status": {"addresses": [{"type": "ExternalIP", "address": "198.51.100.1"}, {"type": "InternalIP", "address": "192.0.2.7"}, {"type": "InternalIP", "address": "192.0.2.8"}]}}`

func objectOf(t *testing.T, text string) (n nodeObject) {
	t.Helper()
	if err := json.Unmarshal([]byte(text), &n); err != nil {
		t.Fatal(err)
	}
	return n
}

func TestStockAnnotationsReadAndWriteAlike(t *testing.T) {
	const prefix = annotations("a.b/")
	n := objectOf(t, stockNode)
	m := prefix.member(n)
	if got, want := fmt.Sprint(m.joined, m.Ends), `true {{10.244.1.0/24 192.0.2.1 {"VNI":1}} {fd00::/64 2001:db8::1 }}`; got != want {
		t.Errorf("got %s, want %s", got, want)
	}
	for name, value := range prefix.of(m.Node) {
		if want, has := n.Metadata.Annotations[name]; has != (value != nil) || has && *value != want {
			t.Errorf("%s is not written as %q", name, n.Metadata.Annotations[name])
		}
	}
	p, err := prefix.profile(n)
	if got, want := fmt.Sprint(p.Registered.V4, p.Chosen.V4, p.Overwrite.V6, err), "192.0.2.7 192.0.2.5 2001:db8::6 <nil>"; got != want {
		t.Errorf("got %s, want %s", got, want)
	}
}

func TestBadAddressNamesTheAnnotation(t *testing.T) {
	n := objectOf(t, strings.NewReplacer(`"192.0.2.1"`, `"2001:db8::1"`, "192.0.2.5", "eth0").Replace(stockNode))
	if fault := annotations("a.b/").member(n).Fault; !strings.Contains(fault, "a.b/public-ip of node one") {
		t.Errorf("got %q", fault)
	}
	if _, err := annotations("a.b/").profile(n); !strings.Contains(fmt.Sprint(err), "a.b/node-public-ip of node one") {
		t.Errorf("got %v", err)
	}
}

func TestAnnotationPrefix(t *testing.T) {
	for given, want := range map[string]annotations{"a.b": "a.b/", "a.b/": "a.b/", "a.b/c": "a.b/c-", "a.b/c-": "a.b/c-", "": "", "a/b/c": "", "a b": ""} {
		if got, err := parsePrefix(given); got != want || (err != nil) != (want == "") {
			t.Errorf("%q: got %q (%v), want %q", given, got, err, want)
		}
	}
}

func TestAmongFirstCountsOnlyNodesThatMayRunAnAgent(t *testing.T) {
	const ready = `"status": {"conditions": [{"type": "NetworkUnavailable", "status": "False", "message": "%s is running on this node"}]}`
	cleat, calico := fmt.Sprintf(ready, "Cleat"), fmt.Sprintf(ready, "Calico")
	for _, test := range []struct {
		other, self string
		want        bool
	}{
		{cleat, cleat, false},
		{calico, cleat, true},
		{`"spec": {}`, cleat, true},
		{calico, calico, false},
		{`"metadata": {"labels": {"kubernetes.io/os": "windows"}}`, calico, true},
	} {
		r := &Registry{name: "b", members: map[string]member{}}
		for name, fields := range map[string]string{"a": test.other, "b": test.self} {
			node := objectOf(t, "{"+fields+"}")
			node.Metadata.Name = name
			r.note(node, false)
		}
		if got := r.AmongFirst(1); got != test.want {
			t.Errorf("%s after %s: got %t, want %t", test.self, test.other, got, test.want)
		}
	}
}
