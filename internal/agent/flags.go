package agent

import (
	"cmp"
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"net/netip"
	"os"
	"strings"
	"time"

	"github.com/cleatnet/cleat/internal/cluster"
	"github.com/cleatnet/cleat/internal/ledger"
)

const usage = `cleatd is Cleat's node agent. It joins this host to a pod network that is kept in etcd or
Kubernetes, in the place of flanneld or calico-node, and reaps and heals whatever Cleat's plugins have made.

Usage:
  cleatd --kube-subnet-mgr --ip-masq [flags]
  cleatd --etcd-endpoints=URL --ip-masq [flags]
  cleatd --calico [flags]
  cleatd --standalone [flags]

A flag takes one dash or two. FLANNELD_IP_MASQ=true and the like set those that are not given.

Flags:
`

// Flags is the command line. Each flag that a feature declares can also be set by a FLANNELD_ variable.
type Flags struct {
	*flag.FlagSet
	// Options has the shared flags, whose values are set by the time that a check or a command runs.
	Options *Options

	checks   []func() error
	loads    []func(*Agent) error
	commands []command
}

type command struct {
	given *bool
	run   func(context.Context) error
}

// Check registers a test of the parsed values. Its error is reported as one of usage.
func (f *Flags) Check(check func() error) { f.checks = append(f.checks, check) }

// OnLoad registers a step that runs before any feature's Setup, and before the agent changes its root to the host's.
// It is the place to read a file of the agent's own container.
func (f *Flags) OnLoad(load func(*Agent) error) { f.loads = append(f.loads, load) }

// Command declares a switch that makes cleatd call run and exit, in place of starting the daemon.
func (f *Flags) Command(name, usage string, run func(context.Context) error) {
	f.commands = append(f.commands, command{f.Bool(name, false, usage), run})
}

// New parses and checks the flags of the runner and the features. It returns flag.ErrHelp after it has printed the help.
func New(args []string, help io.Writer, features ...Feature) (*Agent, error) {
	flags := &Flags{FlagSet: flag.NewFlagSet("cleatd", flag.ContinueOnError), Options: new(Options)}
	flags.Options.declare(flags)
	for _, feature := range features {
		feature.Flags(flags)
	}
	err := ParseFlags(flags.FlagSet, args)
	if errors.Is(err, flag.ErrHelp) {
		fmt.Fprint(help, usage)
		flags.SetOutput(help)
		flags.PrintDefaults()
	}
	if err != nil {
		return nil, err
	} else if err := fromEnvironment(flags.FlagSet); err != nil {
		return nil, err
	}
	for _, check := range flags.checks {
		if err := check(); err != nil {
			return nil, err
		}
	}
	return &Agent{Options: flags.Options, Ledger: ledger.FromEnvironment(), features: features, flags: flags}, nil
}

// ParseFlags is flags.Parse with errors that say what a flag takes. It prints nothing, and refuses arguments that are not flags.
func ParseFlags(flags *flag.FlagSet, args []string) error {
	// A second set does the parsing. Wrapping the values of the first would change its help, which depends on their types.
	parser := flag.NewFlagSet(flags.Name(), flag.ContinueOnError)
	parser.SetOutput(io.Discard)
	var refusal error
	flags.VisitAll(func(f *flag.Flag) {
		declare := parser.Func
		if isSwitch(f) {
			declare = parser.BoolFunc
		}
		declare(f.Name, "", func(text string) error {
			refusal = setFlag(flags, f, text)
			return refusal
		})
	})
	switch err := parser.Parse(args); {
	case refusal != nil:
		return refusal
	case err == nil && parser.NArg() > 0:
		return fmt.Errorf("%.80q is not a flag; write a switch's value as --name=false", parser.Arg(0))
	default:
		return err
	}
}

func isSwitch(f *flag.Flag) bool {
	value, ok := f.Value.(interface{ IsBoolFlag() bool })
	return ok && value.IsBoolFlag()
}

// setFlag's error says what the flag takes, where the standard library would say "parse error".
func setFlag(flags *flag.FlagSet, f *flag.Flag, text string) error {
	err := flags.Set(f.Name, text)
	if err == nil {
		return nil
	} else if form := formOf(f); form != "" {
		err = errors.New("write " + form)
	}
	return fmt.Errorf("%.80q is no value for --%s: %w", text, f.Name, err)
}

// formOf describes the values that a flag takes. It returns "" for a flag whose own error says that.
func formOf(f *flag.Flag) string {
	if isSwitch(f) {
		return "true or false"
	} else if value, ok := f.Value.(flag.Getter); ok {
		switch value.Get().(type) {
		case time.Duration:
			return "a duration with its unit, such as 60s, 5m or 24h"
		case int:
			return "a whole number"
		case uint:
			return "a whole number that is not negative"
		case *netip.Addr:
			return "an IP address, with no prefix length"
		}
	}
	return ""
}

// fromEnvironment sets the flags that the command line has not.
func fromEnvironment(flags *flag.FlagSet) (err error) {
	// Units and images often set FLANNELD_VERSION to a release's number.
	given := map[string]bool{"version": true}
	flags.Visit(func(f *flag.Flag) { given[f.Name] = true })
	flags.VisitAll(func(f *flag.Flag) {
		name := "FLANNELD_" + strings.ToUpper(strings.ReplaceAll(f.Name, "-", "_"))
		if value := strings.TrimSuffix(os.Getenv(name), "\r"); value != "" && !given[f.Name] {
			if setErr := setFlag(flags, f, value); setErr != nil {
				err = cmp.Or(err, cluster.Errorf(name, "%w", setErr))
			}
		}
	})
	return err
}

// Within fails unless a flag's value is in a range.
func Within[T cmp.Ordered](name string, value, least, most T) error {
	if value < least || value > most {
		return cluster.Errorf(name, "%v is not between %v and %v", value, least, most)
	}
	return nil
}

// ReadFile reads the file that a flag names, up to a limit of size, and gives it to parse.
func ReadFile(flag, path string, parse func([]byte) error) error {
	file, err := os.Open(path)
	if err != nil {
		return cluster.Errorf(flag, "%w", err)
	}
	defer file.Close()
	data, err := io.ReadAll(io.LimitReader(file, cluster.MaxConfigBytes+1))
	if len(data) > cluster.MaxConfigBytes {
		err = fmt.Errorf("the configuration is larger than the limit of %d KiB", cluster.MaxConfigBytes>>10)
	} else if err == nil {
		err = parse(data)
	}
	if err != nil {
		return fmt.Errorf("%s: %w", path, err)
	}
	return nil
}
