package iptables

import (
	"slices"
	"strings"
	"testing"
)

func FuzzParse(f *testing.F) {
	f.Add("# Generated\n*nat\n:PREROUTING ACCEPT [0:0]\n:CNI-DN-1 - [0:0]\n" +
		`-A PREROUTING -p tcp -m comment --comment "dnat name: \"a b\" -j \\" -m multiport --dports 80,443 -g CNI-DN-1` + "\n-A CNI-DN-1 -j REJECT\nCOMMIT\n")
	f.Fuzz(func(t *testing.T, text string) {
		saved := Parse(text)
		for table, chains := range saved {
			outline := saved.outline(table)
			for name, chain := range chains {
				if len(outline.Rules(name)) != len(chain.Rules) {
					t.Errorf("chain %q has %d rules, and its outline %d", name, len(chain.Rules), len(outline.Rules(name)))
				}
				for _, line := range chain.Rules {
					// Deleting a rule spells it again.
					words := split(line.Text)
					if again := split(join(words)); !slices.Equal(again, words) || strings.Contains(line.Text, "\n") {
						t.Errorf("%q is read as %q, and spelt as %q", line.Text, words, again)
					}
					if target := line.Target(); target != "" && !slices.Contains(words, target) {
						t.Errorf("%q has no target %q", line.Text, target)
					}
				}
			}
		}
	})
}
