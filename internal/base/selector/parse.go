package selector

import (
	"fmt"
	"slices"
	"strings"
)

const (
	// maxKey is Calico's limit. maxDepth limits how deep parentheses nest.
	maxKey, maxDepth = 512, 100
	keyCharacters    = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_./-"
	blanks           = " \t"
)

// Parse reads an expression. An empty one picks everything.
func Parse(text string) (Selector, error) {
	p := &parser{rest: text}
	if p.skipBlanks(); p.rest == "" {
		return Selector{}, nil
	}
	s := p.list(or)
	if p.skipBlanks(); p.rest != "" {
		p.expected("&&, || or the end")
	}
	if p.err != nil {
		return Selector{}, fmt.Errorf("the selector %.80q: %w", text, p.err)
	}
	return s, nil
}

// parser keeps its first error, and then has no more text to read.
type parser struct {
	rest  string
	depth int
	err   error
}

func (p *parser) fail(err error) {
	if p.err == nil {
		p.err, p.rest = err, ""
	}
}

func (p *parser) expected(what string) {
	if p.rest == "" {
		p.fail(fmt.Errorf("it ends where it needs %s", what))
	}
	p.fail(fmt.Errorf("it has %.20q where it needs %s", p.rest, what))
}

func (p *parser) skipBlanks() { p.rest = strings.TrimLeft(p.rest, blanks) }

// take consumes a token if that comes next.
func (p *parser) take(token string) (found bool) {
	p.skipBlanks()
	p.rest, found = strings.CutPrefix(p.rest, token)
	return found
}

func (p *parser) require(token string) {
	if !p.take(token) {
		p.expected(token)
	}
}

// list reads operands that are joined by or, or by and, which binds more tightly.
func (p *parser) list(joiner op) Selector {
	var operands []Selector
	for more := true; more; more = p.take(string(joiner)) {
		var next Selector
		if joiner == or {
			next = p.list(and)
		} else {
			next = p.negation()
		}
		if next.op == joiner {
			operands = append(operands, next.operands...)
		} else {
			operands = append(operands, next)
		}
	}
	if len(operands) == 1 {
		return operands[0]
	}
	return Selector{op: joiner, operands: operands}
}

func (p *parser) negation() Selector {
	negated := false
	for p.take(string(not)) {
		negated = !negated
	}
	switch s := p.term(); {
	case !negated:
		return s
	case s.op == not:
		return s.operands[0]
	default:
		return Selector{op: not, operands: []Selector{s}}
	}
}

func (p *parser) term() (s Selector) {
	switch {
	case p.take("("):
		if p.depth++; p.depth > maxDepth {
			p.fail(fmt.Errorf("its parentheses nest deeper than the limit of %d", maxDepth))
			return s
		}
		s = p.list(or)
		p.depth--
	case p.take("all("):
	case p.take("global("):
		s.op = global
	case p.take("has("):
		s = Selector{op: has, key: p.key()}
	default:
		return p.comparison()
	}
	p.require(")")
	return s
}

func (p *parser) key() string {
	p.skipBlanks()
	key := p.rest[:len(p.rest)-len(strings.TrimLeft(p.rest, keyCharacters))]
	switch {
	case key == "":
		p.expected("a label's key")
	case len(key) > maxKey:
		p.fail(fmt.Errorf("the key %.20q is longer than the limit of %d", key, maxKey))
	default:
		p.rest = p.rest[len(key):]
	}
	return key
}

func (p *parser) comparison() Selector {
	s := Selector{key: p.key()}
	switch s.op = p.operator(); s.op {
	case in, notIn:
		p.require("{")
		for value, found := p.quoted(); found; value, found = p.quoted() {
			if s.values = append(s.values, value); !p.take(",") {
				break
			}
		}
		p.require("}")
		slices.Sort(s.values)
		s.values = slices.Compact(s.values)
	default:
		value, found := p.quoted()
		if s.values = []string{value}; !found {
			p.expected("a value in quotation marks")
		}
	}
	return s
}

// operator also accepts the two words of an operator with no blank between them.
func (p *parser) operator() op {
	start := p.rest
	for _, one := range []op{equal, notEqual, contains, startsWith, endsWith, notIn, in} {
		if first, second, _ := strings.Cut(string(one), " "); p.take(first) && p.take(second) {
			return one
		}
		p.rest = start
	}
	p.skipBlanks()
	p.expected("==, !=, in, not in, contains, starts with or ends with")
	return equal
}

func (p *parser) quoted() (value string, found bool) {
	for _, mark := range []string{"'", `"`} {
		if !p.take(mark) {
			continue
		} else if value, p.rest, found = strings.Cut(p.rest, mark); !found {
			p.expected("the closing " + mark)
		}
		return value, found
	}
	return "", false
}
