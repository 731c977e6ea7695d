package doctor

import (
	"fmt"
	"slices"
)

// cause is a finding that any number of containers may share.
type cause struct {
	Finding
	affected []string
}

func newCause(level Level, topic, fix, format string, args ...any) *cause {
	return &cause{Finding: Finding{Level: level, Topic: topic, Message: fmt.Sprintf(format, args...), Fix: fix}}
}

// causes holds each cause once, with the most severe level at which it was added.
type causes []*cause

// add records that found affects subject. It does nothing if found is nil, and reports whether found was a cause.
func (all *causes) add(found *cause, subject fmt.Stringer) bool {
	if found == nil {
		return false
	}
	i := slices.IndexFunc(*all, func(known *cause) bool { return known.Message == found.Message })
	if i < 0 {
		i, *all = len(*all), append(*all, found)
	}
	known := (*all)[i]
	if found.Level == Problem {
		known.Level = Problem
	}
	if !slices.Contains(known.affected, subject.String()) {
		known.affected = append(known.affected, subject.String())
	}
	return true
}

// hasProblemFor reports whether any cause of the level Problem affects subject.
func (all *causes) hasProblemFor(subject fmt.Stringer) bool {
	return slices.ContainsFunc(*all, func(known *cause) bool {
		return known.Level == Problem && slices.Contains(known.affected, subject.String())
	})
}

func (d *doctor) report(all causes) {
	for _, found := range all {
		more := ""
		if len(found.affected) > 1 {
			more = fmt.Sprintf(" and %d more", len(found.affected)-1)
		}
		d.add(found.Level, found.Topic, found.Fix, "%s; this affects %s%s", found.Message, found.affected[0], more)
	}
}
