//go:build e2e

package api

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"testing"
)

func TestShortForm(t *testing.T) {
	s := newSite(t)
	n := s.newNode(shim("")).start()
	s.define("a", side(2))
	s.define("default/b", side(3))
	p := n.newPod(wants(" a , default/b@data,a"))
	result, err := p.add()
	must(err)
	if len(result.IPs) != 1 || result.Addr(0) != "10.1.0.2" {
		t.Errorf("the runtime got %s, want the default network's result alone", result.Raw)
	}
	p.requireLinks("data 10.3.0.2/24", "eth0 10.1.0.2/24", "net1 10.2.0.2/24", "net3 10.2.0.3/24")
	p.requireStatus("main eth0 [10.1.0.2]", "a net1 [10.2.0.2]", "default/b data [10.3.0.2]", "a net3 [10.2.0.3]")
	p.awaitEvent("Normal", "AddedInterface", "data", "10.3.0.2", "default/b")

	peer := n.newPod(wants("default/b")).must("ADD")
	peer.Serve("peer", 80)
	s.equal("the source", p.Reaches("peer", "10.3.0.3", 80), "10.3.0.2")
	p.must("CHECK").Sh("ip link del data")
	s.refused(p.try("CHECK"), anyCode, "default/b")
	p.must("DEL").requireLinks()
	peer.must("DEL")
	n.requireClean()
}

func decoded(text string) (value any) {
	must(json.Unmarshal([]byte(text), &value))
	return value
}

func TestEveryFieldReachesTheDelegate(t *testing.T) {
	s := newSite(t)
	n := s.newNode(shim(`, "capabilities": {"portMappings": true, "dns": true}`)).start()
	s.define("default/spied", list("spied", `"type": "spy", "args": {"cni": {"kept": 1, "replaced": 1}}, "capabilities":
		{"ips": true, "mac": true, "infinibandGUID": true, "portMappings": true, "bandwidth": true, "deviceID": true, "dns": true}`))
	const shared = `"ips": ["10.2.0.9/24", "fd00::9"], "mac": "02:00:00:00:00:09", "deviceID": "0000:03:00.1",
		"portMappings": [{"hostPort": 81, "containerPort": 80, "protocol": "udp", "hostIP": "192.0.2.9"}],
		"bandwidth": {"ingressRate": 1000, "ingressBurst": 2000, "egressRate": 3000, "egressBurst": 4000}`
	const guid, dns = `"02:00:00:00:00:00:00:09"`, `"dns": {"servers": ["10.0.0.53"]}`
	p := n.newPod(wants(`[{"name": "spied", "namespace": "default", "interface": "full", "infiniband-guid": ` + guid + `,
		"cni-args": {"replaced": 2}, "ipam-claim-reference": "claim", ` + shared + `}, {"name": "spied", "namespace": "default", "interfaceRequest": "bare"}]`))
	p.Call.Runtime = `{"portMappings": [{"hostPort": 8080, "containerPort": 80, "protocol": "tcp"}], ` + dns + `}`
	full, bare := p.must("ADD").spied("full"), p.spied("bare")
	s.equal("runtimeConfig", full.Config.RuntimeConfig, decoded(`{"infinibandGUID": `+guid+`, `+shared+`, `+dns+`}`))
	s.equal("args", full.Config.Args, decoded(`{"cni": {"kept": 1, "replaced": 2}}`))
	s.equal("deviceID", full.Config.DeviceID, "0000:03:00.1")
	s.equal("runtimeConfig with no fields", bare.Config.RuntimeConfig, decoded(`{`+dns+`}`))
	for _, want := range []string{"IgnoreUnknown=true", "IP=10.2.0.9/24,fd00::9", "MAC=02:00:00:00:00:09", "K8S_POD_UID=" + p.uid, "K8S_POD_INFRA_CONTAINER_ID=" + p.ID} {
		if !strings.Contains(full.Args, want) {
			t.Errorf("CNI_ARGS: got %s, want %s in it", full.Args, want)
		}
	}
	p.must("DEL")
	n.requireClean()
}

