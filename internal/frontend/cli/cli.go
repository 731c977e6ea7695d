// Package cli is the operator's commands.
package cli

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"strings"

	"github.com/spf13/cobra"

	"github.com/cleatnet/cleat/internal/agentapi/query"
	"github.com/cleatnet/cleat/internal/base/program"
	"github.com/cleatnet/cleat/internal/base/release"
	"github.com/cleatnet/cleat/internal/engine/attach"
	"github.com/cleatnet/cleat/internal/frontend/display"
	"github.com/cleatnet/cleat/internal/ledger"
)

// The exit codes.
const (
	exitFailure = 1
	exitUsage   = 2
)

// Command returns the tree of commands. The manual pages are generated from it too.
func Command() *cobra.Command {
	root := &cobra.Command{
		Use:   "cleat",
		Short: "Container networking for Linux that leaves nothing behind",
		Long: `Cleat is container networking for Linux that leaves nothing behind.

Container runtimes run it as CNI plugins. These commands show what it has done, find and repair
problems, and install it. The exit status is 0 on success, 1 if a command fails or finds a problem,
and 2 for a mistake in the arguments.`,
		Version:       release.Name(),
		SilenceErrors: true,
		SilenceUsage:  true,
	}
	root.SetFlagErrorFunc(explainBoolFlag)
	root.AddCommand(psCommand(), inspectCommand(), eventsCommand(), peersCommand(), explainCommand(), dropsCommand(), flowsCommand(),
		doctorCommand(), gcCommand(), reaperCommand(), repairCommand(), runCommand(), installCommand(), uninstallCommand(),
		queryCommand(), testPodCommand())

	// By default, cobra answers an unknown shell name with its help and a successful exit.
	root.InitDefaultCompletionCmd()
	if completion, _, err := root.Find([]string{"completion"}); err == nil {
		completion.RunE = func(cmd *cobra.Command, _ []string) error { return cmd.Help() }
	}
	return root
}

// Main runs the command in os.Args and returns the exit code.
func Main() int {
	root := Command()
	// Any error that comes before a command has started is a mistake in its arguments.
	started := false
	root.PersistentPreRunE = func(cmd *cobra.Command, _ []string) error {
		err := errors.Join(cmd.ValidateRequiredFlags(), cmd.ValidateFlagGroups())
		if started = err == nil; !started {
			return err
		}
		return enterHost(cmd)
	}
	cmd, err := root.ExecuteC()
	if status, ok := errors.AsType[display.ExitStatus](err); ok || err == nil {
		return int(status)
	}
	if report(os.Stderr, err); !started {
		fmt.Fprintf(os.Stderr, "See '%s --help'.\n", cmd.CommandPath())
		return exitUsage
	}
	return exitFailure
}

// hostRootVariable names the environment variable that says where a container has mounted the host's root directory.
// Cleat's image sets it.
const hostRootVariable = "CLEAT_HOST_ROOT"

// inImage reports that this program runs in Cleat's image. It is set at start, because enterHost removes the variable
// so that child processes do not see it.
var inImage = os.Getenv(hostRootVariable) != ""

// enterHost switches to the host's root directory if the command runs in a container. Otherwise the command would
// mistake the container's empty directories for the host's.
func enterHost(cmd *cobra.Command) error {
	root := os.Getenv(hostRootVariable)
	if root == "" || cmd.Name() == "help" || cmd.Name() == query.TestPodCommand || strings.HasPrefix(cmd.CommandPath(), "cleat completion") {
		return nil
	}
	err := program.EnterHost(root)
	if errors.Is(err, program.ErrNoHostRoot) && cmd.Name() == "install" {
		return nil // An installer mounts only the plugin directory.
	} else if err != nil {
		return fmt.Errorf("%s: %w", hostRootVariable, err)
	}
	return os.Unsetenv(hostRootVariable)
}

func report(out io.Writer, err error) {
	if errors.Is(err, fs.ErrPermission) && os.Geteuid() != 0 {
		err = fmt.Errorf("%w; run this as root", err)
	}
	display.Error(out, "cleat", err)
}

// withEngine opens an engine for the caller's network namespace, passes it to run, and closes it afterwards.
func withEngine(run func(cmd *cobra.Command, args []string, engine *attach.Engine) error) func(*cobra.Command, []string) error {
	return func(cmd *cobra.Command, args []string) error {
		engine, err := attach.New(ledger.FromEnvironment(), cmd.CommandPath())
		if err != nil {
			return err
		}
		defer engine.Close()
		return run(cmd, args, engine)
	}
}
