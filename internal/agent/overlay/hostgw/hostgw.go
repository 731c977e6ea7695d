// Package hostgw routes pods' packets with no tunnel, between nodes on one segment.
package hostgw

import (
	"fmt"

	"github.com/cleatnet/cleat/internal/agent/mesh"
	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cluster"
)

type backend struct{ host mesh.Host }

// New returns the back end, which has no settings.
func New(cluster.Config) (mesh.Backend, error) { return new(backend), nil }

func (b *backend) EnsureDevices(host mesh.Host) (mesh.Tunnel, error) {
	tunnel := mesh.Tunnel{Type: "host-gw", Direct: true}
	for _, family := range host.Families {
		underlay := host.Underlays.Of(family)
		if underlay.Public != underlay.Local {
			return tunnel, cluster.Errorf(kernel.Pick(family, "--public-ip", "--public-ipv6"),
				"%s is not the address of %s, and host-gw cannot cross NAT; use vxlan", underlay.Public, underlay.Name)
		}
		tunnel.Families.Of(family).MTU = underlay.MTU
	}
	b.host = host
	return tunnel, nil
}

func (b *backend) Entries(peer cluster.Node, family kernel.Family) ([]mesh.Entry, error) {
	end, underlay := peer.Ends.Of(family), b.host.Underlays.Of(family)
	route, adjacent := underlay.DirectRoute(*end)
	if !adjacent {
		return nil, fmt.Errorf("its address %s is not on the segment of %s, as host-gw needs; use vxlan with DirectRouting",
			end.Address, underlay.Name)
	}
	return []mesh.Entry{route}, nil
}

func (*backend) Close() {}
