package cli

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

	"golang.org/x/sys/unix"
)

func printJSON(out io.Writer, value any) error {
	encoder := json.NewEncoder(out)
	encoder.SetIndent("", "  ")
	encoder.SetEscapeHTML(false)
	return encoder.Encode(value)
}

// escapeControls escapes unprintable characters, so that a user's text cannot control the terminal or break a line.
func escapeControls(text string) string {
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

// printTable prints rows in aligned columns. An empty cell is shown as a dash.
func printTable(out io.Writer, rows [][]string) error {
	table := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	for _, row := range rows {
		cells := make([]string, len(row))
		for i, cell := range row {
			if cells[i] = escapeControls(cell); cell == "" {
				cells[i] = "-"
			}
		}
		// Only the last column is coloured, because colour codes would upset the alignment of any column after it.
		cells[len(cells)-1] = colourize(out, cells[len(cells)-1])
		fmt.Fprintln(table, strings.Join(cells, "\t"))
	}
	return table.Flush()
}

// colours maps words to the ANSI codes for red, yellow and green.
var colours = map[string]int{
	"problem": 31, "dead": 31, "broken": 31, "denied": 31,
	"note": 33, "unknown": 33,
	"ok": 32, "alive": 32, "allowed": 32,
}

// colourize colours a state or a level, but only for a terminal.
func colourize(out io.Writer, word string) string {
	file, isFile := out.(*os.File)
	if !isFile || colours[word] == 0 || os.Getenv("NO_COLOR") != "" || os.Getenv("TERM") == "dumb" {
		return word
	} else if _, err := unix.IoctlGetTermios(int(file.Fd()), unix.TCGETS); err != nil {
		return word
	}
	return fmt.Sprintf("\x1b[%dm%s\x1b[0m", colours[word], word)
}

// shortID abbreviates a long container ID as runtimes do.
func shortID(id string) string {
	if len(id) >= 32 && strings.Trim(id, "0123456789abcdef") == "" {
		return id[:12]
	}
	return id
}

func age(since time.Time) string {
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

func joinAll[T any](values []T) string {
	texts := make([]string, len(values))
	for i, value := range values {
		texts[i] = fmt.Sprint(value)
	}
	return strings.Join(texts, ",")
}
