package agent

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log/slog"
	"os"
	"os/signal"

	"golang.org/x/sys/unix"
	"k8s.io/klog/v2"

	"github.com/cleatnet/cleat/internal/base/release"
)

// Main runs the features until the process is told to end, and returns the exit code.
func Main(args []string, features ...Feature) int {
	a, err := New(args, os.Stdout, features...)
	switch {
	case errors.Is(err, flag.ErrHelp):
		return 0
	case err != nil:
		fmt.Fprintf(os.Stderr, "cleatd: %v\nSee 'cleatd --help'.\n", err)
		return 2
	case a.Options.version:
		fmt.Println("cleatd version", release.Name())
		return 0
	}
	level := slog.LevelInfo
	if a.Options.verbosity > 0 {
		level = slog.LevelDebug
	}
	slog.SetDefault(slog.New(slog.NewTextHandler(os.Stderr, &slog.HandlerOptions{Level: level})))
	klog.SetSlogLogger(slog.New(slog.NewTextHandler(os.Stderr, nil)))

	ctx, stop := UntilSignal()
	defer stop()
	if err := a.run(ctx); err != nil {
		fmt.Fprintf(os.Stderr, "cleatd: %v\n", err)
		return 1
	}
	return 0
}

// run runs the command that the flags name, or else the daemon.
func (a *Agent) run(ctx context.Context) error {
	for _, command := range a.flags.commands {
		if *command.given {
			return command.run(ctx)
		}
	}
	if os.Geteuid() != 0 {
		return errors.New("it changes the host's network, so it must run as root")
	}
	LimitMemory()
	if err := a.Serve(ctx); ctx.Err() == nil {
		return err
	}
	return nil // A signal is the daemon's normal end.
}

// UntilSignal returns a context that ends at SIGTERM or SIGINT. A second signal ends the process at once.
func UntilSignal() (context.Context, context.CancelFunc) {
	ctx, stop := signal.NotifyContext(context.Background(), unix.SIGTERM, unix.SIGINT)
	context.AfterFunc(ctx, stop)
	return ctx, stop
}
