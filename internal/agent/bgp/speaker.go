package bgp

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math"
	"net/netip"
	"reflect"
	"slices"

	"github.com/osrg/gobgp/v4/api"
	"github.com/osrg/gobgp/v4/pkg/apiutil"
	"github.com/osrg/gobgp/v4/pkg/packet/bgp"
	"github.com/osrg/gobgp/v4/pkg/server"
	"golang.org/x/sys/unix"
	"google.golang.org/protobuf/proto"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cluster/calico/peering"
)

// The timers, in seconds.
const (
	// holdTime and a peer's restart time together are how long the routes of a node that has gone silent stay.
	holdTime     = 90
	connectRetry = 5
	// After a restart, End-of-RIB tells a peer to drop the routes that it has not been sent again. So a peer that is sent
	// learned routes hears nothing until all others have sent theirs, or for transitDeferral if one does not.
	transitDeferral, shortDeferral = 30, 1
)

// speaker is a running GoBGP, and what it has been given. Only one goroutine may change it.
type speaker struct {
	server   *server.BgpServer
	settings peering.Speaker
	monitor  *monitor
	// endWatch ends the events of monitor.
	endWatch context.CancelFunc
	// starting is true until the first peers are added. resumed says that the kernel has an earlier speaker's routes.
	starting, resumed bool
	// deferring says that a session is up, but has yet to be sent its routes.
	deferring bool

	// plan is the last one whose policies are in force, and applied the last one that is in force whole.
	plan, applied *peering.Plan
	policies      *api.SetPoliciesRequest
	connections   map[netip.Addr]peering.Connection
	routes        map[netip.Prefix]peering.Route
	rib           rib
}

// startSpeaker opens the BGP port, and no other. It calls notify from another goroutine when a session or a path changes.
func startSpeaker(settings peering.Speaker, resumed bool, notify func()) (*speaker, error) {
	s := &speaker{
		settings: settings, starting: true, resumed: resumed, monitor: newMonitor(notify),
		connections: map[netip.Addr]peering.Connection{}, routes: map[netip.Prefix]peering.Route{},
		rib: rib{map[netip.Prefix][]path{}, map[netip.Addr]int{}},
	}
	s.server = server.NewBgpServer(server.LoggerOption(slog.New(logHandler{monitor: s.monitor}), nil))
	go s.server.Serve()
	var ctx context.Context
	ctx, s.endWatch = context.WithCancel(context.Background())
	// Families 0 and 1 are the two unicast ones. GoBGP would otherwise keep tables for two dozen.
	global := &api.Global{Asn: settings.AS, RouterId: settings.RouterID.String(), ListenPort: int32(settings.Port), Families: []uint32{0, 1}}
	for _, family := range kernel.Families {
		if addr := *settings.Listen.Of(family); addr.IsValid() {
			global.ListenAddresses = append(global.ListenAddresses, addr.String())
		}
	}
	err := s.server.StartBgp(ctx, &api.StartBgpRequest{Global: global})
	if err == nil {
		err = errors.Join(s.assignPolicies(ctx), s.monitor.watch(ctx, s.server))
	}
	if err == nil {
		return s, nil
	}
	if s.stop(true); errors.Is(err, unix.EADDRINUSE) {
		return nil, fmt.Errorf("open the BGP port: %w; stop the other BGP daemon, or set listenPort in a BGPConfiguration", err)
	}
	return nil, fmt.Errorf("start BGP: %w", err)
}

func (s *speaker) assignPolicies(ctx context.Context) error {
	err := s.server.SetPolicies(ctx, compilePolicies(new(peering.Plan)))
	for _, assignment := range []*api.PolicyAssignment{
		{Policies: []*api.Policy{{Name: importPolicy}},
			Direction: api.PolicyDirection_POLICY_DIRECTION_IMPORT, DefaultAction: api.RouteAction_ROUTE_ACTION_ACCEPT},
		{Policies: []*api.Policy{{Name: exportPolicy}},
			Direction: api.PolicyDirection_POLICY_DIRECTION_EXPORT, DefaultAction: api.RouteAction_ROUTE_ACTION_REJECT},
	} {
		err = errors.Join(err, s.server.SetPolicyAssignment(ctx, &api.SetPolicyAssignmentRequest{Assignment: assignment}))
	}
	return err
}

