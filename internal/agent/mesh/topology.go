package mesh

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cluster"
)

// Topology is the cluster as the local node sees it.
type Topology struct {
	Self cluster.Node
	// Networks are the configured pod networks. If there are none, the pod network is exactly the nodes' subnets.
	Networks []netip.Prefix
	// Peers are the other nodes.
	Peers []cluster.Node
	// FormerBackends are the back ends that peers may have instead of Self's, while the cluster changes its back end.
	FormerBackends []string `json:",omitempty"`
}

// filterPeers decides from what each peer publishes whether it may be sent packets.
// It returns the pod network's ranges, and the reason for each refusal by the peer's index.
func (r *Topology) filterPeers(host Host) (networks []netip.Prefix, refusals map[int]error) {
	refusals = map[int]error{}
	for i := range r.Peers {
		if err := r.checkPeer(&r.Peers[i], &host); err != nil {
			refusals[i] = err
		}
	}
	for _, family := range host.Families {
		subnets, order := make([]netip.Prefix, len(r.Peers)), make([]int, 0, len(r.Peers))
		for i := range r.Peers {
			if subnets[i] = r.Peers[i].Ends.Of(family).Subnet; refusals[i] == nil && subnets[i].IsValid() {
				order = append(order, i)
			}
		}
		// Of two subnets that overlap, the wider sorts first and is refused, so that one node cannot shut out many.
		slices.SortFunc(order, func(a, b int) int {
			if by := subnets[a].Compare(subnets[b]); by != 0 {
				return by
			}
			return cmp.Compare(r.Peers[b].Name, r.Peers[a].Name)
		})
		networks = append(networks, r.Self.Ends.Of(family).Subnet)
		for at, i := range order {
			if next := order[min(at+1, len(order)-1)]; next != i && subnets[i].Overlaps(subnets[next]) {
				refusals[i] = fmt.Errorf("its subnet %s overlaps that of %s; remove the node that is stale", subnets[i], r.Peers[next].Name)
			}
		}
	}
	if len(r.Networks) > 0 {
		return r.Networks, refusals
	}
	for i := range r.Peers {
		for _, family := range host.Families {
			if subnet := r.Peers[i].Ends.Of(family).Subnet; refusals[i] == nil && subnet.IsValid() {
				networks = append(networks, subnet)
			}
		}
	}
	return kernel.Aggregate(networks), refusals
}

func (r *Topology) checkPeer(peer *cluster.Node, host *Host) error {
	switch {
	case peer.Fault != "":
		return errors.New(peer.Fault)
	case peer.BackendType() != r.Self.BackendType() && !slices.Contains(r.FormerBackends, peer.BackendType()):
		return fmt.Errorf("its back end is %.40q, and this node's is %s", peer.BackendType(), r.Self.BackendType())
	}
	shared := false
	for _, family := range host.Families {
		own, end, local := r.Self.Ends.Of(family), peer.Ends.Of(family), host.Underlays.Of(family).Local
		if !end.Subnet.IsValid() {
			continue
		}
		shared = true
		switch {
		case end.Subnet.Overlaps(own.Subnet):
			return fmt.Errorf("its subnet %s overlaps this node's, %s", end.Subnet, own.Subnet)
		case len(r.Networks) > 0 && !kernel.Covers(r.Networks, end.Subnet):
			return fmt.Errorf("its subnet %s is outside the network %v", end.Subnet, r.Networks)
		case !end.Subnet.Addr().IsGlobalUnicast():
			return fmt.Errorf("its subnet %s does not start at a unicast address", end.Subnet)
		case !end.Address.IsGlobalUnicast() || kernel.FamilyOf(end.Address) != family:
			return fmt.Errorf("it publishes no usable %s address", family)
		case end.Subnet.Contains(end.Address) || end.Subnet.Contains(local):
			return fmt.Errorf("its subnet %s holds its own or this node's address", end.Subnet)
		case end.Address == own.Address || end.Address == local:
			return fmt.Errorf("it publishes this node's address, %s; "+
				"give each node an address of its own with --iface, or remove the stale one", end.Address)
		}
	}
	if !shared {
		return errors.New("it has no subnet of a family that this node has")
	}
	return nil
}
