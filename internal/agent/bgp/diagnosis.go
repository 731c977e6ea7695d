package bgp

import (
	"fmt"
	"strings"

	"github.com/osrg/gobgp/v4/api"
	"github.com/osrg/gobgp/v4/pkg/apiutil"
	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/cluster/calico/peering"
)

// diagnosis is a session's state, with the reason if it is down.
type diagnosis struct {
	state       agentapi.SessionState
	reason, fix string
}

func notYetUp(c peering.Connection) diagnosis {
	if !c.Passive {
		return diagnosis{agentapi.Connecting, "this node is connecting", "wait a few seconds"}
	}
	reason := "the peer is the one to connect, and has not"
	if c.Password != "" {
		reason += ", or not with the right password"
	}
	return diagnosis{agentapi.Passive, reason, "see the session's state on that node"}
}

// dialFailed takes the text of the error, which is all that GoBGP gives.
func dialFailed(c peering.Connection, failure string) diagnosis {
	port, timedOut := c.Peer.Port(), strings.HasSuffix(failure, "timeout") || strings.HasSuffix(failure, unix.ETIMEDOUT.Error())
	switch {
	case strings.HasSuffix(failure, unix.ECONNREFUSED.Error()):
		return diagnosis{agentapi.ConnectionRefused, fmt.Sprintf("the connection to port %d is refused", port),
			"start BGP on the peer, or correct the port"}
	case timedOut && c.Password != "":
		return diagnosis{agentapi.WrongPassword, "the peer does not answer, so probably the password is wrong",
			fmt.Sprintf("give both ends the same password, and see that the peer is up and TCP port %d is open", port)}
	case timedOut:
		return diagnosis{agentapi.TimedOut, fmt.Sprintf("the connection to port %d times out", port),
			"see that the peer is up, that no firewall drops that port, and that the peer expects neither a password nor TTL security"}
	}
	return diagnosis{agentapi.Unreachable, failure, "repair the network between this node and the peer"}
}

func wrongPeerAS(c peering.Connection) diagnosis {
	return diagnosis{agentapi.WrongAS, fmt.Sprintf("the peer is not in AS %d", c.AS),
		"correct asNumber in the BGPPeer, or the peer's AS number"}
}

// openRejected cannot be sure of the cause, since GoBGP drops a notification that arrives during the handshake.
func openRejected(c peering.Connection) diagnosis {
	return diagnosis{agentapi.WrongAS, fmt.Sprintf("the peer rejects the OPEN message, so probably it expects another AS than %d", c.LocalAS),
		"have the peer expect that AS number, and see its log"}
}

func badOpen(subcode string) diagnosis {
	return diagnosis{agentapi.Closed, "the peer's OPEN message is not acceptable (error 2/" + subcode + ")",
		"give the peer a router ID of its own, and a hold time of at least 3 s"}
}

func closedAtOnce(peering.Connection) diagnosis {
	return diagnosis{agentapi.Closed, "the peer closes the connection at once", "add this node to the peer's neighbors, and see its log"}
}

// ended explains the end of a session that was established.
func ended(now apiutil.PeerState) diagnosis {
	reason := "the session has ended: " + now.DisconnectMessage
	if now.DisconnectReason == api.PeerState_DISCONNECT_REASON_GRACEFUL_RESTART {
		reason = "the connection is lost; the peer's routes are kept for its restart time"
	}
	return diagnosis{agentapi.Closed, reason, "wait for the peer to come back, and see its log"}
}
