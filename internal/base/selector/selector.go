// Package selector is Calico's language for picking objects by their labels, as in `app == 'web' && !has(canary)`.
package selector

import (
	"slices"
	"strings"
)

// Selector is a parsed expression. It is never changed, and its zero value picks everything.
type Selector struct {
	op op
	// key and values belong to a test of one label. The values of a set are in order.
	key    string
	values []string
	// operands belong to and, or and not.
	operands []Selector
}

// op is an operator, as it is written.
type op string

const (
	all        op = ""
	global     op = "global"
	has        op = "has"
	equal      op = "=="
	notEqual   op = "!="
	contains   op = "contains"
	startsWith op = "starts with"
	endsWith   op = "ends with"
	in         op = "in"
	notIn      op = "not in"
	not        op = "!"
	and        op = "&&"
	or         op = "||"
)

// Matches reports whether an object with these labels is picked. It takes global() for true, as Calico does everywhere but
// in a selector of namespaces.
func (s Selector) Matches(labels map[string]string) bool {
	return s.Evaluate(func(key string) (string, bool) {
		value, found := labels[key]
		return value, found
	}, true)
}

// Evaluate is Matches for labels that are not in one map. isGlobal is the value of global().
func (s Selector) Evaluate(label func(key string) (value string, found bool), isGlobal bool) bool {
	switch s.op {
	case all:
		return true
	case global:
		return isGlobal
	case not:
		return !s.operands[0].Evaluate(label, isGlobal)
	case and, or:
		decisive := s.op == or
		for i := range s.operands {
			if s.operands[i].Evaluate(label, isGlobal) == decisive {
				return decisive
			}
		}
		return !decisive
	default:
		value, found := label(s.key)
		return found && s.accepts(value) || !found && (s.op == notEqual || s.op == notIn)
	}
}

func (s Selector) accepts(value string) bool {
	switch s.op {
	case contains:
		return strings.Contains(value, s.values[0])
	case startsWith:
		return strings.HasPrefix(value, s.values[0])
	case endsWith:
		return strings.HasSuffix(value, s.values[0])
	case has:
		return true
	default:
		_, listed := slices.BinarySearch(s.values, value)
		return listed == (s.op == equal || s.op == in)
	}
}

// String returns one text for all the ways to write the same expression. Parse reads it back.
func (s Selector) String() string {
	var text strings.Builder
	s.write(&text)
	return text.String()
}

func (s Selector) write(text *strings.Builder) {
	switch s.op {
	case all:
		text.WriteString("all()")
	case global, has:
		text.WriteString(string(s.op) + "(" + s.key + ")")
	case not, and, or:
		for i, operand := range s.operands {
			if s.op == not {
				text.WriteString("!")
			} else if i > 0 {
				text.WriteString(" " + string(s.op) + " ")
			}
			if operand.op == or || operand.op == and && s.op != or {
				text.WriteString("(")
				operand.write(text)
				text.WriteString(")")
			} else {
				operand.write(text)
			}
		}
	case in, notIn:
		quoted := make([]string, len(s.values))
		for i, value := range s.values {
			quoted[i] = quote(value)
		}
		text.WriteString(s.key + " " + string(s.op) + " {" + strings.Join(quoted, ", ") + "}")
	default:
		text.WriteString(s.key + " " + string(s.op) + " " + quote(s.values[0]))
	}
}

// quote relies on the language having no escapes, so that no value has both kinds of quotation mark.
func quote(value string) string {
	if strings.Contains(value, "'") {
		return `"` + value + `"`
	}
	return "'" + value + "'"
}

// MarshalText implements encoding.TextMarshaler.
func (s Selector) MarshalText() ([]byte, error) { return []byte(s.String()), nil }

// UnmarshalText implements encoding.TextUnmarshaler.
func (s *Selector) UnmarshalText(text []byte) (err error) {
	*s, err = Parse(string(text))
	return err
}
