// Man writes the manual pages of both programs from their help, so that the two never differ.
// SOURCE_DATE_EPOCH sets the pages' date.
//
//	man bin/cleatd DIRECTORY
package main

import (
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/cobra/doc"

	"github.com/cleatnet/cleat/internal/base/release"
	"github.com/cleatnet/cleat/internal/frontend/cli"
)

func main() {
	if len(os.Args) != 3 {
		fmt.Fprintln(os.Stderr, "usage: man CLEATD DIRECTORY")
		os.Exit(2)
	}
	if err := write(os.Args[1], os.Args[2]); err != nil {
		fmt.Fprintln(os.Stderr, "man:", err)
		os.Exit(1)
	}
}

func write(cleatd, dir string) error {
	agent, err := agentCommand(cleatd)
	if err != nil {
		return err
	}
	for _, root := range []*cobra.Command{cli.Command(), agent} {
		root.DisableAutoGenTag = true
		root.InitDefaultVersionFlag()
		if err := doc.GenManTree(root, &doc.GenManHeader{Section: "8", Source: "Cleat " + release.Version, Manual: "Cleat"}, dir); err != nil {
			return fmt.Errorf("write the pages of %s: %w", root.Name(), err)
		}
	}
	return nil
}

// flagHelp matches what package flag prints for one flag: its name, its kind of value, and its meaning.
var flagHelp = regexp.MustCompile(`(?m)^  -(\S+)(.*?)(?:\n    )?\t(.*)$`)

// agentCommand describes cleatd, which takes flanneld's flags and so has no tree of commands.
func agentCommand(cleatd string) (*cobra.Command, error) {
	help, err := exec.Command(cleatd, "--help").Output()
	if err != nil {
		return nil, fmt.Errorf("run %s --help: %w", cleatd, err)
	}
	about, flags, found := strings.Cut(string(help), "\nFlags:\n")
	if !found {
		return nil, fmt.Errorf("%s --help lists no flags", cleatd)
	}
	// Markdown needs a blank line and four spaces before an example.
	about = strings.ReplaceAll(strings.Replace(about, "Usage:\n", "\n", 1), "\n  ", "\n    ")
	flags = flagHelp.ReplaceAllString(flags, "**--$1**$2\n\t$3\n")
	return &cobra.Command{Use: "cleatd", Short: "Cleat's node agent", Long: about + "\n" + flags, Run: func(*cobra.Command, []string) {}}, nil
}
