package cli

import (
	"fmt"
	"io"
	"path/filepath"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/cleatnet/cleat/internal/frontend/ocicnitool"
	"github.com/cleatnet/cleat/internal/frontend/plugin"
	"github.com/cleatnet/cleat/internal/host/install"
	"github.com/cleatnet/cleat/internal/ledger"
)

// installedNames lists the names that the program is linked under.
func installedNames() []string { return append(plugin.Names(), ocicnitool.Name) }

// essential are the names without which an installation would only seem to be one.
var essential = []string{"bandwidth", "bridge", "cleat", "firewall", "host-local", "loopback", ocicnitool.Name, "portmap", "tuning"}

func installCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "install",
		Short: "Put Cleat and every plugin name into a plugin directory",
		Long: `Put this program into a plugin directory, which is made if missing, with a link for each plugin name.

Containers may be starting meanwhile. Run it again to upgrade.

Under systemd it also enables and starts the agent, which puts back the rules that a firewall reload
removes. In a directory that belongs to a Debian package, that package's upgrades leave Cleat in place.`,
		Example: "  cleat install --bin-dir /opt/cni/bin\n  cleat install --netavark-dir /usr/local/libexec/netavark",
		Args:    cobra.NoArgs,
	}
	dir := binDirFlag(cmd)
	replace := cmd.Flags().Bool("replace", false, "take the place of another maker's plugins, but for Calico's, and keep them")
	replaceCalico := cmd.Flags().Bool("replace-calico", false, "take the place of Calico's too; check first with cleatd --preflight")
	except := cmd.Flags().StringSlice("except", nil, "leave out these `names`")
	withAgent := cmd.Flags().Bool("agent", true, "have systemd run cleatd --standalone; with --agent=false, only files are installed")
	driverDir := cmd.Flags().String("netavark-dir", "", "install the driver for Podman 5, and no plugins, in this `directory` of netavark's plugins")
	_ = cmd.MarkFlagDirname("netavark-dir")
	for _, other := range []string{"bin-dir", "replace", "replace-calico", "except"} {
		cmd.MarkFlagsMutuallyExclusive("netavark-dir", other)
	}
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		if cmd.Flags().Changed("netavark-dir") {
			if err := install.Driver(*driverDir); err != nil {
				return err
			}
			fmt.Fprintf(cmd.OutOrStdout(), "Installed in %s: the driver for `podman network create -d cleat`\n", *driverDir)
			if *withAgent {
				startHealing(cmd.OutOrStdout(), "")
			}
			return nil
		}
		for _, name := range *except {
			if name == "cleat" || !slices.Contains(installedNames(), name) {
				return fmt.Errorf("--except: %.40q is not one that can be left out; the names are %s", name, strings.Join(installedNames(), ", "))
			}
		}
		names := slices.DeleteFunc(installedNames(), func(name string) bool { return slices.Contains(*except, name) })
		outcome, err := install.Install(*dir, names, func(name string) install.ConflictPolicy {
			switch calico := strings.HasPrefix(name, "calico"); {
			case calico && *replaceCalico, !calico && *replace:
				return install.Replace
			case slices.Contains(essential, name):
				return install.Refuse
			}
			return install.Leave
		})
		if err != nil {
			return err
		}
		out := cmd.OutOrStdout()
		names = slices.DeleteFunc(names, func(name string) bool { return slices.Contains(outcome.Left, name) })
		fmt.Fprintf(out, "Installed in %s: %s\n", *dir, strings.Join(names, ", "))
		if len(outcome.Replaced) > 0 {
			fmt.Fprintf(out, "Replaced, and kept in %s: %s\n", filepath.Join(*dir, install.KeptDir), strings.Join(outcome.Replaced, ", "))
		}
		if len(outcome.Left) > 0 {
			fmt.Fprintf(out, "Left to their makers (see --replace and --replace-calico): %s\n", strings.Join(outcome.Left, ", "))
		}
		if diverted, err := install.Divert(*dir); err != nil {
			return err
		} else if diverted {
			fmt.Fprintf(out, "Diverted with dpkg-divert: upgrades of the package that has %s go to %s\n", *dir, install.KeptDir)
		}
		if *withAgent {
			startHealing(out, *dir)
		}
		return nil
	}
	return cmd
}

// startHealing says what heals this host. The plugins work without an agent, so its absence is no failure.
func startHealing(out io.Writer, binDir string) {
	// The image's installer runs before the DaemonSet's agent, and its other commands beside it.
	if inImage {
		return
	}
	hostLedger := ledger.FromEnvironment()
	switch err := install.StartAgent(binDir, hostLedger.AgentHolds(ledger.StandaloneAgent)); {
	case err == nil:
		fmt.Fprintf(out, "Healing is on: %s is running.\n", install.Unit)
	case agentAnswers(hostLedger):
		fmt.Fprintln(out, "Healing is on: a cleatd is running. Restart it if you have upgraded it.")
	default:
		fmt.Fprintf(out, "NOTHING HEALS on this host: %s.\nAfter a firewall reload, ports stay closed until the next ADD or `cleat repair`. To heal at once, keep `cleatd --standalone` running.\n", escapeControls(err.Error()))
	}
}
