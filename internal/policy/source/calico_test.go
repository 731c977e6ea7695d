package source_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/cleatnet/cleat/internal/policy"
	"github.com/cleatnet/cleat/internal/policy/source"
	"github.com/cleatnet/cleat/internal/testkit/expect"
)

// global translates a GlobalNetworkPolicy, into a tier that passes on what no rule decides.
func global(t *testing.T, text string) *policy.Policy {
	t.Helper()
	p := expect.Decode[source.GlobalNetworkPolicy](t, text).Translate(source.Meta{Name: "one"})
	p.Tier.Default = policy.Pass
	return p
}

func TestCalicosRulesThatCannotBeEnforcedFailClosed(t *testing.T) {
	for fields, fault := range map[string]string{
		`"http": {"methods": ["GET"]}`:                              "http needs a proxy",
		`"destination": {"domains": ["example.com"]}`:               `unknown field "domains"`,
		`"ipVersion": 5`:                                            "ipVersion 5",
		`"ipVersion": "4"`:                                          "cannot read it",
		`"protocol": "QUIC"`:                                        `protocol "QUIC"`,
		`"notProtocol": 256`:                                        `protocol "256"`,
		`"protocol": 0`:                                             `protocol "0"`,
		`"icmp": {"type": 8}`:                                       "needs the protocol ICMP",
		`"protocol": "ICMP", "notICMP": {"code": 1}`:                "code needs a type",
		`"protocol": "ICMP", "icmp": {"type": 256}`:                 "cannot read it",
		`"destination": {"ports": [80]}`:                            "needs the protocol TCP",
		`"protocol": "TCP", "destination": {"notPorts": ["90:81"]}`: `port "90:81"`,
		`"protocol": "TCP", "source": {"ports": [65536]}`:           `port "65536"`,
		`"protocol": "TCP", "source": {"notPorts": ["a b"]}`:        `port "a b"`,
		`"source": {"notNets": ["192.0.2.0/24", "?"]}`:              `"?" is not a CIDR`,
		`"source": {"selector": "app = 'web'"}`:                     "selector: ",
		`"source": {"notSelector": "has("}`:                         "notSelector: ",
		`"source": {"namespaceSelector": "&&"}`:                     "namespaceSelector: ",
		`"source": {"serviceAccounts": {"selector": "!"}}`:          "serviceAccounts.selector: ",
		`"destination": {"services": {"name": "db"}}`:               "a namespace",
	} {
		for _, action := range []string{"Allow", "Deny", "Pass", "Log"} {
			p := global(t, fmt.Sprintf(`{"types": ["Egress"], "egress": [{"action": %q, %s}]}`, action, fields))
			if len(p.Faults) != 1 || !strings.HasPrefix(p.Faults[0], "egress rule 1: ") || !strings.Contains(p.Faults[0], fault) {
				t.Errorf("%s with %s: got the faults %q", action, fields, p.Faults)
			}
			if goesOn := action == "Allow" || action == "Log"; allows(t, p, policy.Deny) || allows(t, p, policy.Allow) != goesOn {
				t.Errorf("%s with %s has not failed closed: %+v", action, fields, p.Rules)
			}
		}
	}
}

func TestCalicosPoliciesThatCannotBeReadFailClosed(t *testing.T) {
	for fields, fault := range map[string]string{
		`"selector": "app = 'other'"`:    "selector: ",
		`"namespaceSelector": "("`:       "namespaceSelector: ",
		`"serviceAccountSelector": "''"`: "serviceAccountSelector: ",
		`"types": ["Sideways"]`:          `type "Sideways"`,
		`"order": "first"`:               "order",
		`"schedule": "weekdays"`:         `unknown field "schedule"`,
	} {
		allow, pass := global(t, `{`+fields+`, "egress": [{"action": "Allow"}]}`), global(t, `{`+fields+`, "egress": [{"action": "Pass"}]}`)
		if len(allow.Faults) != 1 || !strings.Contains(allow.Faults[0], fault) ||
			allows(t, allow, policy.Deny) || allows(t, pass, policy.Allow) {
			t.Errorf("%s has not failed closed, with the faults %q", fields, allow.Faults)
		}
	}
	if p := global(t, `{"egress": [{"action": "Reject"}]}`); len(p.Faults) != 1 || allows(t, p, policy.Allow) {
		t.Errorf("an unknown action has not failed closed, with the faults %q", p.Faults)
	}
}

func TestAStagedDeletionAppliesToNothing(t *testing.T) {
	for action, directions := range map[string]int{"Set": 1, "Delete": 0} {
		spec := expect.Decode[source.StagedKubernetesNetworkPolicy](t,
			fmt.Sprintf(`{"stagedAction": %q, "policyTypes": ["Egress"]}`, action))
		if p := spec.Translate(source.Meta{Namespace: "shop", Name: "next"}); !p.Trial || len(p.Rules) != directions ||
			!allows(t, p, policy.Allow) {
			t.Errorf("%s: got %+v", action, p)
		}
	}
}

func TestEachReleasePlacesPoliciesAsItsFelixDoes(t *testing.T) {
	// Felix compares the stored names, whatever name Calico's own API shows.
	meta := func(namespace, name string) source.Meta {
		return source.Meta{Namespace: namespace, Name: name, Annotations: map[string]string{"projectcalico.org/metadata": `{"name": "a"}`}}
	}
	guard := source.CalicoPolicy{Tier: "guard"}
	policies := []*policy.Policy{
		source.CalicoNetworkPolicy{}.Translate(meta("shop", "default.web")),
		source.GlobalNetworkPolicy{CalicoPolicy: guard}.Translate(meta("", "guard.web")),
		source.GlobalNetworkPolicy{CalicoPolicy: guard}.Translate(meta("", "web")),
		source.GlobalNetworkPolicy{}.Translate(meta("", "v1.2")),
		source.NetworkPolicy{}.Translate(meta("shop", "v1.2")),
		source.AdminNetworkPolicy{Subject: source.PodSet{Namespaces: new(policy.Selector)}}.Translate(meta("", "web")),
	}
	const newest = "default:default.web/shop/NetworkPolicy guard:guard.web//GlobalNetworkPolicy guard:web//GlobalNetworkPolicy " +
		"default:v1.2//GlobalNetworkPolicy default:v1.2/shop/KubernetesNetworkPolicy kube-admin:web//AdminNetworkPolicy"
	const byName = "default:shop/default.web guard:guard.web default:web(fault) v1:v1.2 default:shop/knp.default.v1.2 adminnetworkpolicy:web"
	for version, want := range map[string]string{
		"": newest, "master": newest, "v3.32.0": newest, "v3.31.7-2-gabc": byName, "v3.29.0": byName,
		"v3.26.4": "default:shop/default.web guard:guard.web guard:web default:v1.2 default:shop/knp.default.v1.2 adminnetworkpolicy:web",
	} {
		var got []string
		for _, p := range policies {
			p = source.ParseCalicoRelease(version).Place(p)
			got = append(got, p.Tier.Name+":"+p.SortKey+strings.Repeat("(fault)", len(p.Faults)))
		}
		expect.Equal(t, "the places in "+version, strings.Join(got, " "), want)
	}
}
