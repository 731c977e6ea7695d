package iptables

import (
	"regexp"
	"slices"
	"strings"

	"github.com/cleatnet/cleat/internal/host/firewall/model"
)

// Saved is the output of iptables-save: chains by table and name.
type Saved map[string]map[string]*SavedChain

// SavedChain is one chain of a Saved.
type SavedChain struct {
	Policy string
	Rules  []Line
}

// Line is a rule as iptables-save spells it, after "-A CHAIN".
type Line struct{ Text string }

// Parse reads the output of iptables-save, and skips what it does not know.
func Parse(text string) Saved {
	saved := Saved{}
	var chains map[string]*SavedChain
	for line := range strings.SplitSeq(text, "\n") {
		first, rest, _ := strings.Cut(line, " ")
		second, rest, _ := strings.Cut(rest, " ")
		switch {
		case strings.HasPrefix(first, "*"):
			chains = map[string]*SavedChain{}
			saved[first[1:]] = chains
		case strings.HasPrefix(first, ":") && chains != nil:
			chains[first[1:]] = &SavedChain{Policy: second}
		case first == "-A" && chains[second] != nil:
			chains[second].Rules = append(chains[second].Rules, Line{rest})
		}
	}
	return saved
}

// split is the inverse of join.
func split(text string) (words []string) {
	for text = strings.TrimLeft(text, " "); text != ""; text = strings.TrimLeft(text, " ") {
		if text[0] != '"' {
			var word string
			word, text, _ = strings.Cut(text, " ")
			words = append(words, word)
			continue
		}
		var word strings.Builder
		end := 1
		for ; end < len(text) && text[end] != '"'; end++ {
			if text[end] == '\\' && end+1 < len(text) {
				end++
			}
			word.WriteByte(text[end])
		}
		words, text = append(words, word.String()), text[min(end+1, len(text)):]
	}
	return words
}

var escaper = strings.NewReplacer(`\`, `\\`, `"`, `\"`)

// join spells words so that iptables-restore takes each for one argument.
func join(words []string) string {
	quoted := slices.Clone(words)
	for i, word := range quoted {
		if word == "" || strings.ContainsAny(word, " \t\"'\\") {
			quoted[i] = `"` + escaper.Replace(word) + `"`
		}
	}
	return strings.Join(quoted, " ")
}

// Option returns the word after an option, or "" if the rule lacks it.
func (l Line) Option(name string) string {
	words := split(l.Text)
	if i := slices.Index(words, name); i >= 0 && i+1 < len(words) {
		return words[i+1]
	}
	return ""
}

// Target returns the target or chain that the rule jumps or goes to.
func (l Line) Target() string { return l.rule().Verdict }

var protocolsOf = map[string]model.Protocols{
	"-p tcp": model.RejectsTCP, "-p udp": model.RejectsUDP, "-p icmp": model.RejectsUDP, "-p ipv6-icmp": model.RejectsUDP,
}

var rateLimit = regexp.MustCompile(` ?-m limit --limit \S+( --limit-burst \S+)?`)

// rejected returns what a REJECT with those conditions rejects.
func rejected(conditions string) model.Protocols {
	rest := rateLimit.ReplaceAllString(conditions, "")
	if rest == "" && conditions != "" {
		return model.RejectsTCP
	}
	return protocolsOf[rest]
}

// rule reads the line up to its target. A comment is no condition, whatever it says.
func (l Line) rule() (rule model.Rule) {
	var conditions []string
	for words := split(l.Text); len(words) > 0; {
		switch {
		case len(words) >= 4 && slices.Equal(words[:3], []string{"-m", "comment", "--comment"}):
			words = words[4:]
		case len(words) >= 2 && (words[0] == "-j" || words[0] == "-g"):
			rule.Verdict, rule.Goto = words[1], words[0] == "-g"
			if rule.Verdict == "REJECT" {
				rule.Rejects = rejected(strings.Join(conditions, " "))
			}
			return rule
		default:
			rule.Conditional, conditions, words = true, append(conditions, words[0]), words[1:]
		}
	}
	return rule
}

func (l Line) outline() model.Rule {
	rule := l.rule()
	if rule.Verdict == "REJECT" {
		rule.Verdict = model.Drop
	}
	return rule
}

func (s Saved) outline(table string) model.Table {
	out := model.Table{}
	for name, chain := range s[table] {
		out[name] = &model.Chain{PolicyDrop: chain.Policy == model.Drop, Rules: func() (rules []model.Rule) {
			for _, line := range chain.Rules {
				rules = append(rules, line.outline())
			}
			return rules
		}}
	}
	return out
}
