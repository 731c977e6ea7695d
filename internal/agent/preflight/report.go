package preflight

import (
	"errors"
	"fmt"
	"io"
	"slices"
	"strconv"
	"strings"
	"unicode"
)

// level says how much a finding matters.
type level int

const (
	// refused is what keeps Cleat off a node.
	refused level = iota
	// stopsTakeover is what Calico does for running pods and Cleat would not. A new node has no such pods, and may join.
	stopsTakeover
	differs
	// unused is a setting for Calico's own processes, which changes nothing on the network.
	unused
)

type finding struct {
	level        level
	object, text string
}

// report collects findings.
type report struct{ findings []finding }

func (r *report) add(level level, object, format string, args ...any) {
	if one := (finding{level, object, fmt.Sprintf(format, args...)}); !slices.Contains(r.findings, one) {
		r.findings = append(r.findings, one)
	}
}

// print writes the findings under their headings, and fails if any is a refusal.
func (s *survey) print(out io.Writer) error {
	lines := map[level][]string{}
	for _, one := range s.findings {
		if one.level == stopsTakeover && s.takesOver {
			one.level = refused
		} else if one.level == stopsTakeover {
			one.level = differs
		}
		// Some of the text is from objects that any tenant can write.
		line := strings.ReplaceAll(one.object+": "+one.text, "\n", "; ")
		if strings.ContainsFunc(line, unicode.IsControl) {
			line = strconv.Quote(line)
		}
		lines[one.level] = append(lines[one.level], line)
	}
	// Refusals come last, since a failed container's status has only the end of its log.
	for _, section := range []struct {
		level   level
		heading string
	}{{unused, "Only for Calico's own processes"}, {differs, "Would differ"}, {refused, "Refused"}} {
		if len(lines[section.level]) > 0 {
			fmt.Fprintf(out, "%s:\n  %s\n\n", section.heading, strings.Join(lines[section.level], "\n  "))
		}
	}
	if len(lines[refused]) > 0 {
		return errors.New("it does not take Calico's place until what is listed under \"Refused\" is changed. " +
			"Nothing has been changed. To keep Calico, install Cleat in the mode plugins")
	}
	fmt.Fprintln(out, "Cleat can take Calico's place.")
	return nil
}

// some names the first few of a list that may be long.
func some(names []string) string {
	const shown = 3
	if len(names) <= shown {
		return strings.Join(names, ", ")
	}
	return fmt.Sprintf("%s and %d more", strings.Join(names[:shown], ", "), len(names)-shown)
}
