package kubectl

import (
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	"sigs.k8s.io/yaml"

	"github.com/cleatnet/cleat/internal/frontend/display"
)

// outputValue is the flag --output.
type outputValue struct {
	value   *string
	formats []string
}

func (outputValue) Type() string     { return "format" }
func (o outputValue) String() string { return *o.value }

func (o outputValue) Set(text string) error {
	if *o.value = strings.ToLower(text); !slices.Contains(o.formats, *o.value) {
		return fmt.Errorf("write %s", strings.Join(o.formats, ", "))
	}
	return nil
}

// outputFlag gives a command the usual formats, and any more.
func (s *session) outputFlag(cmd *cobra.Command, more ...string) {
	formats := append([]string{"wide", "json", "yaml"}, more...)
	cmd.Flags().VarP(outputValue{&s.output, formats}, "output", "o", "the output's format: "+strings.Join(formats, ", "))
	_ = cmd.RegisterFlagCompletionFunc("output", cobra.FixedCompletions(formats, cobra.ShellCompDirectiveNoFileComp))
}

func (s *session) wide() bool { return s.output == "wide" }

// print writes a value as JSON or YAML if the user has asked for that, and otherwise calls text.
func (s *session) print(value any, text func() error) error {
	switch s.output {
	case "json":
		return display.JSON(s.out, value)
	case "yaml":
		encoded, err := yaml.Marshal(value)
		if err == nil {
			_, err = s.out.Write(encoded)
		}
		return err
	}
	return text()
}

// nodeList names some nodes. Unless the output is wide, it names only the first few.
func (s *session) nodeList(nodes []string) string {
	const shown = 6
	if len(nodes) <= shown+1 || s.wide() {
		return strings.Join(nodes, ", ")
	}
	return fmt.Sprintf("%s and %d more (-o wide names them)", strings.Join(nodes[:shown], ", "), len(nodes)-shown)
}

// failIf returns the exit status of a command that has printed what is wrong.
func failIf(wrong bool) error {
	if wrong {
		return display.ExitStatus(exitFailure)
	}
	return nil
}