func TestFieldsTakeEffectAndAreReported(t *testing.T) {
	s := newSite(t)
	n := s.newNode(shim("")).start()
	s.define("fixed", `{"cniVersion": "1.1.0", "type": "macvlan", "master": "eth0", "capabilities": {"ips": true, "mac": true},
		"ipam": {"type": "static", "dns": {"nameservers": ["10.2.0.53"]}}}`)
	p := n.newPod(wants(`[{"name": "fixed", "ips": ["10.2.0.9/24"], "mac": "02:00:00:00:00:09", "default-route": ["10.2.0.1"]}]`)).must("ADD")
	var status []object
	must(json.Unmarshal([]byte(p.metadata().Annotations[statusKey]), &status))
	s.equal("the second entry", status[1], decoded(`{"name": "`+s.namespace+`/fixed", "interface": "net1", "ips": ["10.2.0.9"], "mac": "02:00:00:00:00:09",
		"dns": {"nameservers": ["10.2.0.53"]}, "gateway": ["10.2.0.1"]}`))
	s.equal("the first entry's default, gateway and dns", []any{status[0]["default"], status[0]["gateway"], status[0]["dns"]}, []any{true, nil, object{}})
	s.equal("the default routes", p.Sh("ip route show default | cut -d ' ' -f 1-5"), "default via 10.2.0.1 dev net1")
	p.Sh("ip link show net1 | grep 02:00:00:00:00:09")
	p.must("CHECK").must("DEL")

	s.define("pair", list("pair", `"type": "spy", "result": {"cniVersion": "1.1.0", "ips": [{"address": "10.4.0.2/24"}], "routes": [{"dst": "0.0.0.0/0"}],
		"interfaces": [{"name": "host"}, {"name": "net1", "sandbox": "pod", "mtu": 1400}, {"name": "twin", "sandbox": "pod"}]}`))
	p = n.newPod(wants("pair")).must("ADD")
	s.equal("the entries of one result", decoded(p.metadata().Annotations[statusKey]).([]any)[1:], decoded(strings.ReplaceAll(
		`[{"name": "NAME", "interface": "net1", "mtu": 1400, "dns": {}}, {"name": "NAME", "interface": "twin", "ips": ["10.4.0.2"], "dns": {}}]`, "NAME", s.namespace+"/pair")))
	p.must("DEL")

	s.define("published", `{"cniVersion": "1.0.0", "plugins": [{"type": "ptp", "ipam": {"type": "host-local", "subnet": "10.3.0.0/24"}},
		{"type": "portmap", "capabilities": {"portMappings": true}}, {"type": "bandwidth", "capabilities": {"bandwidth": true}}]}`)
	p = n.newPod(wants(`[{"name": "published", "default-route": [], "portMappings": [{"hostPort": 8123, "containerPort": 80}],
		"bandwidth": {"ingressRate": 8000000, "ingressBurst": 800000}}]`)).must("ADD")
	s.equal("the default routes", p.Sh("ip route show default | cut -d ' ' -f 1-5"), "default via 10.3.0.1 dev net1")
	p.Serve("published", 80)
	lan.Reaches("published", n.V4, 8123)
	n.Sh("tc qdisc show | grep 'rate 8Mbit'")
	p.must("DEL")
	if n.requireClean(); strings.Contains(n.Rules(), "8123") {
		t.Errorf("the host port is left:\n%s", n.Rules())
	}
}

