package bgp

import (
	"context"
	"log/slog"
	"net/netip"
	"slices"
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
	notify func()

	mu       sync.Mutex
	sessions map[netip.Addr]*sessionState
	// changed has the prefixes whose learned paths have changed since takeChanges.
	changed map[netip.Prefix]bool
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
	// rejectedAt is when the AS numbers last failed to match.
	rejectedAt time.Time
}

func newMonitor(notify func()) *monitor {
	return &monitor{notify: notify, sessions: map[netip.Addr]*sessionState{}, changed: map[netip.Prefix]bool{}}
}

func (m *monitor) takeChanges() (changed map[netip.Prefix]bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	changed, m.changed = m.changed, map[netip.Prefix]bool{}
	return changed
}

func (m *monitor) notePaths(paths []*apiutil.Path, _ time.Time) {
	defer m.notify()
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, path := range paths {
		if nlri, ok := path.Nlri.(*bgp.IPAddrPrefix); ok {
			m.changed[nlri.Prefix.Masked()] = true
		}
	}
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
		OnPathUpdate: m.notePaths,
		OnPathEor: func(end *apiutil.Path, _ time.Time) {
			m.with(end.PeerAddress, func(s *sessionState) { s.complete = time.Now() })
			m.notify()
		},
		OnPeerUpdate: func(event *apiutil.WatchEventMessage_PeerEvent, _ time.Time) {
			if event.Type == apiutil.PEER_EVENT_STATE {
				m.with(event.Peer.State.NeighborAddress, func(s *sessionState) { s.enter(event.Peer.State) })
				m.notify()
			}
		},
	}, server.WatchPostUpdate(false, "", ""), server.WatchEor(false), server.WatchPeer())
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

// errorWait is the longest that BIRD closes a peer's connections after a wrong AS number. That must not hide the cause.
const errorWait = 5 * time.Minute

// set logs what is new.
func (s *sessionState) set(now diagnosis) {
	if now.state == agentapi.WrongAS {
		s.rejectedAt = time.Now()
	} else if s.state == agentapi.WrongAS && now == closedAtOnce(s.Connection) && time.Since(s.rejectedAt) < errorWait {
		return
	}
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
