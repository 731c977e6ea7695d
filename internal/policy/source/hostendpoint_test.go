package source

import (
	"encoding/json"
	"fmt"
	"strings"
	"testing"

	"github.com/cleatnet/cleat/internal/policy"
)

func TestFailsafePorts(t *testing.T) {
	const defaults = "22/tcp 179/tcp 2379/tcp 2380/tcp 5473/tcp 6443/tcp 6666/tcp 6667/tcp 68/udp"
	for _, c := range []struct {
		list, want string
		fails      bool
	}{
		{`null`, defaults, false},
		{`[]`, "", false},
		{`[{"port": 2222}, {"protocol": "udp", "port": 1, "net": "10.1.2.3/8"}, {"protocol": 6, "port": 2, "net": "fd00::1"}]`,
			"2222/tcp 1/udp,10.0.0.0/8 2/tcp,fd00::1/128", false},
		{`[{"port": 2222}, {"port": 22, "net": "10.0.0/8"}]`, "2222/tcp " + defaults, true},
		{`[{"port": 65558}]`, defaults, true},
		{`[{"protocol": "ICMP"}]`, defaults, true},
		{`"tcp:22"`, defaults, true},
	} {
		settings, err := HostConfiguration{FailsafeInboundHostPorts: json.RawMessage(c.list)}.Translate()
		var got []string
		for _, port := range settings.Failsafe[policy.Ingress] {
			got = append(got, strings.TrimSuffix(fmt.Sprintf("%d/%s,%s", port.Number, port.Protocol, port.Peers), ",invalid Prefix"))
		}
		if strings.Join(got, " ") != c.want || (err != nil) != c.fails {
			t.Errorf("%s gives %s and %v, want %s", c.list, got, err, c.want)
		}
	}
}

func TestAHostEndpointsFaultsAreNamed(t *testing.T) {
	for spec, want := range map[string]string{
		`{"interfaceName": "*", "profiles": ["projectcalico-default-allow"], "ports": [{"name": "a", "protocol": "TCP", "port": 1}]}`: "",
		`{}`:                                    "protects no link",
		`{"interfaceName": "eth*"}`:             `"eth*" is neither`,
		`{"interfaceName": "sixteen-letters-"}`: "is neither",
		`{"interfaceName": "lo"}`:               "loopback",
		`{"expectedIPs": ["192.0.2.1", "192.0.2.0/24"]}`:     `"192.0.2.0/24" in expectedIPs`,
		`{"interfaceName": "*", "profiles": ["mine"]}`:       `no profile "mine"`,
		`{"interfaceName": "*", "profiles": ["kns.shop"]}`:   "does not inherit",
		`{"interfaceName": "*", "ports": [{"name": "web"}]}`: `the port "web"`,
	} {
		var h HostEndpoint
		if err := json.Unmarshal([]byte(spec), &h); err != nil {
			t.Fatal(err)
		}
		if got := strings.Join(h.Translate("e", nil).Faults, "; "); !strings.Contains(got, want) || (got == "") != (want == "") {
			t.Errorf("%s has the faults %q, want %q", spec, got, want)
		}
	}
}
