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

// OnStatus registers a function that fills in a feature's fields of the status. It is called often, and must not block.
func (a *Agent) OnStatus(fill func(*agentapi.Status)) { a.onStatus = append(a.onStatus, fill) }

// Status lists the jobs that fail, and says which of those failures only follow from another.
func (a *Agent) Status() (status agentapi.Status) {
	status.Contact = a.Contact()
	listed := map[string]bool{}
	for _, j := range a.jobs {
		err := j.Err()
		if err == nil || errors.Is(err, errNotRun) && !j.Required {
			continue
		}
		line := j.Name + ": " + err.Error()
		if j.Required {
			status.Unready = append(status.Unready, line)
		} else {
			status.Troubles = append(status.Troubles, line)
		}
		if listed[err.Error()] || isConsequence(err, status.Contact) {
			status.Consequences = append(status.Consequences, line)
		}
		listed[err.Error()] = true
	}
	for _, fill := range a.onStatus {
		fill(&status)
	}
	return status
}

// isConsequence reports whether a job's error has its cause in another job, or in the loss of the API server.
func isConsequence(err error, contact *agentapi.Contact) bool {
	_, isBlocked := errors.AsType[Blocked](err)
	_, unanswered := errors.AsType[*url.Error](err)
	return isBlocked || errors.Is(err, errNotRun) || unanswered && contact != nil && contact.Lost != ""
}

// updateReadiness publishes a change of readiness, and tells systemd when the node has become ready.
func (a *Agent) updateReadiness() {
	ready, wasReady := len(a.Status().Unready) == 0, a.Snapshot().Ready
	if ready == wasReady {
		return
	}
	// Two jobs can get here at once, and only the first is to log it.
	a.Publish(func(s *Snapshot) { wasReady, s.Ready = s.Ready, ready })
	if ready && !wasReady {
		slog.Info("ready")
		NotifySystemd()
	}
}

// NotifySystemd tells systemd, if that has started the process, that it is ready.
func NotifySystemd() {
	if _, err := daemon.SdNotify(false, daemon.SdNotifyReady); err != nil {
		slog.Warn("could not tell systemd", "error", err)
	}
}

// serveHealth starts to serve /healthz, /readyz and /metrics, unless no port is given.
func (a *Agent) serveHealth(ctx context.Context) error {
	if a.Options.healthPort == 0 {
		return nil
	}
	listener, err := net.Listen("tcp", net.JoinHostPort(a.Options.healthIP, strconv.Itoa(int(a.Options.healthPort))))
	if err != nil {
		return cluster.Errorf("--healthz-port", "%w", err)
	}
	paths := http.NewServeMux()
	paths.HandleFunc("/healthz", func(w http.ResponseWriter, _ *http.Request) { fmt.Fprintln(w, "cleatd is running") })
	paths.HandleFunc("/readyz", func(w http.ResponseWriter, _ *http.Request) {
		status, lines := a.Status(), []string{"cleatd is ready"}
		if len(status.Unready) > 0 {
			w.WriteHeader(http.StatusServiceUnavailable)
			lines = slices.Concat(status.Unready, status.Troubles)
		}
		// The node still serves its pods, so a lost API server alone does not make it unready.
		if status.Contact != nil && status.Contact.Lost != "" {
			lines = append(lines, status.Contact.String())
		}
		// Nor does a change of back end, which ends only after the rollout has passed every node.
		if change := status.BackendChange; change != nil {
			lines = slices.Concat(lines, []string{change.String()}, change.Obstacles)
		}
		fmt.Fprintln(w, strings.Join(lines, "\n"))
	})
	paths.Handle("/metrics", promhttp.HandlerFor(a.metrics.registry, promhttp.HandlerOpts{
		MaxRequestsInFlight: 2, ErrorHandling: promhttp.ContinueOnError, DisableCompression: true,
	}))
	server := &http.Server{Handler: paths, ReadTimeout: 10 * time.Second, WriteTimeout: 30 * time.Second, IdleTimeout: 2 * time.Minute}
	context.AfterFunc(ctx, func() { _ = server.Close() })
	go func() { a.stop(fmt.Errorf("serve the health endpoints: %w", server.Serve(listener))) }()
	return nil
}
