package bgp

import (
	"encoding/json"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"github.com/osrg/gobgp/v4/api"
	"github.com/osrg/gobgp/v4/pkg/apiutil"
	"github.com/osrg/gobgp/v4/pkg/packet/bgp"

	"github.com/cleatnet/cleat/internal/cluster/calico"
	"github.com/cleatnet/cleat/internal/cluster/calico/peering"
	"github.com/cleatnet/cleat/internal/cluster/kube"
	"github.com/cleatnet/cleat/internal/testkit/expect"
	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

func object[S any](t *testing.T, name, spec string, args ...any) (one calico.Object[S]) {
	if err := json.Unmarshal(fmt.Appendf(nil, `{"metadata": {"name": %q}, "spec": %s}`, name, fmt.Sprintf(spec, args...)), &one); err != nil {
		t.Fatal(err)
	}
	return one
}

// pathsTo describes each path that a speaker has to a prefix.
func pathsTo(t *testing.T, s *speaker, prefix string) (all []string) {
	if err := s.server.ListPath(apiutil.ListPathRequest{
		TableType: api.TableType_TABLE_TYPE_GLOBAL, Family: bgp.RF_IPv4_UC, Prefixes: []*apiutil.LookupPrefix{{Prefix: prefix}},
	}, func(_ bgp.NLRI, paths []*apiutil.Path) {
		for _, one := range paths {
			all = append(all, fmt.Sprint(one.Attrs))
		}
	}); err != nil {
		t.Fatal(err)
	}
	return all
}

// TestSpeakers has two pairs of reflectors on the loopback link. The first pair has a client, and the second a router in another AS.
func TestSpeakers(t *testing.T) {
	free, err := new(net.ListenConfig).Listen(t.Context(), "tcp4", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer free.Close()
	cluster := peering.Cluster{Nodes: map[string]*calico.Node{}, Objects: peering.Objects{
		Configurations: []calico.Object[peering.Configuration]{
			object[peering.Configuration](t, "default", `{"nodeToNodeMeshEnabled": false, "bindMode": "NodeIP", "listenPort": %d}`,
				free.Addr().(*net.TCPAddr).Port),
			object[peering.Configuration](t, "node.client", `{"prefixAdvertisements": [{"cidr": "10.0.2.0/23", "communities": [%q]},
				{"cidr": "10.0.4.0/24", "communities": [%q]}]}`, noExport, noAdvertise),
		},
		Peers: []calico.Object[peering.Peer]{
			object[peering.Peer](t, "reflectors", `{"nodeSelector": "has(pair)", "peerSelector": "has(pair)"}`),
			object[peering.Peer](t, "client", `{"node": "client", "peerSelector": "pair == '1'"}`),
			object[peering.Peer](t, "router", `{"node": "router", "peerSelector": "pair == '2'"}`),
		},
	}, Pools: []calico.Object[calico.Pool]{object[calico.Pool](t, "pool", `{"cidr": "10.0.0.0/16"}`)}}
	for i, name := range []string{"1a", "1b", "2a", "2b", "client", "router"} {
		node := calico.NodeOf(name, new(kube.Description))
		node.Address.V4 = netip.PrefixFrom(netip.AddrFrom4([4]byte{127, 0, 0, byte(2 + i)}), 8)
		if cluster.Nodes[name] = node; i < 4 {
			node.Labels, node.ClusterID = map[string]string{"pair": name[:1]}, netip.MustParseAddr("244.0.0."+name[:1])
		}
	}
	cluster.Nodes["router"].ASNumber = 65000
	const plain, notExported, contested, notAdvertised = "10.0.1.0/24", "10.0.2.0/24", "10.0.3.0/24", "10.0.4.0/24"
	give := func(node string, blocks ...string) {
		for _, block := range blocks {
			cluster.Affinities = append(cluster.Affinities, object[calico.Affinity](t, block, `{"cidr": %q, "node": %q}`, block, node))
		}
	}
	give("2a", contested)
	give("client", plain, notExported, contested, notAdvertised)

	speakers := map[string]*speaker{}
	await := func(what string, cond func(name string, s *speaker) bool) {
		t.Helper()
		nettest.Eventually(t, what, func() bool {
			done := true
			for name, node := range cluster.Nodes {
				plan, err := cluster.PlanFor(node)
				if err == nil && speakers[name] == nil {
					if speakers[name], err = startSpeaker(plan.Speaker, false, func() {}); err == nil {
						t.Cleanup(func() { speakers[name].stop(false) })
					}
				}
				if err != nil {
					t.Fatal(err)
				} else if name == "client" {
					plan.LocalPref.V4++
				}
				// GoBGP waits for seconds after two connections have crossed.
				for i, session := range plan.Sessions {
					plan.Sessions[i].Passive = session.Node < name
				}
				if err := speakers[name].converge(t.Context(), plan); err != nil {
					t.Fatal(err)
				}
				done = done && speakers[name].monitor.hasHeardFrom(plan.Sessions) && cond(name, speakers[name])
			}
			return done
		})
	}
	await("the client's routes", func(name string, s *speaker) bool {
		if name == "router" {
			// The reflector 2a advertises its own block, although the client's path to that is the better one.
			return len(pathsTo(t, s, plain)) == 2 && len(pathsTo(t, s, contested)) == 1 && len(pathsTo(t, s, notExported)) == 0
		}
		return len(pathsTo(t, s, plain)) > 0 && len(pathsTo(t, s, notExported)) > 0 && len(pathsTo(t, s, contested)) > 1
	})
	expect.Equal(t, "the paths with NO_ADVERTISE", []int{len(pathsTo(t, speakers["1a"], notAdvertised)), len(pathsTo(t, speakers["2a"], notAdvertised))},
		[]int{1, 0})
	expect.Lacks(t, strings.Join(slices.Concat(pathsTo(t, speakers["router"], plain), pathsTo(t, speakers["client"], contested)), "\n"),
		fmt.Sprint(reflectedBy))
	expect.Contains(t, strings.Join(pathsTo(t, speakers["client"], contested), "\n"), "LocalPref: 2147482623")

	cluster.Affinities = nil
	await("the routes to be withdrawn", func(_ string, s *speaker) bool { return len(pathsTo(t, s, plain))+len(pathsTo(t, s, contested)) == 0 })
}
