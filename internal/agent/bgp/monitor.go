package bgp

import (
	"context"
	"fmt"
	"log/slog"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/osrg/gobgp/v4/api"
	"github.com/osrg/gobgp/v4/pkg/apiutil"
	"github.com/osrg/gobgp/v4/pkg/packet/bgp"
	"github.com/osrg/gobgp/v4/pkg/server"

	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/cluster/calico/peering"
)

// quietTime is how long a peer without graceful restart gets to send its routes, since it sends no End-of-RIB.
const quietTime = 5 * time.Second

// monitor follows the state of a speaker's sessions. It is safe for concurrent use.
type monitor struct {
	sessionsChanged, routesChanged func()

	mu       sync.Mutex
	sessions map[netip.Addr]*sessionState
}

type sessionState struct {
	peering.Connection
	diagnosis
	since time.Time
	// handshake is the last state of GoBGP's machine.
	handshake bgp.FSMState
	// complete is when the peer had first sent all its routes, or will have. It is zero if that is not known.
	complete time.Time
	// resend says that the peer is to be sent all routes again.
	resend bool
	// keyRefusal is the kernel's error for the password on the listening socket.
	keyRefusal string
}

func newMonitor(sessionsChanged, routesChanged func()) *monitor {
	return &monitor{sessionsChanged: sessionsChanged, routesChanged: routesChanged, sessions: map[netip.Addr]*sessionState{}}
}

func (m *monitor) add(c peering.Connection) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.sessions[c.Peer.Addr()] = &sessionState{Connection: c, diagnosis: notYetUp(c), since: time.Now()}
}

func (m *monitor) remove(addr netip.Addr) {
	m.mu.Lock()
	defer m.mu.Unlock()
	delete(m.sessions, addr)
}

// with calls use, under the lock, if the speaker has that peer.
func (m *monitor) with(addr netip.Addr, use func(*sessionState)) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if s := m.sessions[addr]; s != nil {
		use(s)
	}
}

func (m *monitor) keyRefusal(addr netip.Addr) (refusal string) {
	m.with(addr, func(s *sessionState) { refusal = s.keyRefusal })
	return refusal
}

func (m *monitor) askResend(addr netip.Addr) { m.with(addr, func(s *sessionState) { s.resend = true }) }

// takeResends returns the established sessions that askResend has marked, and clears their marks.
func (m *monitor) takeResends() (peers []netip.Addr) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for addr, s := range m.sessions {
		if s.resend && s.state == agentapi.Established {
			peers, s.resend = append(peers, addr), false
		}
	}
	return peers
}

// hasHeardFrom reports whether each peer has sent all its routes, at some time since the speaker started.
func (m *monitor) hasHeardFrom(sessions []peering.Session) bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	return !slices.ContainsFunc(sessions, func(session peering.Session) bool {
		s := m.sessions[session.Peer.Addr()]
		return s == nil || s.complete.IsZero() || time.Until(s.complete) > 0
	})
}

// watch subscribes to the speaker's events until ctx ends.
func (m *monitor) watch(ctx context.Context, speaker *server.BgpServer) error {
	return speaker.WatchEvent(ctx, server.WatchEventMessageCallbacks{
		OnBestPath: func([]*apiutil.Path, time.Time) { m.routesChanged() },
		OnPathEor: func(end *apiutil.Path, _ time.Time) {
			m.with(end.PeerAddress, func(s *sessionState) { s.complete = time.Now() })
			m.routesChanged()
		},
		OnPeerUpdate: func(event *apiutil.WatchEventMessage_PeerEvent, _ time.Time) {
			if event.Type == apiutil.PEER_EVENT_STATE {
				m.with(event.Peer.State.NeighborAddress, func(s *sessionState) { s.enter(event.Peer.State) })
				m.sessionsChanged()
			}
		},
	}, server.WatchBestPath(false), server.WatchEor(false), server.WatchPeer())
}

