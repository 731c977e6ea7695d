package selector

import "slices"

// Has picks the objects that have a label.
func Has(key string) Selector { return Selector{op: has, key: key} }

// In picks the objects whose label has one of some values.
func In(key string, values ...string) Selector {
	return Selector{op: in, key: key, values: slices.Compact(slices.Sorted(slices.Values(values)))}
}

// Not picks what a selector does not.
func Not(s Selector) Selector { return Selector{op: not, operands: []Selector{s}} }

// And picks what all the selectors do.
func And(operands ...Selector) Selector {
	switch len(operands) {
	case 0:
		return Selector{}
	case 1:
		return operands[0]
	}
	return Selector{op: and, operands: operands}
}

// Prefixed returns the selector with a prefix in front of each key.
func (s Selector) Prefixed(prefix string) Selector {
	return s.rewrite(func(term Selector) Selector {
		if term.op != all && term.op != global {
			term.key = prefix + term.key
		}
		return term
	})
}

// ReplacingAll returns the selector with another in the place of each all().
func (s Selector) ReplacingAll(with Selector) Selector { return s.replacing(all, with) }

// ReplacingGlobal returns the selector with another in the place of each global().
func (s Selector) ReplacingGlobal(with Selector) Selector { return s.replacing(global, with) }

func (s Selector) replacing(old op, with Selector) Selector {
	return s.rewrite(func(term Selector) Selector {
		if term.op == old {
			return with
		}
		return term
	})
}

// rewrite changes each term that has no operands.
func (s Selector) rewrite(change func(Selector) Selector) Selector {
	if s.operands == nil {
		return change(s)
	}
	s.operands = slices.Clone(s.operands)
	for i, operand := range s.operands {
		s.operands[i] = operand.rewrite(change)
	}
	return s
}
