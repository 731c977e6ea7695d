package cniconf

import (
	"fmt"
	"net/netip"
	"path/filepath"
	"slices"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/base/program"
	"github.com/cleatnet/cleat/internal/cni/conflist"
	"github.com/cleatnet/cleat/internal/engine/delegate"
	"github.com/cleatnet/cleat/internal/host/install"
)

// CheckPrimary fails if the file that the runtime loads first does not put pods on the agent's network. subnets are the node's.
func CheckPrimary(runtime conflist.Runtime, subnets []netip.Prefix, examine Examiner) error {
	first, problem := runtime.First()
	if problem != nil {
		return fmt.Errorf("no pod can start, since the runtime stops at its first file: %w", problem)
	} else if first == nil || filepath.Base(first.File) == install.Conflist && install.WrittenByAgent(first.File) {
		return nil
	}
	network := examine.network(*first, []string{runtime.BinDir})
	if review := network.Reviews[0]; first.IsMultus() {
		// The default network may be a definition in the cluster, or a file that is yet to come.
		if len(review.Behind) == 0 {
			return nil
		}
		network = examine.network(conflist.Network{List: review.Behind[0], File: first.File}, append(review.BinDirs, runtime.BinDir))
	}
	if why := network.foreign(subnets); why != "" {
		return fmt.Errorf("the runtime loads %s first, and its network %s is not Cleat's: %s", first.File, network.Name, why)
	}
	return nil
}

// foreign returns why a network does not give pods addresses that the agent routes, or "" if it may.
func (n Network) foreign(subnets []netip.Prefix) string {
	kind, review := n.Plugins[0].Type, n.Reviews[0]
	// Anybody's flannel plugin follows the agent's subnet.env.
	if kind == "flannel" {
		return ""
	} else if n.Plugins[0].MissingFrom(n.BinDirs...) {
		return fmt.Sprintf("its plugin %s is not installed", kind)
	}
	for _, set := range review.Sets {
		if len(kernel.OfFamily(subnets, kernel.FamilyOf(set[0].Start))) == 0 {
			continue
		} else if slices.ContainsFunc(subnets, func(own netip.Prefix) bool {
			return own.Contains(set[0].Start) && own.Contains(set[0].End)
		}) {
			return ""
		}
		return fmt.Sprintf("it leases from %s, and the node has %v", set[0].Subnet, subnets)
	}
	if path, found := program.Find(kind, n.BinDirs...); found && !delegate.IsCleat(path) {
		return fmt.Sprintf("its plugin %s is another maker's", kind)
	} else if !n.ForPods() {
		return "it is for a single host"
	}
	return ""
}
