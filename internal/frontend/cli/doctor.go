package cli

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net/netip"
	"os"
	"os/signal"
	"path/filepath"
	"slices"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/base/release"
	"github.com/cleatnet/cleat/internal/engine/attach"
	"github.com/cleatnet/cleat/internal/frontend/display"
	"github.com/cleatnet/cleat/internal/frontend/doctor"
)

func doctorCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "doctor [--probe [--outside ADDRESS]] [--bundle [FILE]]",
		Short: "Find what is wrong with this host's container networking, and say how to fix it",
		Long: `Check the firewall, the kernel, the configuration, the address ranges, every attachment and its routes,
and anything that the reference plugins left behind. In a cluster, also ping the other nodes.
The doctor changes nothing, and exits with 1 if it finds a problem.

--probe also sends real packets to and from a container on each network, and says where they stop.
They go to its gateway, from the host to the container, to a published port, and to each --outside address.
No program in a container sees them, and nothing is left behind.

--bundle also writes an archive for a bug report. It contains addresses and pod names. It withholds
configuration values that Cleat's own plugins do not read, and third-party plugins' error messages.`,
		Example: "  cleat doctor\n  cleat doctor --probe --outside 192.0.2.80:443\n  cleat doctor --bundle report.tar.gz",
	}
	setup, asJSON := setupFlags(cmd), jsonFlag(cmd)
	bundle := cmd.Flags().String("bundle", "", "also write a report to this new `file`, or with - to stdout")
	cmd.Flag("bundle").NoOptDefVal = "cleat-report-DATE.tar.gz"
	probe := cmd.Flags().Bool("probe", false, "also send real packets to and from a container on each network")
	var outside addressList
	cmd.Flags().Var(&outside, "outside",
		"with --probe, ping this address from each container, or try TCP if it has a :PORT; repeatable")
	cmd.Args = func(cmd *cobra.Command, args []string) error {
		if len(outside) > 0 && !*probe {
			return errors.New("--outside needs --probe")
		} else if *bundle != cmd.Flag("bundle").NoOptDefVal {
			return cobra.NoArgs(cmd, args)
		}
		*bundle = append(args, time.Now().Format("cleat-report-20060102-150405.tar.gz"))[0]
		return cobra.MaximumNArgs(1)(cmd, args)
	}
	cmd.RunE = withEngine(func(cmd *cobra.Command, _ []string, engine *attach.Engine) (err error) {
		if os.Geteuid() != 0 {
			return fmt.Errorf("examine the host: %w", fs.ErrPermission)
		}
		engine.Ledger.ReadOnly = true
		loaded := setup()
		findings := doctor.Examine(engine, loaded, agentapi.ProbePeers)
		if *probe {
			// Signals are caught, so that none ends the process while the probe's container is attached.
			ctx, stop := signal.NotifyContext(context.Background(), unix.SIGINT, unix.SIGTERM, unix.SIGHUP, unix.SIGQUIT)
			findings = append(findings, doctor.ProbeNetworks(ctx, engine, loaded, outside)...)
			if ctx.Err() != nil {
				findings = append(findings, doctor.Finding{
					Level: doctor.Problem, Topic: "probe", Message: "the probe was interrupted before it finished", Fix: "run it again",
				})
			}
			stop()
		}
		out := cmd.OutOrStdout()
		if *bundle == "-" {
			out = cmd.ErrOrStderr()
		}
		if *asJSON {
			err = display.JSON(out, findings)
		} else {
			printFindings(out, findings)
		}
		if *bundle != "" {
			var archive bytes.Buffer
			if err := doctor.WriteBundle(&archive, engine, loaded, findings, release.Name()); err != nil {
				return fmt.Errorf("make the report: %w", err)
			} else if err := writeBundle(cmd, *bundle, archive.Bytes()); err != nil {
				return fmt.Errorf("write the report: %w", err)
			}
		}
		if err == nil && slices.ContainsFunc(findings, func(f doctor.Finding) bool { return f.Level == doctor.Problem }) {
			return display.ExitStatus(exitFailure)
		}
		return err
	})
	return cmd
}

// addressList is the value of --outside. An address with no port has the port 0.
type addressList []netip.AddrPort

func (*addressList) Type() string   { return "address" }
func (*addressList) String() string { return "" }

func (l *addressList) Set(text string) error {
	target, err := netip.ParseAddrPort(text)
	if addr, addrErr := netip.ParseAddr(text); addrErr == nil {
		target = netip.AddrPortFrom(addr, 0)
	} else if err != nil || target.Port() == 0 {
		return errors.New("write an address and not a name, like 192.0.2.80, 192.0.2.80:443 or [2001:db8::80]:443")
	}
	if !target.Addr().IsGlobalUnicast() || target.Addr().Zone() != "" {
		return errors.New("name another machine, and not a loopback, link-local or multicast address")
	}
	*l = append(*l, netip.AddrPortFrom(target.Addr().Unmap(), target.Port()))
	return nil
}

// writeBundle writes the archive to a new file, or to stdout if path is "-". It never overwrites a file or follows a
// symbolic link, because root often works in /tmp.
func writeBundle(cmd *cobra.Command, path string, data []byte) error {
	if path == "-" {
		_, err := cmd.OutOrStdout().Write(data)
		return err
	}
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	_, err = file.Write(data)
	if err = errors.Join(err, file.Close()); err != nil {
		_ = os.Remove(path)
		return err
	}
	if inImage {
		path = filepath.Join("/", path) + " on the node. --bundle - prints it instead."
	}
	fmt.Fprintln(cmd.ErrOrStderr(), "Wrote", path)
	return nil
}

func printFindings(out io.Writer, findings []doctor.Finding) {
	problems := 0
	for _, f := range findings {
		padding := len(doctor.Problem) - len(f.Level)
		fmt.Fprintf(out, "%s%*s  %-13s  %s\n", display.Colour(out, string(f.Level)), padding, "", f.Topic, display.Escape(f.Message))
		if f.Fix != "" {
			fmt.Fprintf(out, "%24sfix: %s\n", "", display.Escape(f.Fix))
		}
		if f.Level == doctor.Problem {
			problems++
		}
	}
	fmt.Fprintf(out, "\nProblems found: %d\n", problems)
}