// enter notes a step of GoBGP's state machine.
func (s *sessionState) enter(now apiutil.PeerState) {
	before := s.handshake
	s.handshake = now.SessionState
	switch {
	case now.SessionState == bgp.BGP_FSM_ESTABLISHED:
		s.set(diagnosis{state: agentapi.Established})
		s.resend = true
		graceful := slices.ContainsFunc(now.RemoteCap, func(c bgp.ParameterCapabilityInterface) bool {
			return c.Code() == bgp.BGP_CAP_GRACEFUL_RESTART
		})
		if !graceful && s.complete.IsZero() {
			s.complete = time.Now().Add(quietTime)
		}
	case now.SessionState != bgp.BGP_FSM_IDLE, before < bgp.BGP_FSM_OPENSENT:
	case before == bgp.BGP_FSM_ESTABLISHED:
		s.set(ended(now))
	case now.DisconnectReason == api.PeerState_DISCONNECT_REASON_BAD_PEER_AS:
		s.set(wrongPeerAS(s.Connection))
	case before == bgp.BGP_FSM_OPENCONFIRM:
		s.set(openRejected(s.Connection))
	default:
		s.set(closedAtOnce(s.Connection))
	}
}

// set logs what is new.
func (s *sessionState) set(now diagnosis) {
	if (now.state == agentapi.Established) != (s.state == agentapi.Established) {
		s.since = time.Now()
	}
	if now.state == agentapi.Established {
		slog.Info("a BGP session is up", "peer", s.Peer.Addr())
	} else if now.state != s.state {
		slog.Warn("a BGP session is down: "+now.reason, "peer", s.Peer.Addr())
	}
	s.diagnosis = now
}

// logHandler is GoBGP's log, which alone says why an outgoing connection has failed. The rest goes to the agent's debug log,
// but for warnings about a peer's messages.
type logHandler struct {
	monitor *monitor
	// peer is valid in the log of one session.
	peer netip.Addr
}

// Enabled implements slog.Handler.
func (h logHandler) Enabled(_ context.Context, level slog.Level) bool {
	return h.peer.IsValid() || level >= slog.LevelWarn
}

// WithGroup implements slog.Handler.
func (h logHandler) WithGroup(string) slog.Handler { return h }

// WithAttrs implements slog.Handler.
func (h logHandler) WithAttrs(attrs []slog.Attr) slog.Handler {
	for _, attr := range attrs {
		if attr.Key == "Key" {
			h.peer, _ = netip.ParseAddr(attr.Value.String())
		}
	}
	return h
}

// Handle implements slog.Handler.
func (h logHandler) Handle(ctx context.Context, record slog.Record) error {
	field := func(key string) (value string) {
		for attr := range record.Attrs {
			if attr.Key == key {
				value = attr.Value.String()
			}
		}
		return value
	}
	failed := func(diagnose func(peering.Connection) diagnosis) {
		h.monitor.with(h.peer, func(s *sessionState) {
			// Both ends can be connecting, and one failure says nothing against the other's success.
			if s.state != agentapi.Established {
				s.set(diagnose(s.Connection))
			}
		})
	}
	switch message := record.Message; {
	case message == "failed to connect":
		failed(func(c peering.Connection) diagnosis { return dialFailed(c, field("Error")) })
	case message == "outgoing connection IO error":
		failed(closedAtOnce)
	case message == "sent notification" && field("Code") == fmt.Sprint(bgp.BGP_ERROR_OPEN_MESSAGE_ERROR):
		if field("Subcode") == fmt.Sprint(bgp.BGP_ERROR_SUB_BAD_PEER_AS) {
			failed(wrongPeerAS)
		} else {
			failed(func(peering.Connection) diagnosis { return badOpen(field("Subcode")) })
		}
	case message == "sent notification" && field("Code") == fmt.Sprint(bgp.BGP_ERROR_FSM_ERROR):
		failed(closedAtOnce) // The peer's first message was a notification.
	case message == "failed to set md5":
		addr, _ := netip.ParseAddr(field("Key"))
		h.monitor.with(addr, func(s *sessionState) { s.keyRefusal = field("Err") })
	case record.Level >= slog.LevelWarn:
		level := slog.LevelDebug
		if record.Level > slog.LevelWarn || strings.Contains(message, "malformed") || strings.Contains(message, "treated as withdraw") {
			level = slog.LevelWarn
		}
		slog.Log(ctx, level, "GoBGP: "+message, "peer", h.peer, "error", field("Error"))
	}
	return nil
}