// stop closes the sessions and the port. If it is graceful, peers keep the node's own routes for their restart time.
//
// An agent that exits must not call it: GoBGP ends one session after another, and withdraws the routes of each from the rest.
func (s *speaker) stop(graceful bool) {
	s.endWatch()
	_ = s.server.StopBgp(context.Background(), &api.StopBgpRequest{AllowGracefulRestart: graceful}) // It has no peer that it cannot delete.
	s.server.Stop()
}

// converge applies a plan. While deferring is true, it should be called again soon.
func (s *speaker) converge(ctx context.Context, plan *peering.Plan) (err error) {
	if plan != s.applied {
		if err = s.apply(ctx, plan); err == nil {
			s.applied = plan
		}
	}
	return errors.Join(err, s.resend(ctx))
}

// apply changes what differs from a plan, in an order that never leaves a peer or a route without its policy.
func (s *speaker) apply(ctx context.Context, plan *peering.Plan) (err error) {
	wanted := map[netip.Addr]peering.Session{}
	for _, session := range plan.Sessions {
		wanted[session.Peer.Addr()] = session
	}
	for addr, connection := range s.connections {
		if session, found := wanted[addr]; !found || session.Fault == "" && session.Connection != connection {
			err = errors.Join(err, s.removePeer(ctx, connection))
		}
	}
	if err := cmp.Or(err, s.withdraw(plan.Routes)); err != nil {
		return err
	} else if err := s.setPolicies(ctx, plan); err != nil {
		return err
	} else if err := s.originate(plan.Routes); err != nil {
		return err
	}
	deferral := s.deferral(plan)
	for _, session := range plan.Sessions {
		if _, runs := s.connections[session.Peer.Addr()]; !runs && session.Fault == "" {
			err = cmp.Or(err, s.addPeer(ctx, session.Connection, deferral))
		}
	}
	s.starting = false
	return err
}

// deferral returns how long a new session waits for the others before it is sent any routes. With 0 it is no restart.
func (s *speaker) deferral(plan *peering.Plan) uint32 {
	// Routes pass between any two sessions but plain internal ones.
	passesOn := func(one peering.Session) bool { return !one.Internal() || one.ClusterID.IsValid() }
	switch {
	case !s.starting:
		return 0
	case s.resumed && slices.ContainsFunc(plan.Sessions, passesOn):
		return transitDeferral
	}
	return shortDeferral
}

func (s *speaker) setPolicies(ctx context.Context, plan *peering.Plan) error {
	if policies := compilePolicies(plan); !proto.Equal(policies, s.policies) {
		if err := s.server.SetPolicies(ctx, policies); err != nil {
			return fmt.Errorf("set the BGP policies: %w", err)
		}
		s.policies = policies
	}
	before := s.plan
	if s.plan = plan; before == nil {
		return nil
	}
	former := map[netip.Addr]string{}
	for _, session := range before.Sessions {
		former[session.Peer.Addr()] = session.Policy
	}
	var err error
	var reimported bool
	for _, session := range plan.Sessions {
		addr := session.Peer.Addr()
		was, now := before.Policies[former[addr]], plan.Policies[session.Policy]
		if _, runs := s.connections[addr]; !runs {
			continue
		} else if !reflect.DeepEqual(was.Import, now.Import) {
			err, reimported = errors.Join(err, s.softReset(ctx, addr, api.ResetPeerRequest_DIRECTION_IN)), true
		}
		if was.NextHop != now.NextHop || !reflect.DeepEqual(was.Export, now.Export) {
			s.monitor.askResend(addr)
		}
	}
	// With ADD-PATH, GoBGP does not withdraw a path that has changed so that the export policy rejects it.
	if reimported || before.LocalPref != plan.LocalPref || !reflect.DeepEqual(before.Export, plan.Export) {
		for addr := range s.connections {
			s.monitor.askResend(addr)
		}
	}
	return err
}

