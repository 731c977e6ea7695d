package bgp

import (
	"fmt"
	"maps"
	"net/netip"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/cleatnet/cleat/internal/agent"
	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/cluster/calico/peering"
)

// status is what the job's last round has left for other goroutines. It is nil until there is a plan.
type status struct {
	plan *peering.Plan
	// monitor is nil if no speaker runs.
	monitor   *monitor
	learned   map[netip.Addr]int
	installed int
}

func (r *router) publishStatus() {
	now := &status{plan: r.plan, installed: len(r.table.installed)}
	if r.speaker != nil {
		now.monitor, now.learned = r.speaker.monitor, maps.Clone(r.speaker.rib.perPeer)
	}
	r.status.Store(now)
}

func (s *status) sessions() []agentapi.Session {
	all := []agentapi.Session{}
	if s == nil {
		return all
	}
	for _, planned := range s.plan.Sessions {
		addr := planned.Peer.Addr()
		session := agentapi.Session{Peer: addr, AS: planned.AS, Node: planned.Node, Routes: s.learned[addr]}
		if planned.Source != peering.Mesh {
			session.BGPPeer = planned.Source
		}
		found := diagnosis{agentapi.NotStarted, "the agent could not start it", "see the error of the agent's job bgp"}
		if s.monitor != nil {
			s.monitor.with(addr, func(state *sessionState) { found, session.Since = state.diagnosis, state.since.UTC() })
		}
		if planned.Fault != "" && found.state != agentapi.Established {
			found = diagnosis{agentapi.NotStarted, planned.Fault, "correct that, and the session starts by itself"}
		}
		session.State, session.Reason, session.Fix = found.state, found.reason, found.fix
		all = append(all, session)
	}
	return all
}

// troubles lists the fields that are not honoured, and the sessions that would not survive the agent's restart.
func (s *status) troubles() (lines []string) {
	if s == nil {
		return nil
	}
	for _, problem := range s.plan.Problems {
		lines = append(lines, "bgp: "+problem)
	}
	reported := map[string]bool{}
	for _, planned := range s.plan.Sessions {
		if planned.Fault == "" || reported[planned.Fault] || s.monitor == nil {
			continue
		}
		s.monitor.with(planned.Peer.Addr(), func(*sessionState) {
			reported[planned.Fault] = true
			lines = append(lines, fmt.Sprintf("bgp: the session with %s keeps its earlier settings until the agent restarts, since %s",
				planned.Peer.Addr(), planned.Fault))
		})
	}
	return lines
}

var (
	sessionGauge = prometheus.NewDesc("cleat_bgp_session_up",
		"Whether a BGP session is established. The label state says why it is not.", []string{"peer", "state"}, nil)
	routesGauge = prometheus.NewDesc("cleat_bgp_routes",
		"The routes that the node originates, the paths that it has learned, and its kernel routes from BGP.", []string{"kind"}, nil)
)

func (r *router) collect(out chan<- prometheus.Metric) {
	now := r.status.Load()
	if now == nil {
		return
	}
	learned := 0
	for _, session := range now.sessions() {
		learned += session.Routes
		out <- agent.Gauge(sessionGauge, map[agentapi.SessionState]int{agentapi.Established: 1}[session.State],
			session.Peer.String(), string(session.State))
	}
	out <- agent.Gauge(routesGauge, len(now.plan.Routes), "originated")
	out <- agent.Gauge(routesGauge, learned, "learned")
	out <- agent.Gauge(routesGauge, now.installed, "installed")
}
