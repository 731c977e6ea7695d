package bgp

import (
	"context"
	"fmt"
	"log/slog"
	"net/netip"
	"strings"

	"github.com/osrg/gobgp/v4/pkg/packet/bgp"

	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/cluster/calico/peering"
)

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