// resend sends all routes again to the peers that may lack some: after a change of policy, and after a session has come up,
// since GoBGP loses a change that is made in that very moment.
func (s *speaker) resend(ctx context.Context) (err error) {
	s.deferring = false
	for _, addr := range s.monitor.takeResends() {
		var peer *api.Peer
		err = errors.Join(err, s.server.ListPeer(ctx, &api.ListPeerRequest{Address: addr.String()}, func(found *api.Peer) { peer = found }))
		switch {
		case peer == nil:
		case peer.GetGracefulRestart().GetLocalRestarting(), peer.GetState().GetSessionState() != api.PeerState_SESSION_STATE_ESTABLISHED:
			// It would get End-of-RIB too early.
			s.monitor.askResend(addr)
			s.deferring = true
		default:
			err = errors.Join(err, s.softReset(ctx, addr, api.ResetPeerRequest_DIRECTION_OUT))
		}
	}
	return err
}

func (s *speaker) softReset(ctx context.Context, addr netip.Addr, direction api.ResetPeerRequest_Direction) error {
	if err := s.server.ResetPeer(ctx, &api.ResetPeerRequest{Address: addr.String(), Soft: true, Direction: direction}); err != nil {
		return fmt.Errorf("apply the policy of BGP peer %s: %w", addr, err)
	}
	return nil
}

// withdraw removes the originated routes that are not among the wanted ones, which are in order.
func (s *speaker) withdraw(wanted []peering.Route) error {
	for prefix, route := range s.routes {
		if _, stays := slices.BinarySearchFunc(wanted, prefix, peering.Route.Compare); stays {
			continue
		} else if err := s.server.DeletePath(apiutil.DeletePathRequest{Paths: []*apiutil.Path{pathOf(route)}}); err != nil {
			return fmt.Errorf("withdraw %s: %w", prefix, err)
		}
		delete(s.routes, prefix)
	}
	return nil
}

func (s *speaker) originate(wanted []peering.Route) error {
	for _, route := range wanted {
		if s.routes[route.Prefix] == route {
			continue
		} else if _, err := s.server.AddPath(apiutil.AddPathRequest{Paths: []*apiutil.Path{pathOf(route)}}); err != nil {
			return fmt.Errorf("advertise %s: %w", route.Prefix, err)
		}
		s.routes[route.Prefix] = route
	}
	return nil
}

// pathOf leaves the next hop to each session. The policies know a route from the kernel by its ORIGIN.
//
// GoBGP sends most peers only its best path, so no learned one may outrank this. The export policy sets the real LOCAL_PREF.
func pathOf(route peering.Route) *apiutil.Path {
	origin := bgp.BGP_ORIGIN_ATTR_TYPE_IGP
	if route.Source == peering.Kernel {
		origin = bgp.BGP_ORIGIN_ATTR_TYPE_INCOMPLETE
	}
	// These fail only for a prefix or an address that is not valid.
	nlri, _ := bgp.NewIPAddrPrefix(route.Prefix)
	nextHop, _ := bgp.NewPathAttributeNextHop(kernel.FamilyOf(route.Prefix.Addr()).Any())
	return &apiutil.Path{Family: familyOf(route.Prefix.Addr()), Nlri: nlri, Attrs: []bgp.PathAttributeInterface{
		bgp.NewPathAttributeOrigin(origin), nextHop, bgp.NewPathAttributeLocalPref(math.MaxUint32),
	}}
}
