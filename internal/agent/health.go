package agent

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"net/url"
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
	status.Contact = a.contact()
	said := map[string]bool{}
	for _, j := range a.jobs {
		err := j.failure()
		if err == nil || errors.Is(err, errNotRun) && !j.gates {
			continue
		}
		trouble := j.name + ": " + err.Error()
		if j.gates {
			status.Unready = append(status.Unready, trouble)
		} else {
			status.Troubles = append(status.Troubles, trouble)
		}
		if said[err.Error()] || isConsequence(err, status.Contact) {
			status.Consequences = append(status.Consequences, trouble)
		}
		said[err.Error()] = true
	}
	if status.Overlay = a.network != nil; status.Overlay {
		status.NoSubnet = a.network.bereft.Load()
		if view := a.network.view.Load(); view != nil {
			status.Backend = backendOf(view.Self)
		}
	}
	return status
}

// isConsequence reports whether a job's error has its cause in another job, or in the loss of the API server.
func isConsequence(err error, contact *agentapi.Contact) bool {
	_, isBlocked := errors.AsType[blocked](err)
	_, unanswered := errors.AsType[*url.Error](err)
	return isBlocked || errors.Is(err, errNotRun) || unanswered && contact != nil && contact.Lost != ""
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
