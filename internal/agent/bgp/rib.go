package bgp

import (
	"fmt"
	"net/netip"

	"github.com/osrg/gobgp/v4/api"
	"github.com/osrg/gobgp/v4/pkg/apiutil"
	"github.com/osrg/gobgp/v4/pkg/packet/bgp"
)

// path is a learned way to a prefix.
type path struct {
	peer, nextHop netip.Addr
	rank          rank
}

// rank is equal for paths that may share a prefix's traffic.
type rank struct {
	localPref, med uint32
	asPathLength   int
	origin         uint8
	internal       bool
}

// rib is a copy of what GoBGP has learned, since listing all of that for each change would be slow.
type rib struct {
	// paths has the best first. perPeer counts them.
	paths   map[netip.Prefix][]path
	perPeer map[netip.Addr]int
}

func (r rib) set(prefix netip.Prefix, paths []path) {
	for _, p := range r.paths[prefix] {
		if r.perPeer[p.peer]--; r.perPeer[p.peer] == 0 {
			delete(r.perPeer, p.peer)
		}
	}
	for _, p := range paths {
		r.perPeer[p.peer]++
	}
	if r.paths[prefix] = paths; len(paths) == 0 {
		delete(r.paths, prefix)
	}
}

// refreshRIB returns the prefixes that may have changed since it was last called.
func (s *speaker) refreshRIB() (changed []netip.Prefix, _ error) {
	lookups := map[bgp.Family][]*apiutil.LookupPrefix{}
	for prefix := range s.monitor.takeChanges() {
		family := familyOf(prefix.Addr())
		changed, lookups[family] = append(changed, prefix), append(lookups[family], &apiutil.LookupPrefix{Prefix: prefix.String()})
	}
	found := make(map[netip.Prefix][]path, len(changed))
	for family, prefixes := range lookups {
		request := apiutil.ListPathRequest{TableType: api.TableType_TABLE_TYPE_GLOBAL, Family: family, Prefixes: prefixes}
		if err := s.server.ListPath(request, func(nlri bgp.NLRI, known []*apiutil.Path) {
			prefix := nlri.(*bgp.IPAddrPrefix).Prefix.Masked()
			for _, one := range known {
				if connection, learned := s.connections[one.PeerAddress]; learned {
					found[prefix] = append(found[prefix], pathFrom(one, connection.Internal()))
				}
			}
		}); err != nil {
			return nil, fmt.Errorf("list the routes that BGP has learned: %w", err) // Only a speaker that has stopped fails.
		}
	}
	for _, prefix := range changed {
		s.rib.set(prefix, found[prefix])
	}
	return changed, nil
}

func pathFrom(learned *apiutil.Path, internal bool) path {
	const defaultLocalPref = 100
	p := path{peer: learned.PeerAddress, rank: rank{localPref: defaultLocalPref, internal: internal}}
	for _, attribute := range learned.Attrs {
		switch a := attribute.(type) {
		case *bgp.PathAttributeNextHop:
			p.nextHop = a.Value
		case *bgp.PathAttributeMpReachNLRI:
			if p.nextHop = a.Nexthop; a.Nexthop.IsUnspecified() {
				p.nextHop = a.LinkLocalNexthop
			}
		case *bgp.PathAttributeLocalPref:
			p.rank.localPref = a.Value
		case *bgp.PathAttributeMultiExitDisc:
			p.rank.med = a.Value
		case *bgp.PathAttributeOrigin:
			p.rank.origin = a.Value
		case *bgp.PathAttributeAsPath:
			for _, segment := range a.Value {
				p.rank.asPathLength += segment.ASLen()
			}
		}
	}
	return p
}
