package cli

import (
	"fmt"
	"path/filepath"
	"strings"

	"github.com/spf13/cobra"

	"github.com/cleatnet/cleat/internal/install"
	"github.com/cleatnet/cleat/internal/ocicnitool"
	"github.com/cleatnet/cleat/internal/plugin"
)

func binDirFlag(cmd *cobra.Command) *string {
	dir := cmd.Flags().String("bin-dir", "/opt/cni/bin", "the runtime's plugin `directory`")
	_ = cmd.MarkFlagDirname("bin-dir")
	return dir
}

func confDirFlag(cmd *cobra.Command) *string {
	dir := cmd.Flags().String("conf-dir", "/etc/cni/net.d", "the runtime's `directory` of networks")
	_ = cmd.MarkFlagDirname("conf-dir")
	return dir
}

func dryRunFlag(cmd *cobra.Command) *bool {
	return cmd.Flags().Bool("dry-run", false, "say what would be done, and change nothing")
}

// installedNames lists the names that the program is linked under.
func installedNames() []string { return append(plugin.Names(), ocicnitool.Name) }

func installCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "install",
		Short: "Put Cleat and every plugin name into a plugin directory",
		Long: `Put this program into a plugin directory, which is made if missing, with a link for each plugin name.

Containers may be starting meanwhile. Run it again to upgrade.`,
		Example: "  cleat install --bin-dir /opt/cni/bin",
		Args:    cobra.NoArgs,
	}
	dir := binDirFlag(cmd)
	replace := cmd.Flags().Bool("replace", false, "take the place of another maker's plugins, and keep them")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		replaced, err := install.Install(*dir, installedNames(), *replace)
		if err != nil {
			return err
		}
		out := cmd.OutOrStdout()
		fmt.Fprintf(out, "Installed in %s: %s\n", *dir, strings.Join(installedNames(), ", "))
		if len(replaced) > 0 {
			fmt.Fprintf(out, "Replaced, and kept in %s: %s\n", filepath.Join(*dir, install.KeptDir), strings.Join(replaced, ", "))
		}
		return nil
	}
	return cmd
}
