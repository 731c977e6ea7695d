package agent

import (
	"context"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/coreos/go-systemd/v22/daemon"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/cluster"
)

func (a *agent) status() (status agentapi.Status) {
	for _, j := range a.jobs {
		if trouble := *j.trouble.Load(); trouble != "" && j.gates {
			status.Unready = append(status.Unready, j.name+": "+trouble)
		} else if trouble != "" && trouble != notRun {
			status.Troubles = append(status.Troubles, j.name+": "+trouble)
		}
	}
	status.Contact = a.contact()
	if status.Overlay = a.network != nil; status.Overlay {
		if view := a.network.view.Load(); view != nil {
			status.Backend = backendOf(view.Self)
		}
	}
	return status
}

// noteReadiness tells systemd and the cluster when the node has become ready.
func (a *agent) noteReadiness() {
	ready := len(a.status().Unready) == 0
	if a.ready.Swap(ready) == ready || !ready {
		return
	}
	slog.Info("ready")
	if _, err := daemon.SdNotify(false, daemon.SdNotifyReady); err != nil {
		slog.Warn("could not tell systemd", "error", err)
	}
	if a.network != nil {
		a.network.membership.wake()
	}
}

func (a *agent) serveHealth(ctx context.Context) error {
	if a.healthPort == 0 {
		return nil
	}
	listener, err := net.Listen("tcp", net.JoinHostPort(a.healthIP, strconv.Itoa(int(a.healthPort))))
	if err != nil {
		return cluster.Errorf("--healthz-port", "%w", err)
	}
	paths := http.NewServeMux()
	paths.HandleFunc("/healthz", func(w http.ResponseWriter, _ *http.Request) { fmt.Fprintln(w, "cleatd is running") })
	paths.HandleFunc("/readyz", func(w http.ResponseWriter, _ *http.Request) {
		status, lines := a.status(), []string{"cleatd is ready"}
		if len(status.Unready) > 0 {
			w.WriteHeader(http.StatusServiceUnavailable)
			lines = slices.Concat(status.Unready, status.Troubles)
		}
		// The node still serves its pods, so this alone does not make it unready.
		if status.Contact != nil && status.Contact.Lost != "" {
			lines = append(lines, status.Contact.String())
		}
		fmt.Fprintln(w, strings.Join(lines, "\n"))
	})
	paths.Handle("/metrics", promhttp.HandlerFor(a.metrics.registry, promhttp.HandlerOpts{MaxRequestsInFlight: 2, ErrorHandling: promhttp.ContinueOnError, DisableCompression: true}))
	server := &http.Server{Handler: paths, ReadTimeout: 10 * time.Second, WriteTimeout: 30 * time.Second, IdleTimeout: 2 * time.Minute}
	context.AfterFunc(ctx, func() { _ = server.Close() })
	go func() { a.stop(fmt.Errorf("serve the health endpoints: %w", server.Serve(listener))) }()
	return nil
}
