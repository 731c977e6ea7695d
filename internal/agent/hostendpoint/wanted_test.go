package hostendpoint

import (
	"encoding/json"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"github.com/cleatnet/cleat/internal/testkit/expect"
	"github.com/cleatnet/cleat/internal/testkit/policytest"
)

const nodeJSON = `{"metadata": {"name": "n1", "labels": {"zone": "a"}, "annotations": {
		"projectcalico.org/labels": "{\"zone\": \"old\", \"rack\": \"7\"}",
		"projectcalico.org/IPv4Address": "192.0.2.1/24", "projectcalico.org/IPv4VXLANTunnelAddr": "10.244.0.0",
		"projectcalico.org/Interfaces": "[{\"name\": \"eth1\", \"addresses\": [\"198.51.100.1\", \"198.51.100.99\"]}]"}},
	"status": {"addresses": [{"type": "ExternalIP", "address": "203.0.113.1"}, {"type": "InternalIP", "address": "192.0.2.1"},
		{"type": "InternalIP", "address": "2001:db8::1"}, {"type": "Hostname", "address": "n1"}]}}`

func wantedBy(t *testing.T, hostEndpoint, status string) (lines []string, _ error) {
	var node nodeObject
	var c configuration
	for text, into := range map[string]any{nodeJSON: &node,
		`{"spec": {"controllers": {"node": {"hostEndpoint": ` + hostEndpoint + `}}}, "status": ` + status + `}`: &c} {
		if err := json.Unmarshal([]byte(text), into); err != nil {
			t.Fatal(err)
		}
	}
	all, err := c.settings().wanted(node, map[string][]netip.Addr{
		"eth0": policytest.Addresses("192.0.2.1", "fe80::1"), "eth1": policytest.Addresses("198.51.100.1"), "veth1": nil,
	})
	for _, name := range slices.Sorted(maps.Keys(all)) {
		e := all[name]
		expect.Equal(t, "the creator", e.labels[createdByKey], createdBy)
		lines = append(lines, fmt.Sprintf("%s %q %v zone=%s rack=%s", name, e.link, e.addresses, e.labels["zone"], e.labels["rack"]))
	}
	return lines, err
}

func TestTheEndpointsThatAConfigurationAsksFor(t *testing.T) {
	const plain = `n1-auto-hep "*" [192.0.2.1 10.244.0.0 2001:db8::1 198.51.100.1] zone=a rack=7`
	for _, c := range []struct {
		spec, status string
		want         []string
	}{
		{`null`, `{}`, nil},
		{`{"autoCreate": "Disabled"}`, `{}`, nil},
		{`{"autoCreate": "Enabled"}`, `{}`, []string{plain}},
		{`{"autoCreate": "Disabled"}`, `{"environmentVars": {"AUTO_HOST_ENDPOINTS": "enabled"}}`, []string{plain}},
		{`{"autoCreate": "Enabled", "createDefaultHostEndpoint": "Disabled", "templates": [
			{"generateName": "lan", "interfaceCIDRs": ["192.0.2.0/24"], "labels": {"zone": "lan"}},
			{"generateName": "none", "interfaceCIDRs": ["172.16.0.0/12"]},
			{"generateName": "elsewhere", "interfaceCIDRs": ["0.0.0.0/0"], "nodeSelector": "zone == 'b'"},
			{"generateName": "each", "interfacePattern": "eth", "nodeSelector": "has(rack)"}]}`, `{}`, []string{
			`n1-each-eth0-auto-hep "eth0" [192.0.2.1] zone=a rack=7`, `n1-each-eth1-auto-hep "eth1" [198.51.100.1] zone=a rack=7`,
			`n1-lan-auto-hep "" [192.0.2.1] zone=lan rack=7`}},
	} {
		got, err := wantedBy(t, c.spec, c.status)
		if err != nil || !slices.Equal(got, c.want) {
			t.Errorf("%s gives %q and %v, want %q", c.spec, got, err, c.want)
		}
	}
}

func TestWhichNodesListTheirLinks(t *testing.T) {
	const v4, v6 = `[{"name":"eth0","addresses":["192.0.2.1"]},{"name":"eth1"}]`, `[{"name":"eth0","addresses":["fe80::1"]},{"name":"eth1"}]`
	links := map[string][]netip.Addr{"eth0": policytest.Addresses("192.0.2.1", "fe80::1"), "eth1": nil, "cali1": nil}
	for _, c := range []struct{ address, listed, pattern, want string }{
		{"IPv4Address", "", "", "null"},
		{"IPv4Address", `[{"name":"gone"}]`, "", v4},
		{"IPv6Address", "", "eth", v6},
	} {
		var node nodeObject
		node.Metadata.Annotations = map[string]string{"projectcalico.org/" + c.address: "set", linksKey: c.listed}
		text, _ := json.Marshal(settings{AutoCreate: "Enabled", Templates: []template{{InterfacePattern: c.pattern}}}.listLinks(node, links))
		expect.Equal(t, fmt.Sprintf("the list for %+v", c), string(text), c.want)
	}
}

// The endpoints that exist must stay, so a bad template is an error and not an empty result.
func TestABadTemplateIsNamed(t *testing.T) {
	for key, value := range map[string]string{"nodeSelector": `"has("`, "interfacePattern": `"("`, "interfaceCIDRs": `["nonsense"]`} {
		_, err := wantedBy(t, fmt.Sprintf(`{"autoCreate": "Enabled", "templates": [{%q: %s}]}`, key, value), `{}`)
		if err == nil || !strings.Contains(err.Error(), "template 1") || !strings.Contains(err.Error(), key) {
			t.Errorf("a bad %s gives %v", key, err)
		}
	}
}

func TestALongNameIsHashed(t *testing.T) {
	one, other := nameOf(strings.Repeat("n", 250), "a"), nameOf(strings.Repeat("n", 250), "b")
	if one == other || len(one) > longestName || !strings.HasSuffix(one, "-auto-hep") {
		t.Errorf("the names are %s and %s", one, other)
	}
}
