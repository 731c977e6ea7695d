package wireguard

import (
	"log/slog"
	"maps"
	"net"
	"net/netip"
	"slices"
	"testing"
	"time"

	"golang.zx2c4.com/wireguard/conn"
	wg "golang.zx2c4.com/wireguard/device"
	"golang.zx2c4.com/wireguard/tun/tuntest"
	"golang.zx2c4.com/wireguard/wgctrl/wgtypes"
	"pgregory.net/rapid"

	"github.com/cleatnet/cleat/internal/agent/mesh"
	"github.com/cleatnet/cleat/internal/base/kernel"
)

func remote(subnet, address, key byte) mesh.TunnelPeer {
	return mesh.TunnelPeer{
		Subnet:   netip.PrefixFrom(netip.AddrFrom4([4]byte{10, 0, subnet, 0}), 24),
		Endpoint: netip.AddrPortFrom(netip.AddrFrom4([4]byte{192, 0, 2, address}), 51820),
		Key:      [32]byte{key},
	}
}

func bySubnet(remotes []mesh.TunnelPeer) map[netip.Prefix]mesh.TunnelPeer {
	indexed := map[netip.Prefix]mesh.TunnelPeer{}
	for _, r := range remotes {
		indexed[r.Subnet] = r
	}
	return indexed
}

// offline is wireguard-go with no link and no socket.
type offline struct{ *embedded }

func (o offline) configure(config wgtypes.Config) error { return o.IpcSet(encodeConfig(config)) }

// TestDeviceConverges changes what is wanted, tampers and restarts at random, against the real wireguard-go.
func TestDeviceConverges(t *testing.T) {
	defer slog.SetDefault(slog.Default())
	slog.SetDefault(slog.New(slog.DiscardHandler))
	link := &mtuTUN{Device: tuntest.NewChannelTUN().TUN()}
	implementation := offline{&embedded{Device: wg.NewDevice(link, conn.NewDefaultBind(), wg.NewLogger(wg.LogLevelSilent, ""))}}
	defer implementation.Close()
	sameSettings := peerSettings{wgtypes.Key{9}, 25 * time.Second}
	small := rapid.ByteRange(1, 4)
	rapid.Check(t, func(t *rapid.T) {
		must := func(err error) {
			if err != nil {
				t.Fatal(err)
			}
		}
		implementation.RemoveAllPeers()
		d, want := device{implementation: implementation, peers: newPeers(0, sameSettings)}, map[netip.Prefix]mesh.TunnelPeer{}
		for range 12 {
			r := remote(small.Draw(t, "subnet"), small.Draw(t, "address"), small.Draw(t, "key"))
			switch rapid.SampledFrom([]string{"add", "add", "remove", "tamper", "restart"}).Draw(t, "step") {
			case "add":
				want[r.Subnet] = r
			case "remove":
				delete(want, r.Subnet)
			case "tamper":
				must(implementation.configure(wgtypes.Config{Peers: []wgtypes.PeerConfig{rapid.SampledFrom([]wgtypes.PeerConfig{
					{PublicKey: r.Key, Remove: true},
					{PublicKey: r.Key, PresharedKey: new(wgtypes.Key)},
					{PublicKey: r.Key, Endpoint: net.UDPAddrFromAddrPort(r.Endpoint)},
					{PublicKey: r.Key, AllowedIPs: []net.IPNet{*kernel.IPNet(r.Subnet)}},
				}).Draw(t, "how")}}))
			case "restart":
				d.peers = newPeers(0, sameSettings)
			}
			_, err := d.readState()
			must(err)
			have := bySubnet(d.peers.list())
			add := slices.DeleteFunc(slices.Collect(maps.Values(want)), func(r mesh.TunnelPeer) bool { return have[r.Subnet] == r })
			remove := slices.DeleteFunc(d.peers.list(), func(r mesh.TunnelPeer) bool { return want[r.Subnet].Subnet.IsValid() })
			slices.SortFunc(add, func(a, b mesh.TunnelPeer) int { return a.Subnet.Compare(b.Subnet) })
			must(d.change(add, remove))

			state, err := d.readState()
			must(err)
			if got := bySubnet(d.peers.list()); !maps.Equal(got, want) {
				t.Fatalf("remotes are %v, want %v", got, want)
			}
			// Each key has one endpoint, and exactly the subnets that are wanted there.
			keys := map[wgtypes.Key]bool{}
			for _, r := range want {
				keys[r.Key] = true
			}
			for _, live := range state.Peers {
				var got, wanted []netip.Prefix
				for _, allowed := range live.AllowedIPs {
					got = append(got, kernel.Prefix(&allowed))
				}
				for _, r := range want {
					if r.Key == live.PublicKey && r.Endpoint.String() == live.Endpoint.String() {
						wanted = append(wanted, r.Subnet)
					}
				}
				if len(got) == 0 || len(got) != len(wanted) || !within(got, wanted) || live.PresharedKey != sameSettings.psk || len(state.Peers) != len(keys) {
					t.Fatalf("the device has %v, want %v", state.Peers, want)
				}
			}
		}
	})
}

func TestSharedKeyStaysWithTheFirst(t *testing.T) {
	table, first, clone := newPeers(0, peerSettings{}), remote(1, 1, 1), remote(2, 2, 1)
	table.change([]mesh.TunnelPeer{first}, nil, time.Now())
	if got := table.change([]mesh.TunnelPeer{clone}, nil, time.Now())[0]; got.Endpoint != nil || got.ReplaceAllowedIPs || len(got.AllowedIPs) != 1 {
		t.Errorf("the clone changed the first's peer: %+v", got)
	}
	if got := table.change(nil, []mesh.TunnelPeer{first}, time.Now())[0]; got.Remove || got.Endpoint.String() != clone.Endpoint.String() {
		t.Errorf("the clone did not take over: %+v", got)
	}
}

func TestRoamingIsLeftAloneWhileTheSessionLives(t *testing.T) {
	table, published, now := newPeers(0, peerSettings{}), remote(1, 1, 1), time.Now()
	roamed := []wgtypes.Peer{{
		PublicKey: published.Key, Endpoint: net.UDPAddrFromAddrPort(remote(1, 2, 1).Endpoint),
		AllowedIPs: []net.IPNet{*kernel.IPNet(published.Subnet)}, LastHandshakeTime: now,
	}}
	table.observe(roamed, now)
	if got := table.change([]mesh.TunnelPeer{published}, nil, now)[0]; got.Endpoint != nil || got.ReplaceAllowedIPs {
		t.Errorf("adopting disturbed the peer: %+v", got)
	}
	if table.observe(roamed, now.Add(time.Minute)); table.list()[0] != published {
		t.Error("roaming counts as drift")
	}
	if table.observe(roamed, now.Add(time.Hour)); table.list()[0] == published {
		t.Error("a dead session keeps its endpoint")
	}
}

func TestOnlyAReturningPeerIsGreeted(t *testing.T) {
	table, one, now := newPeers(0, peerSettings{}), []mesh.TunnelPeer{remote(1, 1, 1)}, time.Now()
	if got := table.change(one, nil, now); len(got) != 1 {
		t.Errorf("a new peer got %+v", got)
	}
	table.change(nil, one, now)
	if got := table.change(one, nil, now); len(got) != 2 || *got[0].PersistentKeepaliveInterval == 0 || *got[1].PersistentKeepaliveInterval != 0 {
		t.Errorf("a returning peer got %+v", got)
	}
}
