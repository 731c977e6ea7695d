package cli

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/cleatnet/cleat/internal/engine/cniconf"
	"github.com/cleatnet/cleat/internal/frontend/plugin"
)

// explainBoolFlag replaces Go's parse error for a boolean flag with the values that the flag accepts.
func explainBoolFlag(_ *cobra.Command, err error) error {
	if cause, ok := errors.AsType[*strconv.NumError](err); ok && cause.Func == "ParseBool" {
		return fmt.Errorf("%swrite true or false", strings.TrimSuffix(err.Error(), cause.Error()))
	}
	return err
}

func binDirFlag(cmd *cobra.Command) *string {
	dir := cmd.Flags().String("bin-dir", cmp.Or(os.Getenv("CLEAT_BIN_DIR"), "/opt/cni/bin"), "the runtime's plugin `directory`")
	_ = cmd.MarkFlagDirname("bin-dir")
	return dir
}

func confDirFlag(cmd *cobra.Command) *string {
	dir := cmd.Flags().String("conf-dir", cmp.Or(os.Getenv("CLEAT_CONF_DIR"), "/etc/cni/net.d"),
		"the runtime's `directory` of networks")
	_ = cmd.MarkFlagDirname("conf-dir")
	return dir
}

func dryRunFlag(cmd *cobra.Command) *bool {
	return cmd.Flags().Bool("dry-run", false, "say what would be done, and change nothing")
}

func jsonFlag(cmd *cobra.Command) *bool { return cmd.Flags().Bool("json", false, "print JSON") }

// setupFlags returns a function that loads the host's configuration.
func setupFlags(cmd *cobra.Command) func() cniconf.Setup {
	confDir, binDir := confDirFlag(cmd), binDirFlag(cmd)
	return func() cniconf.Setup { return cniconf.Load(*confDir, *binDir, plugin.Examine) }
}
