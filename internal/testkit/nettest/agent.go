package nettest

import (
	"net/http"
	"strconv"
	"strings"
	"time"
)

// AgentProgram is cleatd, once MainWithAgent has built it.
var AgentProgram string

const agentHealth = "127.0.0.1:8081"

// Agent is a running cleatd.
type Agent struct {
	*Daemon
	host *Host
}

// StartAgent starts cleatd with its health endpoints on, and the host's Env. It does not wait.
func (h *Host) StartAgent(args ...string) *Agent {
	h.t.Helper()
	args = append([]string{"--healthz-ip=127.0.0.1", "--healthz-port=8081", "--cni-bin-dir=" + h.BinDir}, args...)
	return &Agent{h.Start(h.Env, AgentProgram, args...), h}
}

// Ready returns what /readyz says.
func (a *Agent) Ready() (ready bool, why string) {
	status, body := a.host.Get(agentHealth, "/readyz")
	return status == http.StatusOK, body
}

// Await waits until the agent is ready, and returns it.
func (a *Agent) Await() *Agent {
	a.host.t.Helper()
	var ready bool
	var why string
	poll(30*time.Second, func() bool {
		ready, why = a.Ready()
		return ready || a.Ended()
	})
	if !ready {
		a.host.t.Fatalf("cleatd is not ready: %s\n%s", why, a.Log())
	}
	return a
}

// Metric returns one series, which is named as in `cleat_peers{state="routed"}`. One that is missing gives -1.
func (a *Agent) Metric(series string) float64 {
	_, text := a.host.Get(agentHealth, "/metrics")
	for line := range strings.Lines(text) {
		if rest, found := strings.CutPrefix(line, series+" "); found {
			if value, err := strconv.ParseFloat(strings.TrimSpace(rest), 64); err == nil {
				return value
			}
		}
	}
	return -1
}
