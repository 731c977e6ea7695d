package source_test

import (
	"encoding/json"
	"net/netip"
	"strings"
	"testing"

	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/ledger"
	"github.com/cleatnet/cleat/internal/policy"
	"github.com/cleatnet/cleat/internal/policy/nft"
	"github.com/cleatnet/cleat/internal/policy/source"
	"github.com/cleatnet/cleat/internal/testkit/expect"
	"github.com/cleatnet/cleat/internal/testkit/policytest"
)

// allows reports whether one pod can reach another's port 80, under a policy and then a last rule with the given action.
func allows(t *testing.T, p *policy.Policy, last policy.Action) bool {
	t.Helper()
	cluster, world := policy.NewCluster("node"),
		policytest.World{Namespaces: map[string]policy.Labels{"shop": {}}, Calico: new(policytest.Calico)}
	for i, name := range []string{"web", "db"} {
		world.Pods = append(world.Pods, &policy.Pod{
			Pod: ledger.Pod{Namespace: "shop", Name: name}, Labels: policy.Labels{"app": name}, Node: "node", Addresses: policytest.PodAddresses(i + 1),
			ServiceAccount: "default",
		})
	}
	world.Tell(cluster)
	cluster.SetPolicy(p)
	cluster.SetPolicy(&policy.Policy{
		ID: policy.ID{Name: "last"}, Tier: policy.Tier{Order: 1e9, Default: policy.Pass},
		Rules: map[policy.Direction][]policy.Rule{policy.Egress: {{Action: last}}},
	})
	nft.NewCompiler(policy.Settings{Families: kernel.Families}).Compile(cluster)
	flow := agentapi.Flow{From: cluster.End(world.Pods[0].Addresses[0]), To: cluster.End(world.Pods[1].Addresses[0]), Protocol: "tcp", Port: 80}
	return cluster.Judge(flow, func(netip.Addr) bool { return false }).Allowed
}

func translate(t *testing.T, text string) *policy.Policy {
	t.Helper()
	var spec source.ClusterNetworkPolicy
	if err := json.Unmarshal([]byte(text), &spec); err != nil {
		t.Fatal(err)
	}
	return spec.Translate(source.Meta{Name: "only"})
}

func TestARuleThatCannotBeReadFailsClosed(t *testing.T) {
	const all, nobody = `{"namespaces": {}}`, `{"namespaces": {"matchLabels": {"no": "such"}}}`
	for rest, cause := range map[string]string{
		`"to": [PEER, {"serviceAccounts": {}}]`:       "a peer has no field",
		`"to": []`:                                    "it has no peer",
		`"to": [PEER, {"networks": ["10.0.0.0/33"]}]`: `"10.0.0.0/33" is not a CIDR`,
		`"to": [PEER, {"nodes": {"matchExpressions": [{"key": "a", "operator": "in"}]}}]`:      `the operator "in"`,
		`"to": [PEER, {"namespaces": {"matchExpressions": [{"key": "a", "operator": "In"}]}}]`: "with no values",
		`"to": [PEER, {"domainNames": ["a.*.example"]}]`:                                       "is not a DNS name",
		`"to": [PEER], "protocols": [{"icmp": {}}]`:                                            "a protocol or port has no field",
		`"to": [PEER], "protocols": [{"tcp": {"sourcePort": {"number": 1}}}]`:                  "a protocol or port has no field",
		`"to": [PEER], "protocols": [{"tcp": {"destinationPort": {"number": 65616}}}]`:         "not a range within",
		`"to": [PEER], "ports": [{"portNumber": {"protocol": "QUIC", "port": 80}}]`:            `the protocol "QUIC"`,
		// AdminNetworkPolicy's definitions before v0.1.3 have these peers, under the same version.
		`"to": [PEER, {"namespaces": {"namespaceSelector": {"matchLabels": {"a": "b"}}}}]`:       `"namespaceSelector"`,
		`"to": [PEER, {"pods": {"namespaces": {"sameLabels": ["a"]}, "podSelector": {}}}]`:       `"namespaces"`,
		`"to": [PEER], "protocols": [{"tcp": {"destinationPort": {"number": 80}, "flags": []}}]`: `"flags"`,
	} {
		// An Accept rule matches nothing although another peer matches, and the others deny although none does.
		for action, peer := range map[string]string{"Accept": all, "Deny": nobody, "Pass": nobody} {
			p := translate(t, `{"tier": "Admin", "subject": `+all+`, "egress": [{"action": "`+action+`", `+strings.Replace(rest, "PEER", peer, 1)+`}]}`)
			expect.Contains(t, strings.Join(p.Faults, "\n"), "egress rule 1: ", cause)
			expect.Equal(t, action+" with "+rest, [2]bool{allows(t, p, policy.Deny), allows(t, p, policy.Allow)}, [2]bool{false, action == "Accept"})
		}
	}
}

