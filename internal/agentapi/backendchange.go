package agentapi

import (
	"fmt"
	"strings"
)

// BackendChange is how far a node has come in changing the overlay's back end.
type BackendChange struct {
	// From are the former back ends that the node still runs, and To is the configured one.
	From []string `json:"from"`
	To   string   `json:"to"`
	// Peers counts the other nodes. Former counts those that are still sent packets over a former back end,
	// and Unencrypted those that are sent packets over any but WireGuard.
	Peers       int `json:"peers"`
	Former      int `json:"former"`
	Unencrypted int `json:"unencrypted"`
	// Awaited counts those of Former, or if there are none, the nodes that may still send over a former back end.
	// FirstAwaited names a few of them.
	Awaited      int      `json:"awaited"`
	FirstAwaited []string `json:"firstAwaited,omitempty"`
	// Obstacles say why the new back end does not work for some nodes that are ready for it. There are a few at most.
	Obstacles []string `json:"obstacles,omitempty"`
}

func (c BackendChange) String() string {
	from := strings.Join(c.From, " and ")
	text := fmt.Sprintf("the back end is changing from %s to %s, and has switched for %d of %d peers", from, c.To, c.Peers-c.Former, c.Peers)
	if c.To == "wireguard" && c.Unencrypted > 0 {
		text += fmt.Sprintf("; traffic to %d of them is not yet encrypted", c.Unencrypted)
	} else if c.To == "wireguard" {
		text += "; traffic from some may not yet be encrypted"
	}
	if c.Awaited > 0 {
		text += "; waiting for " + strings.Join(c.FirstAwaited, ", ")
	}
	if more := c.Awaited - len(c.FirstAwaited); more > 0 {
		text += fmt.Sprintf(" and %d more", more)
	}
	return text
}
