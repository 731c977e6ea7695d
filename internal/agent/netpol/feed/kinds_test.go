package feed

import (
	"encoding/json"
	"reflect"
	"strings"
	"testing"

	"github.com/cleatnet/cleat/internal/policy"
	"github.com/cleatnet/cleat/internal/policy/source"
	"github.com/cleatnet/cleat/internal/testkit/expect"
)

// The API server takes a number for an integer if it is close to one, and checks nothing if a definition has no schema. If such a
// policy broke its list, a tenant could keep every agent from starting.
func TestAPolicyThatCannotBeDecodedSpoilsNoOther(t *testing.T) {
	for rule, cause := range map[string]string{
		`{"ports": [{"port": 80.00000001}]}`:        "80.00000001",
		`{"ports": [{"port": 0}]}`:                  "the port 0",
		`{"ports": [{"endPort": 90}]}`:              "endPort",
		`{"ports": [{"port": 80, "endPort": 9.5}]}`: "9.5",
		`{"ports": "all"}`:                          "ports",
	} {
		var list policyList[source.MultiNetworkPolicy]
		item := func(rule string) string {
			return `{"metadata": {"namespace": "shop", "annotations": {"` + source.NetworksAnnotation + `": "lan"}},
				"spec": {"ingress": [` + rule + `], "podSelector": {"matchLabels": {"app": "db"}}}}`
		}
		if err := json.Unmarshal([]byte(`{"items": [`+item(rule)+`, `+item(`{}`)+`]}`), &list); err != nil {
			t.Errorf("%s: %v", rule, err)
			continue
		}
		bad, good := list.Items[0].model(), list.Items[1].model()
		expect.Equal(t, "the other's faults", len(good.Faults), 0)
		expect.Equal(t, "the subject", bad.Subject, good.Subject)
		expect.Contains(t, strings.Join(bad.Faults, "\n"), cause)
		first := bad.Rules[policy.Ingress][0]
		noPort, noPeer := reflect.DeepEqual(first.Ports, []policy.Port{{}}), reflect.DeepEqual(first.Peers, []policy.Peer{{}})
		expect.Equal(t, "that "+rule+" matches nothing", noPort || noPeer, true)
	}
}
