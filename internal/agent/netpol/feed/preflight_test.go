package feed

import (
	"fmt"
	"strings"
	"testing"
)

func TestWhatStopsATakeover(t *testing.T) {
	const http = `{"ingress": [{"action": "Allow", "http": {"methods": ["GET"]}}]}`
	checks := CalicoChecks()
	for _, test := range []struct{ resource, spec, stops, differs string }{
		{"networkpolicies", `{"selector": "app == 'db'", "performanceHints": ["AssumeNeededOnEveryNode"],
			"ingress": [{"action": "Allow", "metadata": {"annotations": {"why": "so"}}}]}`, "", ""},
		{"networkpolicies", http, "ingress rule 1: http", ""},
		{"globalnetworkpolicies", http, "ingress rule 1: http", ""},
		{"globalnetworkpolicies", `{"tier": "other", "egress": [{"action": "Log"}]}`, "", "agent's log"},
		{"stagednetworkpolicies", http, "", "http"},
		{"stagedglobalnetworkpolicies", `{"stagedAction": "Set"}`, "", ""},
		{"stagedkubernetesnetworkpolicies", `{"ingress": [{"ports": [{"protocol": "QUIC"}]}]}`, "", "QUIC"},
		{"tiers", `{"order": 5.5, "defaultAction": "Pass"}`, "", ""},
		{"tiers", `{"order": "first"}`, "order", ""},
		{"networksets", `{"nets": ["192.0.2.1", "2001:db8::/32"]}`, "", ""},
		{"networksets", `{"nets": ["192.0.2.0/33"]}`, "192.0.2.0/33", ""},
		{"globalnetworksets", `{"allowedEgressDomains": ["example.com"]}`, "allowedEgressDomains", ""},
	} {
		differences, err := checks[test.resource](fmt.Appendf(nil, `{"metadata": {"name": "one"}, "spec": %s}`, test.spec))
		if (err == nil) != (test.stops == "") || err != nil && !strings.Contains(err.Error(), test.stops) ||
			(differences == nil) != (test.differs == "") || !strings.Contains(strings.Join(differences, ""), test.differs) {
			t.Errorf("%s with %s: got the error %v and the differences %q", test.resource, test.spec, err, differences)
		}
	}
}
