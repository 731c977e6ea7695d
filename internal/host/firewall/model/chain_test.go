package model

import (
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"
)

// tableOf takes each chain's verdicts. One that ends in "?" has a condition, and ">" makes a goto.
// "tcp", "udp" and "ipv6" reject all of that.
func tableOf(policyDrop bool, chains map[string]string) Table {
	table := Table{}
	for name, verdicts := range chains {
		var rules []Rule
		for word := range strings.FieldsSeq(verdicts) {
			if rejects := map[string]Protocols{"tcp": RejectsTCP, "udp": RejectsUDP, "ipv6": RejectsIPv6}[word]; rejects != 0 {
				rules = append(rules, Rule{Conditional: true, Verdict: Drop, Rejects: rejects})
				continue
			}
			verdict, conditional := strings.CutSuffix(word, "?")
			verdict, goes := strings.CutPrefix(verdict, ">")
			rules = append(rules, Rule{Conditional: conditional, Verdict: verdict, Goto: goes})
		}
		table[name] = &Chain{PolicyDrop: policyDrop && name == "FORWARD", Rules: Fixed(rules)}
	}
	return table
}

func TestCatchAll(t *testing.T) {
	type chains = map[string]string
	for name, row := range map[string]struct {
		policyDrop bool
		chains     chains
		index      int
		drops      bool
	}{
		"no chain":                    {false, nil, 0, false},
		"open":                        {false, chains{"FORWARD": "DROP? LOG"}, 2, false},
		"policy":                      {true, chains{"FORWARD": "ACCEPT? DROP?"}, 2, true},
		"final rule":                  {false, chains{"FORWARD": "ACCEPT? DROP ACCEPT"}, 1, true},
		"accept before the policy":    {true, chains{"FORWARD": "DROP? ACCEPT"}, 1, false},
		"return to the policy":        {true, chains{"FORWARD": "RETURN ACCEPT"}, 0, true},
		"nested":                      {false, chains{"FORWARD": "a b", "a": "RETURN DROP", "b": "c", "c": "DROP"}, 1, true},
		"nested on a condition":       {false, chains{"FORWARD": "a?", "a": "DROP"}, 1, false},
		"the administrator's":         {false, chains{"FORWARD": "DOCKER-USER CNI-ADMIN", "DOCKER-USER": "DROP", "CNI-ADMIN": "DROP"}, 2, false},
		"Cleat's":                     {true, chains{"FORWARD": AcceptChain, AcceptChain: "ACCEPT"}, 1, true},
		"Felix's":                     {false, chains{"FORWARD": "cali-FORWARD", "cali-FORWARD": "DROP"}, 1, false},
		"goto":                        {true, chains{"FORWARD": ">a? >a ACCEPT", "a": "DROP?"}, 1, true},
		"a reject for each protocol":  {false, chains{"FORWARD": "DROP? udp LOG tcp " + AcceptChain + " DROP", AcceptChain: "ACCEPT?"}, 1, true},
		"a reject for each family":    {true, chains{"FORWARD": "tcp ipv6"}, 0, true},
		"UDP is denied":               {true, chains{"FORWARD": "udp"}, 1, true},
		"IPv6 is denied":              {true, chains{"FORWARD": "ipv6 tcp"}, 1, true},
		"TCP is denied":               {false, chains{"FORWARD": "tcp"}, 1, false},
		"a denial after a reject":     {true, chains{"FORWARD": "tcp DROP?"}, 2, true},
		"a nested one after a reject": {false, chains{"FORWARD": "tcp a", "a": "DROP? DROP"}, 1, true},
		"a loop":                      {false, chains{"FORWARD": "a DROP", "a": "b", "b": "a"}, 1, true},
	} {
		if index, drops := tableOf(row.policyDrop, row.chains).CatchAll("FORWARD"); index != row.index || drops != row.drops {
			t.Errorf("%s: got %d, %t, want %d, %t", name, index, drops, row.index, row.drops)
		}
	}
}

func TestHostRules(t *testing.T) {
	for rules, want := range map[string]struct {
		start  int
		denies bool
	}{
		"":                                    {0, false},
		"KUBE-FIREWALL cali-FORWARD open":     {2, false},
		"KUBE-FIREWALL? DROP? KUBE-FIREWALL":  {1, true},
		"closed? cali-FORWARD KUBE-FIREWALL?": {3, true},
		"DROP cali-FORWARD":                   {0, true},
	} {
		table := tableOf(false, map[string]string{
			"FORWARD": rules, "KUBE-FIREWALL": "DROP?", "cali-FORWARD": "DROP", "open": "ACCEPT? open?", "closed": "open DROP?",
		})
		if start, denies := table.HostRulesStart("FORWARD"), table.HostDenies("FORWARD"); start != want.start || denies != want.denies {
			t.Errorf("%q: got %d and %t, want %+v", rules, start, denies, want)
		}
	}
}