func TestDefaultRouteForms(t *testing.T) {
	s := newSite(t)
	n := s.newNode(shim("")).start("--hot-plug")
	s.define("gated", side(2))
	s.define("routed", routed("routed", 3))
	s.define("bare", `{"cniVersion": "0.4.0", "type": "macvlan", "master": "eth0"}`)
	s.define("observer", `{"cniVersion": "1.0.0", "type": "spy"}`)
	const first, showRoutes = "default via 10.1.0.1 dev eth0", "(ip route show default; ip -6 route show default) | sed 's/ metric.*//' | xargs"
	for _, test := range []struct {
		// asked has each network's name, and then its default-route.
		asked        []string
		want, passed string
	}{
		{asked: []string{"gated", `["0.0.0.0"]`}, want: "default dev net1"},
		{asked: []string{"bare", `["0.0.0.0"]`}, want: "default dev net1"},
		{asked: []string{"bare", `["::"]`}, want: first + " default dev net1"},
		{asked: []string{"gated", `[]`}, want: "default via 10.2.0.1 dev net1"},
		{asked: []string{"gated", `[""]`}, want: "default via 10.2.0.1 dev net1"},
		{asked: []string{"gated", `["", "10.2.0.254"]`}, want: "default via 10.2.0.254 dev net1"},
		{asked: []string{"gated", `null`}, want: first},
		{asked: []string{"bare", `[]`}, want: first, passed: "net1"},
		{asked: []string{"bare", `[""]`}, want: first, passed: "net1"},
		{asked: []string{"observer", `["10.2.0.1"]`}, want: first, passed: "net1"},
		{asked: []string{"gated", `[]`, "routed", `[]`}, want: "default via 10.3.0.1 dev net2", passed: "net1"},
		{asked: []string{"routed", `[]`, "gated", `["10.2.0.1"]`}, want: "default via 10.2.0.1 dev net2", passed: "net1"},
	} {
		var entries []string
		for pair := range slices.Chunk(test.asked, 2) {
			entries = append(entries, fmt.Sprintf(`{"name": %q, "default-route": %s}`, pair[0], pair[1]))
		}
		p := n.newPod(wants("[" + strings.Join(entries, ",") + "]")).must("ADD").must("CHECK")
		s.equal(fmt.Sprint("the default routes for ", test.asked), p.Sh("%s", showRoutes), test.want)
		if test.passed != "" {
			p.awaitEvent("Warning", "NoDefaultRoute", test.passed)
		}
		if status := decoded(p.metadata().Annotations[statusKey]).([]any); strings.HasSuffix(test.want, "default dev net1") {
			s.equal("the gateway in the status", status[1].(object)["gateway"], nil)
		}
		p.annotate(wants(""))
		p.awaitEvent("RemovedInterface", fmt.Sprint("net", len(entries)))
		s.equal("the default routes afterwards", p.Sh("%s", showRoutes), first)
		p.must("DEL")
	}
}

// The entries and events are those that Multus gives for the same results.
func TestStatusOfUnusualResults(t *testing.T) {
	s := newSite(t)
	n := s.newNode(shim("")).start()
	const twins = `{"name": "eth0", "sandbox": "pod"}, {"name": "twin", "sandbox": "pod"}`
	for _, test := range []struct{ result, want, event string }{
		{`"dns": {}`, `[]`, ""},
		{`"interfaces": [{"name": "vhost"}], "ips": [{"address": "10.4.0.2/24", "interface": 0}]`,
			`[{"name": "NAME", "ips": ["10.4.0.2"], "default": true, "dns": {}}]`, "Add eth0 [10.4.0.2/24]"},
		{`"interfaces": [{"name": "host"}, ` + twins + `], "ips": [{"address": "10.4.0.1/24", "interface": 0}, {"address": "10.4.0.2/24", "interface": 1}]`,
			`[{"name": "NAME", "interface": "eth0", "ips": ["10.4.0.2"], "default": true, "dns": {}}, {"name": "NAME", "interface": "twin", "dns": {}}]`,
			"Add eth0 [10.4.0.1/24 10.4.0.2/24]"},
		{`"interfaces": [` + twins + `], "ips": [{"address": "10.4.0.2/24", "interface": 1, "gateway": "10.4.0.1"}]`,
			`[{"name": "NAME", "interface": "eth0", "dns": {}}, {"name": "NAME", "interface": "twin", "ips": ["10.4.0.2"], "default": true, "dns": {}}]`,
			"Add eth0 [10.4.0.2/24]"},
	} {
		name := "kube-system/" + unique("unusual")
		s.define(name, `{"cniVersion": "1.0.0", "type": "spy", "result": {"cniVersion": "1.0.0", `+test.result+`}}`)
		p := n.newPod(annotations{defaultKey: name}).must("ADD")
		s.equal("the status for "+test.result, decoded(p.metadata().Annotations[statusKey]), decoded(strings.ReplaceAll(test.want, "NAME", name)))
		if test.event != "" {
			p.awaitEvent("AddedInterface", test.event)
		}
		p.must("DEL")
	}
}

