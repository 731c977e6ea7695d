// Package doctest reads the manual's pages, so that tests can run the commands and examples in them.
package doctest

import (
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"
)

// Block is a fenced code block of a Markdown page.
type Block struct {
	// Heading is the text of the last heading before the block.
	Heading string
	// Language is the word after the opening fence, such as "sh" or "json".
	Language string
	Text     string
}

// Page is a Markdown file, split into its code blocks and the rest.
type Page struct {
	Headings []string
	Blocks   []Block
	// Prose is all the text outside the code blocks.
	Prose string
}

// Read parses the Markdown file at path.
func Read(t testing.TB, path string) Page {
	t.Helper()
	text, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	var page Page
	var prose strings.Builder
	var heading string
	var open *Block
	for line := range strings.Lines(string(text)) {
		language, isFence := strings.CutPrefix(strings.TrimSpace(line), "```")
		switch {
		case isFence && open == nil:
			open = &Block{Heading: heading, Language: language}
		case isFence:
			page.Blocks, open = append(page.Blocks, *open), nil
		case open != nil:
			open.Text += line
		default:
			prose.WriteString(line)
			if strings.HasPrefix(line, "#") {
				heading = strings.TrimSpace(strings.TrimLeft(line, "#"))
				page.Headings = append(page.Headings, heading)
			}
		}
	}
	if open != nil {
		t.Fatalf("%s: a code block under %q is never closed", path, open.Heading)
	}
	page.Prose = prose.String()
	return page
}

// Step is a block of shell commands that a page tells its reader to run.
type Step struct {
	Heading string
	Script  string
	// Output is the "text" block that follows the commands, if there is one. It shows what they print.
	Output string
}

// Steps returns the page's "sh" blocks in order.
func (p Page) Steps() (steps []Step) {
	for i, block := range p.Blocks {
		if block.Language != "sh" {
			continue
		}
		step := Step{Heading: block.Heading, Script: block.Text}
		if i+1 < len(p.Blocks) && p.Blocks[i+1].Language == "text" {
			step.Output = p.Blocks[i+1].Text
		}
		steps = append(steps, step)
	}
	return steps
}

// variable matches what differs between runs: a short container ID, or an age in seconds.
var variable = regexp.MustCompile(`\b([0-9a-f]{12}|[0-9]+s)\b`)

// ShownIn reports whether printed has every line of the step's Output. It ignores the width of
// columns, container IDs and ages. In Output, "..." stands for any text within a line.
func (s Step) ShownIn(printed string) bool {
	normalize := func(line string) string {
		return variable.ReplaceAllString(strings.Join(strings.Fields(line), " "), "X")
	}
	lines := strings.Split(printed, "\n")
	for want := range strings.Lines(s.Output) {
		pattern := regexp.MustCompile("^" + strings.ReplaceAll(regexp.QuoteMeta(normalize(want)), `\.\.\.`, ".*") + "$")
		if !slices.ContainsFunc(lines, func(line string) bool { return pattern.MatchString(normalize(line)) }) {
			return false
		}
	}
	return true
}
