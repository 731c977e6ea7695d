package cluster

import (
	"encoding/json"
	"slices"

	"github.com/cleatnet/cleat/internal/base/kernel"
)

// Change is how far a node has come in changing its back end. It takes packets over every back end that it offers.
type Change struct {
	// Offers are the back ends that the node runs, the oldest first. The last is the one that it is configured for.
	Offers []Offer
	Stage  Stage
}

// Offer is what a peer must know to reach a node over one back end.
type Offer struct {
	// Type is the back end's name in the configuration.
	Type string
	// Port is the tunnel's, if it has one and the node has said so.
	Port uint16 `json:",omitempty"`
	// Data and V6Data are the back end's JSON for each family.
	Data   json.RawMessage `json:",omitempty"`
	V6Data json.RawMessage `json:",omitempty"`
}

// Stage is a step of a Change.
type Stage string

// The stages, in their order.
const (
	// Preparing is a node whose firewall rules or pods are not ready for the new back end.
	Preparing Stage = "preparing"
	// Prepared is a node that may be sent packets over the new back end.
	Prepared Stage = "prepared"
	// Switched is a prepared node that sends over no other back end.
	Switched Stage = "switched"
)

// maxChangeBytes is several times what a node with every back end publishes.
const maxChangeBytes = 4 << 10

// ChangeOf returns what a node offers. A node that is not changing has switched to its only back end,
// and so has one whose change cannot be read.
func ChangeOf(node Node) Change {
	var change Change
	if node.Change != "" && len(node.Change) <= maxChangeBytes &&
		json.Unmarshal([]byte(node.Change), &change) == nil && len(change.Offers) > 0 {
		return change
	}
	only := Offer{Type: node.BackendType(), Data: []byte(node.Ends.V4.Data), V6Data: []byte(node.Ends.V6.Data)}
	return Change{Offers: []Offer{only}, Stage: Switched}
}

// Wanted returns the type of the back end that the node is configured for.
func (c Change) Wanted() string { return c.Offers[len(c.Offers)-1].Type }

// Offer returns the offer of one type, if the node makes it.
func (c Change) Offer(backendType string) (_ Offer, made bool) {
	if i := slices.IndexFunc(c.Offers, func(offer Offer) bool { return offer.Type == backendType }); i >= 0 {
		return c.Offers[i], true
	}
	return Offer{}, false
}

// MaySendOver reports whether the node may be sending packets over a back end.
func (c Change) MaySendOver(backendType string) bool {
	_, offered := c.Offer(backendType)
	return offered && (c.Stage != Switched || c.Wanted() == backendType)
}

// Describe returns the node as it is to be published. With only one offer, that leaves no trace of a change.
func (c Change) Describe(node Node) Node {
	if node.Change = ""; len(c.Offers) > 1 {
		text, _ := json.Marshal(c) // The back ends' data is JSON.
		node.Change = string(text)
	}
	return node.Over(c.Offers[0])
}

// Over returns the node as one of its back ends sees it.
func (n Node) Over(offer Offer) Node {
	if n.Backend = offer.Type; offer.Type == "udp" {
		n.Backend = "" // Flannel publishes no name for it.
	}
	for _, family := range kernel.Families {
		n.Ends.Of(family).Data = string(kernel.Pick(family, offer.Data, offer.V6Data))
	}
	return n
}
