// Package kubectl is the commands of `kubectl cleat`. It builds on any system.
//
// It reaches a node only by running `/cleat query` in the agent's pod, through the API server. So the user's RBAC decides, and
// the nodes open no port for it.
package kubectl

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/go-logr/logr"
	"github.com/spf13/cobra"
	"k8s.io/cli-runtime/pkg/genericclioptions"
	"k8s.io/klog/v2"

	"github.com/cleatnet/cleat/internal/base/release"
	"github.com/cleatnet/cleat/internal/frontend/display"
)

const (
	program = "kubectl cleat"
	// completerName is the program that kubectl runs to complete this plugin's arguments.
	completerName = "kubectl_complete-cleat"
)

// The exit codes.
const (
	exitFailure     = 1
	exitUsage       = 2
	exitInterrupted = 130
)

// session is what all commands share: the flags, the streams and the connection.
type session struct {
	flags          *genericclioptions.ConfigFlags
	agentNamespace string
	nodes          []string
	nodeSelector   string
	allNamespaces  bool
	output         string

	out, errOut io.Writer
	// mustCleanUp is locked while an exit would leave something behind.
	mustCleanUp sync.Mutex
	*api
}

func newCommand(s *session) *cobra.Command {
	root := &cobra.Command{
		Use:         "kubectl-cleat",
		Annotations: map[string]string{cobra.CommandDisplayNameAnnotation: program},
		Short:       "Look at a cluster's network, and test it",
		Long: `Look at the network of a cluster that runs Cleat, and test it.

The commands ask the nodes' agents through the API server. The exit status is 0 on success, 1 if a command
fails, finds a problem or gets no answer from some node, and 2 for a mistake in the arguments.`,
		Version:       release.Name(),
		SilenceErrors: true,
		SilenceUsage:  true,
	}
	flags := root.PersistentFlags()
	s.flags.AddFlags(flags)
	flags.StringVar(&s.agentNamespace, "agent-namespace", "", "the `namespace` of Cleat's agents (default: kube-system, or the only one that has any)")
	flags.StringSliceVar(&s.nodes, "node", nil, "ask only this `node`; may repeat")
	flags.StringVar(&s.nodeSelector, "node-selector", "", "ask only the nodes that match this label `selector`")
	s.completeFlags(root)
	root.AddCommand(s.statusCommand(), s.psCommand(), s.inspectCommand(), s.eventsCommand(), s.doctorCommand(), s.explainCommand(),
		s.testCommand(), s.flowsCommand(), s.suggestCommand(), s.bundleCommand())
	return root
}

// Main runs a command line, and returns the exit code.
func Main(args []string) int {
	// The libraries log what they also return.
	klog.SetLogger(logr.Discard())
	s := &session{flags: genericclioptions.NewConfigFlags(true), out: os.Stdout, errOut: os.Stderr}
	root := newCommand(s)
	if root.SetArgs(args[1:]); strings.HasPrefix(filepath.Base(args[0]), completerName) {
		root.SetArgs(append([]string{cobra.ShellCompRequestCmd}, args[1:]...))
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM, syscall.SIGHUP)
	defer stop()
	// No context ends a read from a terminal or a write to a full pipe.
	defer context.AfterFunc(ctx, func() {
		time.Sleep(time.Second)
		s.mustCleanUp.Lock()
		os.Exit(exitInterrupted)
	})()
	// Any error that comes before a command has started is a mistake in its arguments.
	started := false
	root.PersistentPreRunE = func(cmd *cobra.Command, _ []string) error {
		if started = true; cmd.Parent() != root || cmd.Name() == "help" || cmd.Hidden {
			return nil
		}
		return s.connect()
	}
	cmd, err := root.ExecuteContextC(ctx)
	if status, ok := errors.AsType[display.ExitStatus](err); ok || err == nil {
		return int(status)
	} else if ctx.Err() != nil {
		return exitInterrupted
	}
	if display.Error(s.errOut, program, err); !started {
		fmt.Fprintf(s.errOut, "See '%s --help'.\n", cmd.CommandPath())
		return exitUsage
	}
	return exitFailure
}

// deferExit keeps an interrupt or a closed pipe from ending the program until done is called.
func (s *session) deferExit() (done func()) {
	s.mustCleanUp.Lock()
	pipes := make(chan os.Signal, 1)
	signal.Notify(pipes, syscall.SIGPIPE)
	return func() {
		signal.Stop(pipes)
		s.mustCleanUp.Unlock()
	}
}

// namespace returns the one of --namespace or of the kubeconfig's context.
func (s *session) namespace() string {
	namespace, _, _ := s.flags.ToRawKubeConfigLoader().Namespace() // Connecting reports a bad kubeconfig.
	return namespace
}

// scope is namespace, or empty with --all-namespaces.
func (s *session) scope() string {
	if s.allNamespaces {
		return ""
	}
	return s.namespace()
}

func (s *session) allNamespacesFlag(cmd *cobra.Command) {
	cmd.Flags().BoolVarP(&s.allNamespaces, "all-namespaces", "A", false, "show all namespaces")
}

// notef tells the user something that is not a part of the output.
func (s *session) notef(format string, args ...any) {
	fmt.Fprintln(s.errOut, display.Escape(fmt.Sprintf(format, args...)))
}
