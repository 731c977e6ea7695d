// Package display has what the commands of a node and those of a cluster read and print alike. It builds on any system.
package display

import (
	"encoding/json"
	"fmt"
	"io"
	"os"
	"strconv"
	"strings"
	"text/tabwriter"
	"time"
	"unicode"

	"golang.org/x/term"
)

// JSON prints a value with indentation.
func JSON(out io.Writer, value any) error {
	encoder := json.NewEncoder(out)
	encoder.SetIndent("", "  ")
	encoder.SetEscapeHTML(false)
	return encoder.Encode(value)
}

// Escape escapes unprintable characters, so that a user's text cannot control the terminal or break a line.
func Escape(text string) string {
	var out strings.Builder
	for _, r := range text {
		if unicode.IsPrint(r) {
			out.WriteRune(r)
		} else {
			out.WriteString(strings.Trim(strconv.QuoteRune(r), "'"))
		}
	}
	return out.String()
}

// Table prints rows in aligned columns. An empty cell is shown as a dash.
func Table(out io.Writer, rows [][]string) error {
	table := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	for _, row := range rows {
		cells := make([]string, len(row))
		for i, cell := range row {
			if cells[i] = Escape(cell); cell == "" {
				cells[i] = "-"
			}
		}
		// Only the last column is coloured, because colour codes would upset the alignment of any column after it.
		cells[len(cells)-1] = Colour(out, cells[len(cells)-1])
		fmt.Fprintln(table, strings.Join(cells, "\t"))
	}
	return table.Flush()
}

// colours maps words to the ANSI codes for red, yellow and green.
var colours = map[string]int{
	"problem": 31, "dead": 31, "broken": 31, "denied": 31, "failed": 31,
	"note": 33, "unknown": 33, "skipped": 33,
	"ok": 32, "alive": 32, "allowed": 32, "passed": 32,
}

// Colour colours a state or a level, but only for a terminal.
func Colour(out io.Writer, word string) string {
	if colours[word] == 0 || os.Getenv("NO_COLOR") != "" || !IsTerminal(out) {
		return word
	}
	return fmt.Sprintf("\x1b[%dm%s\x1b[0m", colours[word], word)
}

// ShortID abbreviates a long container ID as runtimes do.
func ShortID(id string) string {
	if len(id) >= 32 && strings.Trim(id, "0123456789abcdef") == "" {
		return id[:12]
	}
	return id
}

// Age says how long ago a time is, as kubectl does.
func Age(since time.Time) string {
	switch elapsed := max(time.Since(since), 0); {
	case since.IsZero():
		return ""
	case elapsed < 2*time.Minute:
		return fmt.Sprintf("%ds", int(elapsed.Seconds()))
	case elapsed < 2*time.Hour:
		return fmt.Sprintf("%dm", int(elapsed.Minutes()))
	case elapsed < 48*time.Hour:
		return fmt.Sprintf("%dh", int(elapsed.Hours()))
	default:
		return fmt.Sprintf("%dd", int(elapsed.Hours()/24))
	}
}

// Join lists values with commas.
func Join[T any](values []T) string {
	texts := make([]string, len(values))
	for i, value := range values {
		texts[i] = fmt.Sprint(value)
	}
	return strings.Join(texts, ",")
}

// IsTerminal reports whether a writer is a terminal that understands escape sequences.
func IsTerminal(out io.Writer) bool {
	file, isFile := out.(*os.File)
	return isFile && os.Getenv("TERM") != "dumb" && term.IsTerminal(int(file.Fd()))
}

// Count writes a number with its noun.
func Count[N int | uint64](n N, noun string) string {
	if n == 1 {
		return "1 " + noun
	}
	return fmt.Sprintf("%d %ss", n, noun)
}

// Error prints each line of an error after the program's name.
func Error(out io.Writer, program string, err error) {
	for line := range strings.SplitSeq(strings.TrimSpace(err.Error()), "\n") {
		if line = strings.TrimSpace(line); line != "" {
			fmt.Fprintln(out, program+":", Escape(line))
		}
	}
}

// ExitStatus is an error that only sets the exit code. A command returns it when it has already printed everything.
type ExitStatus int

func (s ExitStatus) Error() string { return fmt.Sprintf("exit status %d", int(s)) }
