// Package ocicnitool is the command that drives the ocicni library by hand.
package ocicnitool

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log"
	"log/slog"
	"os"
	"os/signal"
	"slices"
	"strings"
	"syscall"

	types100 "github.com/containernetworking/cni/pkg/types/100"

	"github.com/cleatnet/cleat/ocicni"
)

// Name is the program name under which cleat acts as this tool.
const Name = "ocicnitool"

const usage = `Attach a network namespace to CNI networks as a pod, check it, or detach it.

Usage:
  ocicnitool [-networks a,b] add    POD_NAMESPACE POD_NAME POD_ID NETNS
  ocicnitool [-networks a,b] status POD_NAMESPACE POD_NAME POD_ID NETNS
  ocicnitool [-networks a,b] del    POD_NAMESPACE POD_NAME POD_ID NETNS

NETNS is a path such as /var/run/netns/test0. For del it may be "".
Without -networks, add takes the first network in CONF_PATH, and del takes all of the pod's networks.

Environment:
  CONF_PATH  the configuration directory (default ` + ocicni.DefaultConfDir + `)
  BIN_PATH   the plugin directory (default ` + ocicni.DefaultBinDir + `)
`

// Main runs the command with the arguments after its name, and returns the exit code.
func Main(args []string) int {
	flags := flag.NewFlagSet(Name, flag.ContinueOnError)
	flags.Usage = func() { fmt.Fprint(os.Stderr, usage) }
	networks := flags.String("networks", "", "")
	if err := flags.Parse(args); errors.Is(err, flag.ErrHelp) {
		return 0
	} else if err != nil {
		return 2
	}
	args = flags.Args()
	if len(args) < 5 || !slices.Contains([]string{"add", "status", "del"}, args[0]) {
		flags.Usage()
		return 2
	}
	pod := ocicni.PodNetwork{Namespace: args[1], Name: args[2], ID: args[3], NetNS: args[4]}
	for name := range strings.SplitSeq(*networks, ",") {
		if name != "" {
			pod.Networks = append(pod.Networks, ocicni.NetAttachment{Name: name})
		}
	}

	log.SetFlags(0)
	slog.SetLogLoggerLevel(slog.LevelWarn)
	if err := run(args[0], pod); err != nil {
		fmt.Fprintf(os.Stderr, "%s: %v\n", Name, err)
		return 1
	}
	return 0
}

func run(verb string, pod ocicni.PodNetwork) error {
	plugin, err := ocicni.InitCNINoInotify("", os.Getenv("CONF_PATH"), "", os.Getenv("BIN_PATH"))
	if err != nil {
		return err
	}
	// Plugins have their own process group, so an interrupt must be passed on to them.
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	var results []ocicni.NetResult
	switch verb {
	case "add":
		results, err = plugin.SetUpPodWithContext(ctx, pod)
	case "status":
		results, err = plugin.GetPodNetworkStatusWithContext(ctx, pod)
	default:
		err = plugin.TearDownPodWithContext(ctx, pod)
	}
	for _, result := range results {
		err = errors.Join(err, printAddresses(result))
	}
	return err
}

func printAddresses(attached ocicni.NetResult) error {
	result, err := types100.NewResultFromResult(attached.Result)
	if err != nil {
		return fmt.Errorf("read the result of network %q: %w", attached.Name, err)
	}
	for _, ip := range result.IPs {
		line := "IP: " + ip.Address.String()
		if i := ip.Interface; i != nil && *i >= 0 && *i < len(result.Interfaces) && result.Interfaces[*i].Sandbox != "" {
			line += fmt.Sprintf(" (%s %s)", result.Interfaces[*i].Name, result.Interfaces[*i].Mac)
		}
		fmt.Println(line)
	}
	return nil
}
