package dhcplease

import (
	"cmp"
	"context"
	"errors"
	"flag"
	"fmt"
	"io/fs"
	"log/slog"
	"net"
	"os"
	"path/filepath"
	"strconv"
	"time"

	"github.com/coreos/go-systemd/v22/activation"
	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/agent"
	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/base/release"
	"github.com/cleatnet/cleat/internal/host/dhcp"
	"github.com/cleatnet/cleat/internal/ledger"
)

// DaemonMain is `dhcp daemon`: the renewer alone, with the reference daemon's flags. It returns the exit code.
func DaemonMain(args []string) int {
	r := newRenewer(ledger.FromEnvironment(), new(agent.EventLog), func() bool { return true })
	flags := flag.NewFlagSet("dhcp daemon", flag.ContinueOnError)
	pidfile := flags.String("pidfile", "", "an absolute `path` to write the process's ID to")
	socket := flags.String("socketpath", dhcp.DefaultSocket, "the `path` of the socket, unless systemd passes one")
	flags.StringVar(&r.hostPrefix, "hostprefix", "",
		"in a container, the `directory` below which the host's socket, namespaces and ledger are")
	flags.BoolVar(&r.Broadcast, "broadcast", false, "ask servers to broadcast their answers")
	flags.DurationVar(&r.Timeout, "timeout", r.Timeout, "how long one exchange waits for an answer")
	flags.DurationVar(&r.ResendMax, "resendmax", r.ResendMax, "the longest pause between exchanges")
	flags.DurationVar(&r.ResendTimeout, "resendtimeout", r.ResendTimeout, "how long an ADD tries")
	err := agent.ParseFlags(flags, args)
	switch {
	case errors.Is(err, flag.ErrHelp):
		flags.Usage()
		return 0
	case err != nil:
	case *pidfile != "" && !filepath.IsAbs(*pidfile):
		err = fmt.Errorf("-pidfile: %.80q is not an absolute path", *pidfile)
	case r.Timeout <= 0 || r.ResendMax <= 0 || r.ResendTimeout <= 0:
		err = errors.New("-timeout, -resendmax and -resendtimeout must be more than zero")
	}
	if err != nil {
		fmt.Fprintf(os.Stderr, "dhcp daemon: %v\nSee 'dhcp daemon -help'.\n", err)
		return 2
	}
	r.Timeout = min(r.Timeout, agentapi.MaxExchange)
	r.ledger.StateDir, r.ledger.RunDir = r.hostPrefix+r.ledger.StateDir, r.hostPrefix+r.ledger.RunDir

	slog.SetDefault(slog.New(slog.NewTextHandler(os.Stderr, nil)))
	ctx, stop := agent.UntilSignal()
	defer stop()
	agent.LimitMemory()
	if err := r.serve(ctx, r.hostPrefix+cmp.Or(*socket, dhcp.DefaultSocket), *pidfile); err != nil {
		fmt.Fprintf(os.Stderr, "dhcp daemon: %v\n", err)
		return 1
	}
	return 0
}

func (r *renewer) serve(ctx context.Context, socket, pidfile string) error {
	if os.Geteuid() != 0 {
		return errors.New("it enters containers' namespaces, so it must run as root")
	}
	listener, err := listenForPlugins(socket)
	if err != nil {
		return err
	}
	// This removes the socket, unless it is systemd's, which must be there to start the daemon again.
	defer listener.Close()
	if pidfile != "" {
		if err := os.WriteFile(pidfile, []byte(strconv.Itoa(os.Getpid())), 0o644); err != nil {
			return fmt.Errorf("-pidfile: %w", err)
		}
		defer os.Remove(pidfile)
	}
	go agent.ServeCalls(ctx, listener, r.answer)
	slog.Info("started", "version", release.Name(), "socket", listener.Addr())
	agent.NotifySystemd()
	r.run(ctx)
	return nil
}

func listenForPlugins(path string) (*net.UnixListener, error) {
	if passed := activation.Files(true); len(passed) > 0 {
		defer passed[0].Close()
		listener, _ := net.FileListener(passed[0])
		if local, ok := listener.(*net.UnixListener); ok && len(passed) == 1 {
			return local, nil
		}
		return nil, errors.New("systemd must pass one Unix socket; give cni-dhcp.socket a single ListenStream with a path")
	}
	if conn, err := net.DialTimeout("unix", path, time.Second); err == nil {
		_ = conn.Close()
		return nil, fmt.Errorf("another daemon listens on %s; stop it first", path)
	} else if info, _ := os.Lstat(path); errors.Is(err, unix.ECONNREFUSED) && info != nil && info.Mode().Type() == fs.ModeSocket {
		_ = os.Remove(path) // A daemon that was killed has left this socket.
	}
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return nil, fmt.Errorf("-socketpath: %w", err)
	}
	listener, err := net.ListenUnix("unix", &net.UnixAddr{Net: "unix", Name: path})
	if err != nil {
		return nil, fmt.Errorf("-socketpath: %w", err)
	}
	return listener, os.Chmod(path, 0o600)
}
