package cli

import (
	"fmt"
	"io"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/cleatnet/cleat/internal/engine/migrate"
	"github.com/cleatnet/cleat/internal/frontend/display"
	"github.com/cleatnet/cleat/internal/frontend/ocicnitool"
	"github.com/cleatnet/cleat/internal/frontend/plugin"
	"github.com/cleatnet/cleat/internal/host/install"
	"github.com/cleatnet/cleat/internal/ledger"
)

// installedNames lists the names that the program is linked under.
func installedNames() []string { return append(plugin.Names(), ocicnitool.Name) }

// essential lists the plugins that an installation must include. If another program has one of these names, install
// fails unless --replace is given, because Cleat would only seem to be installed.
var essential = []string{"bandwidth", "bridge", "cleat", "firewall", "host-local", "loopback", ocicnitool.Name, "portmap", "tuning"}

func installCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "install",
		Short: "Install Cleat's plugins in a plugin directory, and start the agent",
		Long: `Copy this program into a plugin directory, and make a link to it for each plugin name. The directory is
created if it is missing. It is safe to install while containers are starting. Run it again to upgrade.

Under systemd it also enables and starts the agent, which puts back the rules that a firewall reload
removes. If the directory belongs to a Debian package, upgrades of that package leave Cleat in place.`,
		Example: "  cleat install --bin-dir /opt/cni/bin\n  cleat install --netavark-dir /usr/local/libexec/netavark",
		Args:    cobra.NoArgs,
	}
	dir := binDirFlag(cmd)
	replace := cmd.Flags().Bool("replace", false, "replace existing plugins, except Calico's, and keep them in .cleat-replaced")
	replaceCalico := cmd.Flags().Bool("replace-calico", false,
		"replace Calico's plugins, once calico-node has left this host; check the cluster first with cleatd --preflight")
	except := cmd.Flags().StringSlice("except", nil, "do not install the plugins with these `names`")
	withAgent := cmd.Flags().Bool("agent", true,
		"have systemd run cleatd --standalone; with --agent=false, only files are installed")
	driverDir := cmd.Flags().String("netavark-dir", "", "install only the driver for Podman 5, in this netavark plugin `directory`")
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
				return fmt.Errorf("--except: %.40q is not one that can be left out; the names are %s", name,
					strings.Join(installedNames(), ", "))
			}
		}
		if *replaceCalico {
			awaitCalicoNode(cmd.OutOrStdout())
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
			keptDir := filepath.Join(*dir, install.KeptDir)
			fmt.Fprintf(out, "Replaced, and kept in %s: %s\n", keptDir, strings.Join(outcome.Replaced, ", "))
		}
		if len(outcome.Left) > 0 {
			fmt.Fprintf(out, "Left as they were (see --replace and --replace-calico): %s\n", strings.Join(outcome.Left, ", "))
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

// awaitCalicoNode waits for calico-node to end. A node's label stops that pod and starts the installer at the same moment.
func awaitCalicoNode(out io.Writer) {
	for first := true; migrate.CalicoNodeRuns(); first = false {
		if first {
			fmt.Fprintln(out, "Waiting for calico-node to leave this host. Nothing is changed until it has.")
		}
		time.Sleep(200 * time.Millisecond)
	}
}

// startHealing starts the agent, and prints whether one is running. The plugins work without an agent, so failing to
// start it is not an error.
func startHealing(out io.Writer, binDir string) {
	// In Cleat's image, the DaemonSet runs the agent, so there is nothing to start.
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
		fmt.Fprintf(out, "HEALING IS OFF on this host: %s.\n", display.Escape(err.Error()))
		fmt.Fprintln(out, "After a firewall reload, ports stay closed until the next ADD or `cleat repair`.",
			"To have them restored at once, keep `cleatd --standalone` running.")
	}
}
