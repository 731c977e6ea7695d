package kernel

import (
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// NamespaceID is the number by which the caller's namespace knows another.
// The kernel forgets it when that namespace ends.
type NamespaceID int32

const (
	// NoID is the ID of a namespace that was never given one.
	NoID NamespaceID = -1
	// The kernel hands out the lowest free ID, so it never gets this far.
	firstRandomID NamespaceID = 1 << 24
)

// Random reports whether Cleat assigned the ID. Such IDs start at a random number, and are not reused.
func (id NamespaceID) Random() bool { return id >= firstRandomID }

// Next returns the ID to give after this one, or a random one to start from.
// The kernel walks a tree of all IDs for every message about a veth, and IDs
// that lie together keep that tree small.
func (id NamespaceID) Next() NamespaceID {
	if !id.Random() || id == math.MaxInt32 {
		return firstRandomID + rand.N(math.MaxInt32-firstRandomID)
	}
	return id + 1
}

// ID returns the namespace's ID, or NoID.
func (n *Namespace) ID() (NamespaceID, error) {
	id, err := netlink.GetNetNsIdByFd(n.fd)
	if err != nil {
		return NoID, fmt.Errorf("read the namespace's ID: %w", err)
	}
	return NamespaceID(id), nil
}

// EnsureID returns the namespace's ID. If it has none, it assigns one from next.
func (n *Namespace) EnsureID(next func() NamespaceID) (NamespaceID, error) {
	for {
		if id, err := n.ID(); err != nil || id != NoID {
			return id, err
		}
		id := next()
		// EEXIST: the number is taken, or a concurrent plugin was quicker.
		switch err := netlink.SetNetNsIdByFd(n.fd, int(id)); {
		case err == nil:
			return id, nil
		case !errors.Is(err, unix.EEXIST):
			return NoID, fmt.Errorf("give the namespace an ID (this needs CAP_NET_ADMIN): %w", err)
		}
	}
}

// lookUp fails with ENOENT if no namespace has the ID, and with EINVAL if the kernel cannot look up IDs.
func (id NamespaceID) lookUp() error {
	if NamespaceLookup.Disabled() {
		return unix.EINVAL
	}
	request := nl.NewNetlinkRequest(unix.RTM_GETNSID, 0)
	request.AddData(nl.NewRtGenMsg())
	request.AddData(nl.NewRtAttr(unix.NETNSA_NSID, nl.Uint32Attr(uint32(id))))
	_, err := request.Execute(unix.NETLINK_ROUTE, unix.RTM_NEWNSID)
	return err
}

// CanLookUp reports whether the namespace is alive and the kernel accepts its ID in requests.
func (id NamespaceID) CanLookUp() bool { return id.lookUp() == nil }

// Known reports whether a living namespace has this ID.
func (id NamespaceID) Known() (bool, error) {
	switch err := id.lookUp(); {
	case err == nil:
		return true, nil
	case errors.Is(err, unix.ENOENT):
		return false, nil
	case !errors.Is(err, unix.EINVAL):
		return false, fmt.Errorf("look up namespace ID %d: %w", id, err)
	}
	// A list that spans several messages can skip an entry when another namespace
	// ends meanwhile. So an absence counts only between two lists of equal length.
	for previous := -1; ; {
		ids, err := NamespaceIDs()
		if found := slices.Contains(ids, id); err != nil || found || len(ids) == previous {
			return found, err
		}
		previous = len(ids)
	}
}

// NamespaceIDs lists the IDs of all namespaces that the caller's namespace knows.
func NamespaceIDs() (ids []NamespaceID, err error) {
	request := nl.NewNetlinkRequest(unix.RTM_GETNSID, unix.NLM_F_DUMP)
	header := nl.NewRtGenMsg()
	request.AddData(header)
	messages, err := request.Execute(unix.NETLINK_ROUTE, unix.RTM_NEWNSID)
	if err != nil {
		return nil, fmt.Errorf("list namespace IDs: %w", err)
	}
	for _, message := range messages {
		attributes, err := nl.ParseRouteAttrAsMap(message[header.Len():])
		if err != nil {
			return nil, fmt.Errorf("list namespace IDs: %w", err)
		}
		ids = append(ids, NamespaceID(nl.NativeEndian().Uint32(attributes[unix.NETNSA_NSID].Value)))
	}
	return ids, nil
}
