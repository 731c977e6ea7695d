package source_test

import (
	"net/netip"
	"strings"
	"testing"

	"github.com/cleatnet/cleat/internal/ledger"
	"github.com/cleatnet/cleat/internal/policy"
	"github.com/cleatnet/cleat/internal/policy/source"
	"github.com/cleatnet/cleat/internal/testkit/expect"
	"github.com/cleatnet/cleat/internal/testkit/policytest"
)

func TestMultiNetworkPolicy(t *testing.T) {
	const closed, open = `{"podSelector": {}}`, `"ingress": [{}]`
	for _, test := range []struct {
		networks, spec, fault string
		allowed               bool
	}{
		{"lan", closed, "", false},
		{" other ,\n shop / lan,", closed, "", false},
		{"mall/lan", closed, "", true},
		{"", closed, "names no network", true},
		{"lan storage", closed, `"lan storage", which is not`, true},
		{"lan@net1,lan", closed, `"lan@net1", which is not`, false},
		{"lan", `{"podSelector": {}, ` + open + `}`, "", true},
		{"lan", `{"policyTypes": ["Inbound"], ` + open + `}`, "applies to both", false},
		{"lan", `{"podSelector": {"matchExpressions": [{"key": "app", "operator": "Is"}]}, ` + open + `}`, "allows nothing", false},
		{"lan", `{"ingress": [{"from": [{"ipBlock": {"cidr": "everywhere"}}]}]}`, "allows nothing", false},
	} {
		spec := expect.Decode[source.MultiNetworkPolicy](t, test.spec)
		p := spec.Translate(source.Meta{Namespace: "shop", Name: "p",
			Annotations: map[string]string{source.NetworksAnnotation: test.networks}})
		if faults := strings.Join(p.Faults, "; "); !strings.Contains(faults, test.fault) || (faults == "") != (test.fault == "") {
			t.Errorf("%q with %s has the faults %q, want %q", test.networks, test.spec, faults, test.fault)
		}
		expect.Equal(t, "the pod network's verdict under "+test.networks+test.spec, allows(t, p, policy.Allow), true)

		cluster := policy.NewCluster("node")
		cluster.SetPolicy(p)
		var ends []policy.SecondaryEnd
		for i, name := range []string{"web", "db"} {
			addresses := policytest.PodAddresses(i + 1)
			cluster.SetPod(&policy.Pod{Pod: ledger.Pod{Namespace: "shop", Name: name},
				Secondary: map[string][]netip.Addr{"shop/lan": addresses}})
			ends = append(ends, policy.SecondaryEnd{Network: "shop/lan", Address: addresses[0]})
		}
		expect.Equal(t, "the verdict under "+test.networks+test.spec,
			cluster.JudgeBetween(ends[0], ends[1], "tcp", 80).Allowed, test.allowed)
	}
}
