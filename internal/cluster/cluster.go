// Package cluster is what the nodes of a pod network share, in Flannel's terms.
// Its subpackages keep that in the Kubernetes API or in etcd.
package cluster

import (
	"cmp"
	"context"
	"errors"
	"net/netip"
	"time"

	"github.com/cleatnet/cleat/internal/base/kernel"
)

// Node is what one node publishes.
type Node struct {
	// Name is that of the Node object, or the public address in etcd.
	Name string
	// Backend is the type of back end. It is empty for udp.
	Backend string
	Ends    kernel.PerFamily[End]
	// Change is the JSON of a Change while the node runs several back ends, and otherwise empty. The fields above then describe
	// the oldest, since that is the one which the nodes that have yet to change know.
	Change string `json:",omitempty"`
	// Fault says why the rest could not be read.
	Fault string
}

// End is a node's subnet and tunnel endpoint in one address family.
type End struct {
	Subnet netip.Prefix
	// Address is where other nodes send to.
	Address netip.Addr
	// Data is the back end's JSON, or empty.
	Data string
}

// BackendType returns the name that the configuration has for the node's back end.
func (n Node) BackendType() string { return cmp.Or(n.Backend, "udp") }

// Subnets returns the node's subnets.
func (n Node) Subnets() (subnets []netip.Prefix) {
	for _, end := range []End{n.Ends.V4, n.Ends.V6} {
		if end.Subnet.IsValid() {
			subnets = append(subnets, end.Subnet)
		}
	}
	return subnets
}

// Profile is what a cluster knows of the local node before it joins.
type Profile struct {
	// Subnets are the node's assigned subnets, and Registered is the address under which it registered.
	Subnets    kernel.PerFamily[netip.Prefix]
	Registered kernel.PerFamily[netip.Addr]
	// Chosen is the administrator's choice of public address, and Overwrite is an address to publish instead of it.
	Chosen, Overwrite kernel.PerFamily[netip.Addr]
	// KubeletPort is 0 outside Kubernetes.
	KubeletPort uint16 `json:",omitempty"`
	// Published is what the node published last.
	Published Node
}

// Advert is what the local node wants to publish. The registry supplies the subnets.
type Advert struct {
	Node
	// Guessed says that nobody chose the addresses, so they may be ones that every node has.
	Guessed bool
}

// Registry is where a cluster's shared state lives. It is safe for concurrent use.
type Registry interface {
	// Config reads the network's configuration. It must succeed before anything else is called.
	Config(context.Context) (Config, error)
	// Follow keeps the registry's view current until the context ends, and calls changed after each change.
	Follow(ctx context.Context, changed func())
	// Profile describes the local node, which is known by its IPv4 address where nodes have no names.
	// It fails with ErrNotListed until the view is complete.
	Profile(address netip.Addr) (Profile, error)
	// Nodes lists the nodes that have joined, in no order.
	Nodes() []Node
	// Damage says when the store last seemed to have lost data, so that Nodes may lack some that are running.
	Damage() Damage
	// Join publishes the local node unless it is published already, and returns it with its name and subnets. The caller
	// calls it again after each change, and at the latest when the duration again has passed.
	Join(context.Context, Advert) (self Node, again time.Duration, err error)
	// MarkReady tells the cluster that the node can run pods.
	MarkReady(context.Context) error
	// Close leaves the node published.
	Close()
}

var (
	// ErrNotListed means that the nodes have not been read yet.
	ErrNotListed = errors.New("the cluster's nodes have not been read yet")
	// ErrNoSubnet means that the cluster has answered, and whatever subnet the node had is no longer its own.
	ErrNoSubnet = errors.New("this node has no subnet")
)

// Invalid marks an error in the configuration, which no retry can fix.
type Invalid struct{ Err error }

func (e Invalid) Error() string { return e.Err.Error() }
func (e Invalid) Unwrap() error { return e.Err }