func TestOtherFaultsFailClosed(t *testing.T) {
	const (
		all   = `{"namespaces": {}}`
		typo  = `"matchExpressions": [{"key": "a", "operator": "Equals"}]`
		admin = `"tier": "Admin", "subject": ` + all
	)
	egress := func(action string) string { return `, "egress": [{"action": "` + action + `", "to": [` + all + `]}]}` }
	for _, test := range []struct {
		spec, cause string
		last        policy.Action
		allowed     bool
	}{
		{`{` + admin + egress("Log"), `the action "Log"`, policy.Allow, false},
		{`{` + admin + `, "egress": [{"action": "Deny", "to": [{"domainNames": ["a.example"]}]}]}`, "only an Accept rule", policy.Allow, false},
		{`{` + admin + `, "ingress": [{"action": "Deny", "from": [{"networks": ["192.0.2.0/24"]}]}]}`, "a peer has no field", policy.Allow, false},
		{`{"tier": "Platform", "subject": ` + all + egress("Accept"), `the tier "Platform"`, policy.Deny, false},
		{`{"tier": "Admin", "subject": {"nodes": {}}` + egress("Deny"), "subject: it has no field", policy.Allow, false},
		{`{"tier": "Admin", "subject": {"namespaces": {` + typo + `}}` + egress("Pass"), "subject: a selector", policy.Allow, false},
		{`{"tier": "Admin", "subject": {"namespaces": {` + typo + `}}` + egress("Accept"), "subject: a selector", policy.Deny, false},
		// The rest of a selector still narrows it.
		{`{"tier": "Admin", "subject": {"namespaces": {"matchLabels": {"no": "such"}, ` + typo + `}}` + egress("Deny"), "subject", policy.Allow, true},
	} {
		p := translate(t, test.spec)
		expect.Contains(t, strings.Join(p.Faults, "\n"), test.cause)
		expect.Equal(t, test.spec, allows(t, p, test.last), test.allowed)
	}
}

func TestWhatOlderDefinitionsAllowIsNoFault(t *testing.T) {
	p := translate(t, `{"tier": "Baseline", "subject": {"pods": {"podSelector": {}}},
		"egress": [{"action": "Accept", "to": [{"networks": ["10.0.0.77/24"]}, {"domainNames": ["*.Example.COM.", "a.example"]}]}]}`)
	expect.Equal(t, "the faults", len(p.Faults), 0)
	expect.Equal(t, "the verdict", allows(t, p, policy.Deny), true)
	expect.Equal(t, "the names", p.Rules[policy.Egress][0].Peers[1].Domains, []string{"*.example.com", "a.example"})
}

func TestTheTrialAnnotation(t *testing.T) {
	for text, want := range map[string]struct{ trial, fault bool }{"true": {trial: true}, "True": {trial: true}, "false": {}, "yes": {fault: true}, "": {fault: true}} {
		p := source.NetworkPolicy{}.Translate(source.Meta{Annotations: map[string]string{source.TrialAnnotation: text}})
		expect.Equal(t, "the value "+text, [2]bool{p.Trial, p.Faults != nil}, [2]bool{want.trial, want.fault})
	}
}
