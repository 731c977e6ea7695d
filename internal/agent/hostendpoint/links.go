package hostendpoint

import (
	"maps"
	"net/netip"
	"regexp"
	"slices"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cluster/calico"
	"github.com/cleatnet/cleat/internal/cluster/kube"
)

// linksKey is the annotation in which calico-node lists its node's links. A calico-kube-controllers that still runs makes its
// endpoints from that, and undoes any other change at once. So the agent keeps the list current, and makes its own from it too.
const linksKey = kube.CalicoPrefix + "Interfaces"

type listedLink struct {
	Name      string       `json:"name"`
	Addresses []netip.Addr `json:"addresses,omitempty"`
}

// virtualLinks are those that the list leaves out.
var virtualLinks = regexp.MustCompile(`^(lo|cali|tunl|vxlan(-v6)?\.calico|wireguard\.cali|wg-v6\.cali|kube-ipvs|nodelocaldns|` +
	`veth|cni|flannel|docker|podman|br-|cbr|virbr|lxcbr|dummy)`)

// listLinks returns the list, with the addresses of the families that the node has for Calico. It is nil unless the node has
// one already or a template needs it, since releases before 3.31 ignore it, and would then want other addresses than the agent.
func (s settings) listLinks(node nodeObject, links map[string][]netip.Addr) []listedLink {
	annotations := node.Metadata.Annotations
	needed := slices.ContainsFunc(s.Templates, func(t template) bool { return t.InterfacePattern != "" })
	if !s.enabled() || annotations[linksKey] == "" && !needed {
		return nil
	}
	all := []listedLink{}
	for _, name := range slices.Sorted(maps.Keys(links)) {
		if !virtualLinks.MatchString(name) {
			all = append(all, listedLink{name, slices.DeleteFunc(slices.Clone(links[name]), func(addr netip.Addr) bool {
				return annotations[calico.AddressKey(kernel.FamilyOf(addr))] == ""
			})})
		}
	}
	return all
}