func TestDefaultNetworkAnnotation(t *testing.T) {
	s := newSite(t)
	n := s.newNode(shim("")).start()
	s.define("kube-system/instead", routed("instead", 2))
	n.newPod(annotations{defaultKey: "instead"}).must("ADD").requireStatus("kube-system/instead eth0 [10.2.0.2]").must("DEL")
	n.newPod(annotations{defaultKey: `[{"name": "instead", "ips": ["10.2.0.77"]}]`}).must("ADD").requireLinks("eth0 10.2.0.77/24").must("DEL")
	n.requireClean()
}

func TestMistakesFailWithAnEventAndLeaveNothing(t *testing.T) {
	s := newSite(t)
	n := s.newNode(shim("")).start()
	for name, config := range map[string]string{
		"good": side(2), "torn": `{"type": "macvlan",`, "untyped": `{"cniVersion": "1.0.0"}`, "unfiled": "", "loop": shim(""),
		"absent": list("absent", `"type": "nowhere"`), "masterless": strings.Replace(side(3), "eth0", "eth9", 1),
		"wide": strings.Replace(side(3), "/24", "/33", 1),
	} {
		s.define(name, config)
	}
	for asked, words := range map[string][]string{
		`[{"name": "good"`:                   {networksKey, "JSON"},
		`{"name": "good"}`:                   {networksKey, "list"},
		`good,,good`:                         {"entry 2", "name"},
		`a/b/c`:                              {"name", `"b/c"`},
		`good@a-name-that-is-too-long`:       {"interface", "15"},
		`good@eth0`:                          {"interface", "eth0 already"},
		`good@x,good@x`:                      {"interface", "x already"},
		`[{"name": "good", "ips": "1"}]`:     {"ips", "string"},
		`[{"name": "good", "ips": ["1.2"]}]`: {"ips", `"1.2"`},
		`[{"name": "good", "mac": "zz"}]`:    {"mac", `"zz"`},
		`[{"name": "good", "portMappings": [{"hostPort": 70000}]}]`:                                         {"hostPort", "70000"},
		`[{"name": "good", "default-route": ["10.9.9.9"]}]`:                                                 {"good", "10.9.9.9"},
		`[{"name": "good", "default-route": ["10.2.0.1"]}, {"name": "good", "default-route": ["0.0.0.0"]}]`: {"default-route", "both"},
		`good,missing`:    {"NetworkAttachmentDefinition " + s.namespace + "/missing"},
		`good,torn`:       {"torn", "spec.config"},
		`good,untyped`:    {"untyped", "type"},
		`good,unfiled`:    {"unfiled", "/etc/cni/multus/net.d"},
		`good,loop`:       {"loop", "multus"},
		`good,absent`:     {"absent", "nowhere"},
		`good,masterless`: {"masterless", "eth9"},
		`good,wide`:       {"wide", "subnet", "/33"},
	} {
		p := n.newPod(wants(asked))
		s.refused(p.try("ADD"), anyCode, words...)
		p.awaitEvent(append(words, "Warning")...)
		p.requireLinks().requireStatus()
		n.requireClean()
	}
	p := n.newPod(wants("missing"))
	s.refused(p.try("ADD"), tryAgainLater)
	p.awaitEvent("NoNetworkFound")
}

func TestThePodMustBeTheOneMeant(t *testing.T) {
	s := newSite(t)
	n := s.newNode(shim("")).start()
	s.define("a", side(2))
	p := n.newPod(wants("a"))
	p.uid = "an-earlier-one"
	s.refused(p.try("ADD"), tryAgainLater, "UID", p.uid)
	p.name = "nobody"
	s.refused(p.try("ADD"), tryAgainLater, "nobody", "not found")
	p.requireLinks().must("DEL")
	n.requireClean()

	static := n.newPod(annotations{networksKey: "a", "kubernetes.io/config.mirror": "hash"})
	static.uid = "hash"
	static.must("ADD").requireStatus("main eth0 [10.1.0.2]", "a net1 [10.2.0.2]")
	// Older runtimes send no UID.
	p = n.newPod(wants("a"))
	p.uid = ""
	p.must("ADD").requireStatus("main eth0 [10.1.0.3]", "a net1 [10.2.0.3]")
}
