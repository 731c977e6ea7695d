// Package cli is the operator's commands.
package cli

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"runtime/debug"

	"github.com/spf13/cobra"

	"github.com/cleatnet/cleat/internal/attach"
	"github.com/cleatnet/cleat/internal/ledger"
)

// The exit codes.
const (
	exitFailure = 1
	exitUsage   = 2
)

// Release names this build.
func Release() string {
	if info, ok := debug.ReadBuildInfo(); ok {
		return info.Main.Version
	}
	return "(unknown)"
}

// Main runs the command in os.Args and returns the exit code.
func Main() int {
	root := &cobra.Command{
		Use:   "cleat",
		Short: "Container networking for Linux that leaves nothing behind",
		Long: `Cleat is container networking for Linux that leaves nothing behind.

Container runtimes run it as CNI plugins. These commands install it and show what it has done.`,
		Version:       Release(),
		SilenceErrors: true,
		SilenceUsage:  true,
	}
	// Whatever fails before a command starts is a mistake in its arguments.
	started := false
	root.PersistentPreRunE = func(cmd *cobra.Command, _ []string) error {
		err := errors.Join(cmd.ValidateRequiredFlags(), cmd.ValidateFlagGroups())
		started = err == nil
		return err
	}
	root.AddCommand(installCommand(), psCommand(), eventsCommand())

	cmd, err := root.ExecuteC()
	switch {
	case err == nil:
		return 0
	case !started:
		fmt.Fprintf(os.Stderr, "cleat: %v\nSee '%s --help'.\n", err, cmd.CommandPath())
		return exitUsage
	case errors.Is(err, fs.ErrPermission) && os.Geteuid() != 0:
		err = fmt.Errorf("%w; run this as root", err)
	}
	fmt.Fprintf(os.Stderr, "cleat: %v\n", err)
	return exitFailure
}

// withEngine gives a command the engine of the caller's namespace.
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
