package bgp

import (
	"context"
	"errors"
	"fmt"
	"math"
	"net/netip"

	"github.com/osrg/gobgp/v4/api"
	"github.com/osrg/gobgp/v4/pkg/packet/bgp"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cluster/calico/peering"
)

func (s *speaker) addPeer(ctx context.Context, c peering.Connection, deferral uint32) error {
	addr := c.Peer.Addr()
	s.monitor.add(c)
	if err := s.server.AddPeer(ctx, &api.AddPeerRequest{Peer: peerOf(c, deferral)}); err != nil {
		s.monitor.remove(addr)
		return fmt.Errorf("add the BGP peer %s: %w", addr, err)
	}
	s.connections[addr] = c
	if refusal := s.monitor.keyRefusal(addr); refusal != "" {
		// GoBGP would go on, and accept the peer with no password.
		return errors.Join(fmt.Errorf("set the password of BGP peer %s: %s; the kernel needs CONFIG_TCP_MD5SIG, "+
			"and for many peers a larger net.core.optmem_max", addr, refusal), s.removePeer(ctx, c))
	}
	return nil
}

// removePeer sends a Cease, so that the peer drops the node's routes at once.
func (s *speaker) removePeer(ctx context.Context, c peering.Connection) (err error) {
	addr := c.Peer.Addr()
	if c.Password != "" {
		// Only an update takes the key off the listening socket, where it would shut out a later session with no password.
		down := peerOf(c, 0)
		down.Conf.AuthPassword, down.Conf.AdminDown = "", true
		_, err = s.server.UpdatePeer(ctx, &api.UpdatePeerRequest{Peer: down})
	}
	if err := errors.Join(err, s.server.DeletePeer(ctx, &api.DeletePeerRequest{Address: addr.String()})); err != nil {
		return fmt.Errorf("remove the BGP peer %s: %w", addr, err)
	}
	delete(s.connections, addr)
	s.monitor.remove(addr)
	return nil
}

func familyOf(addr netip.Addr) bgp.Family {
	return kernel.Pick(kernel.FamilyOf(addr), bgp.RF_IPv4_UC, bgp.RF_IPv6_UC)
}

// peerOf offers what Calico's BIRD does: multihop, graceful restart, and ADD-PATH.
func peerOf(c peering.Connection, deferral uint32) *api.Peer {
	family := familyOf(c.Peer.Addr())
	peer := &api.Peer{
		Conf: &api.PeerConf{
			NeighborAddress: c.Peer.Addr().String(), PeerAsn: c.AS, LocalAsn: c.LocalAS,
			AuthPassword: c.Password, AllowOwnAsn: math.MaxUint8, // The import policy rejects loops: see asLoops.
		},
		Transport: &api.Transport{RemotePort: uint32(c.Peer.Port()), PassiveMode: c.Passive},
		Timers: &api.Timers{Config: &api.TimersConfig{
			ConnectRetry: connectRetry, KeepaliveInterval: uint64(c.Keepalive),
			HoldTime: min(max(holdTime, 3*uint64(c.Keepalive)), math.MaxUint16),
		}},
		GracefulRestart: &api.GracefulRestart{
			Enabled: true, RestartTime: uint32(c.RestartTime), LocalRestarting: deferral > 0, DeferralTime: deferral,
		},
		AfiSafis: []*api.AfiSafi{{
			Config: &api.AfiSafiConfig{
				Family: &api.Family{Afi: api.Family_Afi(family.Afi()), Safi: api.Family_Safi(family.Safi())}, Enabled: true,
			},
			MpGracefulRestart: &api.MpGracefulRestart{Config: &api.MpGracefulRestartConfig{Enabled: true}},
			AddPaths:          &api.AddPaths{Config: &api.AddPathsConfig{Receive: true}},
		}},
	}
	if c.AllPaths {
		peer.AfiSafis[0].AddPaths.Config.SendMax = math.MaxUint8
	}
	if c.Local.IsValid() {
		peer.Transport.LocalAddress = c.Local.String()
	}
	if c.TTLSecurity > 0 {
		peer.TtlSecurity = &api.TtlSecurity{Enabled: true, TtlMin: 256 - uint32(c.TTLSecurity)}
	} else {
		peer.EbgpMultihop = &api.EbgpMultihop{Enabled: true, MultihopTtl: 64}
	}
	if c.ClusterID.IsValid() {
		peer.RouteReflector = &api.RouteReflector{RouteReflectorClient: true, RouteReflectorClusterId: c.ClusterID.String()}
	}
	return peer
}