// fate follows a packet that meets no condition, as the kernel would.
func fate(table Table) string {
	stack := [][]Rule{table.Rules("FORWARD")}
	for len(stack) > 0 {
		top := &stack[len(stack)-1]
		if len(*top) == 0 {
			stack = stack[:len(stack)-1]
			continue
		}
		rule := (*top)[0]
		switch *top = (*top)[1:]; {
		case rule.Conditional:
		case rule.Verdict == Accept, rule.Verdict == Drop:
			return rule.Verdict
		case rule.Verdict == Return:
			*top = nil
		case rule.Goto:
			*top = table.Rules(rule.Verdict)
		default:
			stack = append(stack, table.Rules(rule.Verdict))
		}
	}
	return map[bool]string{true: Drop, false: Accept}[table["FORWARD"].PolicyDrop]
}

func TestCatchAllIsTheLastPlaceForAnAccept(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		chains, names := map[string]string{}, []string{"FORWARD", "a", "b", "c"}
		for i, name := range names {
			verdict := "ACCEPT|DROP|RETURN|LOG"
			for _, later := range names[i+1:] {
				verdict += "|>?" + later
			}
			chains[name] = rapid.StringMatching(`((`+verdict+`)\?? ){0,5}`).Draw(t, name)
		}
		table := tableOf(rapid.Bool().Draw(t, "policy"), chains)
		index, drops := table.CatchAll("FORWARD")
		if want := fate(table) == Drop; drops != want {
			t.Fatalf("drops = %t, want %t", drops, want)
		}
		rules := table.Rules("FORWARD")
		for at := 0; drops && at <= len(rules); at++ {
			table["FORWARD"].Rules = Fixed(slices.Insert(slices.Clone(rules), at, Rule{Verdict: Accept}))
			if opens := fate(table) == Accept; opens != (at <= index) {
				t.Fatalf("an accept at %d opens = %t, and the catch-all is at %d", at, opens, index)
			}
		}
	})
}

func TestForeignRules(t *testing.T) {
	table := tableOf(false, map[string]string{"FORWARD": AcceptChain + " DROP? other", "other": "ACCEPT", AcceptChain: "ACCEPT? ACCEPT?"})
	if got := table.ForeignRules(); got != 3 {
		t.Errorf("got %d, want 3", got)
	}
}

func TestPath(t *testing.T) {
	type chains = map[string]string
	for name, row := range map[string]struct {
		chains chains
		want   Path
	}{
		"no other chain":           {chains{"FORWARD": "DROP? DROP"}, Path{Chain: "FORWARD"}},
		"its own":                  {chains{"FORWARD": "a", "a": "LOG DROP"}, Path{Chain: "a"}},
		"its own, with a denial":   {chains{"FORWARD": "a", "a": "DROP? DROP"}, Path{Chain: "a", Nested: true}},
		"shared, and only refuses": {chains{"FORWARD": "a? a", "a": "LOG tcp udp DROP"}, Path{Chain: "FORWARD"}},
		"shared, with a denial":    {chains{"FORWARD": "a", "INPUT": "a", "a": "DROP? DROP"}, Path{"FORWARD", "a", true}},
		"shared, further on":       {chains{"FORWARD": "a", "a": "b? >b", "b": "c", "c": "DROP? DROP"}, Path{"a", "c", true}},
		"a denial by the last":     {chains{"FORWARD": "a", "INPUT": "a", "a": "c? b", "c": "b", "b": "DROP"}, Path{"FORWARD", "a", true}},
		"no drop":                  {chains{"FORWARD": "a", "INPUT": "a", "a": "DROP? ACCEPT"}, Path{Chain: "FORWARD"}},
	} {
		table := tableOf(false, row.chains)
		for _, chain := range table {
			for _, rule := range chain.Rules() {
				if chain.Uses++; table[rule.Verdict] != nil {
					table[rule.Verdict].Uses++
				}
			}
		}
		if got := table.Path("FORWARD"); got != row.want {
			t.Errorf("%s: got %+v, want %+v", name, got, row.want)
		}
	}
}
