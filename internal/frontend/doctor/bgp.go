package doctor

import (
	"errors"
	"time"

	"github.com/cleatnet/cleat/internal/agentapi"
)

// settleTime is how long a session may take to come up after either end has started.
const settleTime = 15 * time.Second

// bgp reports each BGP session that is down.
func (d *doctor) bgp() {
	const topic = "bgp"
	sessions, err := agentapi.Sessions(d.engine.Ledger, statusTimeout)
	if errors.Is(err, agentapi.ErrNoAgent) || d.failed(topic, err) || len(sessions) == 0 {
		return
	}
	before := len(d.findings)
	for _, session := range sessions {
		peer, level := session.Peer.String(), Problem
		if session.Node != "" {
			peer = "node " + session.Node + " at " + peer
		}
		if session.BGPPeer != "" {
			peer += " (BGPPeer " + session.BGPPeer + ")"
		}
		if (session.State == agentapi.Connecting || session.State == agentapi.Passive) && time.Since(session.Since) < settleTime {
			level = Note
		}
		if session.State != agentapi.Established {
			d.add(level, topic, session.Fix, "the BGP session with %s is down: %s", peer, session.Reason)
		}
	}
	if len(d.findings) == before {
		d.add(OK, topic, "", "BGP is established with %s", count(len(sessions), "peer"))
	}
}
