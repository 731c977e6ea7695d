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

// eachLearned passes the paths of each prefix that peers advertise, the best first. They are valid only during the call.
func (s *speaker) eachLearned(use func(netip.Prefix, []path)) error {
	var paths []path
	for _, family := range []bgp.Family{bgp.RF_IPv4_UC, bgp.RF_IPv6_UC} {
		request := apiutil.ListPathRequest{TableType: api.TableType_TABLE_TYPE_GLOBAL, Family: family}
		if err := s.server.ListPath(request, func(nlri bgp.NLRI, known []*apiutil.Path) {
			paths = paths[:0]
			for _, one := range known {
				if connection, learned := s.connections[one.PeerAddress]; learned {
					paths = append(paths, pathFrom(one, connection.Internal()))
				}
			}
			if prefix, ok := nlri.(*bgp.IPAddrPrefix); ok && len(paths) > 0 {
				use(prefix.Prefix.Masked(), paths)
			}
		}); err != nil {
			return fmt.Errorf("list the routes that BGP has learned: %w", err)
		}
	}
	return nil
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
