package peering

import (
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cluster/calico"
	"github.com/cleatnet/cleat/internal/cluster/kube"
)

func add[S any](t *testing.T, objects *[]calico.Object[S], name, spec string) {
	var one calico.Object[S]
	if err := json.Unmarshal(fmt.Appendf(nil, `{"metadata": {"name": %q}, "spec": %s}`, name, spec), &one); err != nil {
		t.Fatal(err)
	}
	*objects = append(*objects, one)
}

// clusterOf reads objects that are each written as "Kind name JSON". The nodes a, b and c exist unless they are given. A node's
// JSON has its annotations without their prefix, and its labels.
func clusterOf(t *testing.T, objects ...string) Cluster {
	c := Cluster{Nodes: map[string]*calico.Node{}, AwaitsBIRD: true, Secret: func(name string) (map[string][]byte, error) {
		switch name {
		case "bgp":
			return map[string][]byte{"key": []byte("secret"), "long": make([]byte, 81)}, nil
		case "forbidden":
			return nil, errors.New("forbidden")
		}
		return nil, ErrNoSecret
	}}
	for _, text := range append([]string{
		`Node a {"IPv4Address": "10.0.0.2/24"}`, `Node b {"IPv4Address": "10.0.0.10/24"}`, `Node c {"IPv4Address": "10.0.0.3/24"}`,
	}, objects...) {
		words := strings.SplitN(text, " ", 3)
		switch name, spec := words[1], words[2]; words[0] {
		case "Node":
			d := &kube.Description{Calico: map[string]string{}}
			if err := json.Unmarshal([]byte(spec), &d.Labels); err != nil {
				t.Fatal(err)
			}
			for key, value := range d.Labels {
				d.Calico[kube.CalicoPrefix+key] = value
			}
			c.Nodes[name] = calico.NodeOf(name, d)
		case "Config":
			add(t, &c.Configurations, name, spec)
		case "Peer":
			add(t, &c.Peers, name, spec)
		case "Filter":
			add(t, &c.Filters, name, spec)
		case "Pool":
			add(t, &c.Pools, name, spec)
		case "Block":
			add(t, &c.Blocks, name, spec)
		case "Affinity":
			add(t, &c.Affinities, name, spec)
		case "Pod":
			c.Pods = append(c.Pods, netip.MustParsePrefix(spec))
		case "Service":
			c.Services = append(c.Services, Service{})
			if err := json.Unmarshal([]byte(spec), &c.Services[len(c.Services)-1]); err != nil {
				t.Fatal(err)
			}
		default:
			t.Fatalf("unknown kind: %s", text)
		}
	}
	c.Host = Host{
		Routes: []HostRoute{
			{Prefix: netip.MustParsePrefix("0.0.0.0/0"), Link: "eth0"},
			{Prefix: netip.MustParsePrefix("10.96.0.1/32"), Link: "kube-ipvs0", Connected: true},
			{Prefix: netip.MustParsePrefix("172.16.0.1/32"), Link: "lo", Connected: true},
			{Prefix: netip.MustParsePrefix("192.168.0.5/32"), Link: "cali1"},
		},
		LinkTo: func(addr netip.Addr) string {
			return map[bool]string{true: "eth0", false: "eth1"}[addr.As16()[13] == 0]
		},
	}
	return c
}

func planOfA(t *testing.T, objects ...string) *Plan {
	t.Helper()
	c := clusterOf(t, objects...)
	plan, err := c.PlanFor(c.Nodes["a"])
	if err != nil {
		t.Fatal(err)
	}
	return plan
}

// brief prints the fields that are not zero.
func brief(t *testing.T, value any, leaveOut ...string) string {
	var fields map[string]any
	text, _ := json.Marshal(value)
	decoder := json.NewDecoder(strings.NewReader(string(text)))
	decoder.UseNumber()
	if err := decoder.Decode(&fields); err != nil {
		t.Fatal(err)
	}
	var words []string
	for name, field := range fields {
		word := fmt.Sprint(name, "=", field)
		if !slices.Contains([]string{"", "0", "false", "<nil>"}, fmt.Sprint(field)) && !slices.Contains(leaveOut, word) {
			words = append(words, strings.TrimSuffix(word, "=true"))
		}
	}
	slices.Sort(words)
	return strings.NewReplacer("map[Max:", "{", " Min:", " ", " Network:", " ").Replace(strings.Join(words, " "))
}

func equal(t *testing.T, got, want []string) {
	t.Helper()
	if diff := cmp.Diff(want, got, cmpopts.EquateEmpty()); diff != "" {
		t.Errorf("(-want +got)\n%s", diff)
	}
}

const noMesh = `Config default {"nodeToNodeMeshEnabled": false}`

func TestSessions(t *testing.T) {
	for name, test := range map[string]struct{ objects, want []string }{
		"in the mesh, the address that is greater as text connects": {nil, []string{
			"Node=c Passive Peer=10.0.0.3:179 Source=(mesh)", "Node=b Peer=10.0.0.10:179 Source=(mesh)",
		}},
		"no mesh": {[]string{noMesh}, nil},
		"the mesh has each family that both nodes have, and leaves out reflectors and nodes with no address": {[]string{
			`Node a {"IPv4Address": "10.0.0.2/24", "IPv6Address": "fd00::2/64"}`, `Node b {"IPv6Address": "fd00::1/64"}`,
			`Node c {"IPv4Address": "10.0.0.3/24", "RouteReflectorClusterID": "1.1.1.1"}`, `Node d {}`, `Node twin {"IPv4Address": "10.0.0.2/24"}`,
		}, []string{"Local=fd00::2 Node=b Peer=[fd00::1]:179 Source=(mesh)"}},
		"AS numbers, ports and the mesh's settings": {[]string{
			`Config default {"asNumber": "1.1", "listenPort": 1179, "nodeMeshMaxRestartTime": "1m", "nodeMeshPassword": {"secretKeyRef": {"name": "bgp", "key": "key"}}}`,
			`Config node.b {"listenPort": 2179}`, `Node c {"IPv4Address": "10.0.0.3/24", "ASNumber": "7"}`,
		}, []string{
			"AS=7 LocalAS=65537 Node=c Passive Password=secret Peer=10.0.0.3:1179 RestartTime=60 Source=(mesh)",
			"AS=65537 LocalAS=65537 Node=b Password=secret Peer=10.0.0.10:2179 RestartTime=60 Source=(mesh)",
		}},
		"a router": {[]string{noMesh, `Peer tor {"peerIP": "10.9.0.1:200", "asNumber": 4200000000, "localASNumber": 9, "sourceAddress": "None",
			"maxRestartTime": "30s", "keepaliveTime": "2s", "ttlSecurity": 2, "numAllowedLocalASNumbers": 3, "reachableBy": "10.0.0.1"}`,
			`Peer elsewhere {"node": "b", "peerIP": "10.9.0.2"}`, `Peer unselected {"nodeSelector": "has(rack)", "peerIP": "10.9.0.3"}`,
		}, []string{"AS=4200000000 AllowLocalAS=3 Gateway=10.0.0.1 Keepalive=2 LocalAS=9 Peer=10.9.0.1:200 RestartTime=30 Source=tor TTLSecurity=2"}},
		"a client of a reflector": {[]string{noMesh, `Node b {"IPv4Address": "10.0.0.10/24", "RouteReflectorClusterID": "1.1.1.1"}`,
			`Peer rr {"peerSelector": "has(RouteReflectorClusterID)"}`,
		}, []string{"Node=b Peer=10.0.0.10:179 Reflector Source=rr"}},
		"a reflector has the reverse peerings, and its twin is no client": {[]string{
			`Node a {"IPv4Address": "10.0.0.2/24", "RouteReflectorClusterID": "1.1.1.1"}`, `Node b {"IPv4Address": "10.0.0.10/24", "RouteReflectorClusterID": "1.1.1.1"}`,
			`Peer rr {"peerSelector": "has(RouteReflectorClusterID)"}`, `Peer tor {"peerIP": "10.9.0.1", "asNumber": 1}`,
		}, []string{"ClusterID=1.1.1.1 Node=c Peer=10.0.0.3:179 Source=rr", "Node=b Peer=10.0.0.10:179 Reflector Source=rr", "AS=1 Peer=10.9.0.1:179 Source=tor"}},
		"a peer that is this node by address is reversed, unless that is manual or its AS is another": {[]string{noMesh,
			`Peer one {"node": "b", "peerIP": "10.0.0.2", "asNumber": 64512}`, `Peer manual {"node": "c", "peerIP": "10.0.0.2", "reversePeering": "Manual"}`,
			`Peer other {"node": "c", "peerIP": "10.0.0.2", "asNumber": 1}`,
		}, []string{"Node=b Peer=10.0.0.10:179 Source=one"}},
		"a peer of all nodes outranks the mesh, which outranks a node's own": {[]string{
			`Peer all {"peerIP": "10.0.0.3", "keepaliveTime": "5s"}`, `Peer own {"node": "a", "peerIP": "10.0.0.10", "keepaliveTime": "5s"}`,
		}, []string{"Keepalive=5 Node=c Passive Peer=10.0.0.3:179 Source=all", "Node=b Peer=10.0.0.10:179 Source=(mesh)"}},
		"no session starts without its password or its family": {[]string{noMesh,
			`Peer p1 {"peerIP": "10.9.0.1", "password": {"secretKeyRef": {"name": "none", "key": "key"}}}`,
			`Peer p2 {"peerIP": "10.9.0.2", "password": {"secretKeyRef": {"name": "bgp", "key": "none"}}}`,
			`Peer p3 {"peerIP": "10.9.0.3", "password": {"secretKeyRef": {"name": "bgp", "key": "long"}}}`,
			`Peer p4 {"peerIP": "10.9.0.4", "password": {"secretKeyRef": {"name": "none", "key": "key", "optional": true}}}`,
			`Peer p5 {"peerIP": "10.9.0.5", "password": {"secretKeyRef": {"name": "forbidden", "key": "key", "optional": true}}}`,
			`Peer p6 {"peerIP": "[fd00::1]:179"}`,
		}, []string{
			"Fault=its password is in the Secret none: it does not exist Peer=10.9.0.1:179 Source=p1",
			`Fault=its password's Secret bgp has no key "none"; add that Peer=10.9.0.2:179 Source=p2`,
			"Fault=its password in the Secret bgp is longer than TCP MD5's limit of 80 bytes Peer=10.9.0.3:179 Source=p3",
			"Peer=10.9.0.4:179 Source=p4",
			"Fault=its password is in the Secret forbidden: forbidden Peer=10.9.0.5:179 Source=p5",
			"Fault=this node has no IPv6 address; give the BGPPeer a nodeSelector, or the node an address Peer=[fd00::1]:179 Source=p6",
		}},
	} {
		t.Run(name, func(t *testing.T) {
			var got []string
			for _, session := range planOfA(t, test.objects...).Sessions {
				got = append(got, brief(t, session, "AS=64512", "LocalAS=64512", "Local=10.0.0.2", "RestartTime=120", "AllPaths=true"))
			}
			equal(t, got, test.want)
		})
	}
}

func TestMeshRunsOnlyWhereItServes(t *testing.T) {
	const vxlan, vxlanV6 = `Pool four {"cidr": "10.1.0.0/16", "vxlanMode": "CrossSubnet"}`, `Pool six {"cidr": "fd01::/64", "vxlanMode": "Always"}`
	both := []string{"10.0.0.1", "fd00::1"}
	for name, test := range map[string]struct {
		awaitsBIRD    bool
		objects, want []string
	}{
		"VXLAN":                     {false, []string{vxlan, vxlanV6}, nil},
		"a pool for load balancers": {false, []string{vxlan, `Pool lb {"cidr": "10.2.0.0/24", "allowedUses": ["LoadBalancer"]}`}, nil},
		"beside BIRD":               {true, []string{vxlan}, both},
		"another node's router":     {false, []string{vxlan, vxlanV6, `Peer tor {"node": "b", "peerIP": "10.9.0.1"}`}, both},
		"a disabled IPIP pool":      {false, []string{vxlan, `Pool old {"cidr": "10.2.0.0/16", "ipipMode": "Always", "disabled": true}`}, both[:1]},
		"no tunnel for IPv6":        {false, []string{vxlan, `Pool six {"cidr": "fd01::/64"}`}, both[1:]},
	} {
		t.Run(name, func(t *testing.T) {
			c := clusterOf(t, append(test.objects, `Node a {"IPv4Address": "10.0.0.2/24", "IPv6Address": "fd00::2/64"}`,
				`Node b {"IPv4Address": "10.0.0.1/24", "IPv6Address": "fd00::1/64"}`, `Node c {}`)...)
			c.AwaitsBIRD = test.awaitsBIRD
			plan, err := c.PlanFor(c.Nodes["a"])
			if err != nil {
				t.Fatal(err)
			}
			var got []string
			for _, session := range plan.Sessions {
				got = append(got, session.Peer.Addr().String())
			}
			equal(t, got, test.want)
		})
	}
}

func TestSpeaker(t *testing.T) {
	equal(t, []string{
		brief(t, planOfA(t).Speaker),
		brief(t, planOfA(t, `Node a {"IPv6Address": "fd00::2/64"}`, `Config default {"bindMode": "NodeIP"}`, `Config node.a {"listenPort": 1179}`).Speaker),
	}, []string{
		"AS=64512 Listen=map[V4:0.0.0.0 V6:] Port=179 RouterID=10.0.0.2", "AS=64512 Listen=map[V4: V6:fd00::2] Port=1179 RouterID=77.151.129.18",
	})
	c := clusterOf(t, `Config default {"asNumber": "many"}`)
	if _, err := c.PlanFor(c.Nodes["a"]); err == nil || !strings.Contains(err.Error(), `BGPConfiguration default cannot be read: "many" is not an AS number`) {
		t.Errorf("a bad configuration gives the error %v", err)
	}
}

func TestRoutes(t *testing.T) {
	const ranges = `"serviceClusterIPs": [{"cidr": "10.96.0.0/12"}], "serviceExternalIPs": [{"cidr": "1.1.1.0/24"}, {"cidr": "2.2.2.2/32"}],
		"serviceLoadBalancerIPs": [{"cidr": "3.3.3.0/24"}]`
	services := []string{
		`Service here {"ClusterIPs": ["10.96.0.1"], "ExternalIPs": ["1.1.1.1", "9.9.9.9"], "LoadBalancerIPs": ["3.3.3.1"], "TrafficPolicy": "Local", "Ready": true, "ReadyHere": true}`,
		`Service elsewhere {"ClusterIPs": ["10.96.0.2"], "LoadBalancerIPs": ["3.3.3.2"], "TrafficPolicy": "Local", "Ready": true}`,
		`Service everywhere {"ClusterIPs": ["10.96.0.3"], "LoadBalancerIPs": ["3.3.3.3"], "TrafficPolicy": "Cluster", "Ready": true}`,
		`Service named {"ClusterIPs": ["10.96.0.4"], "ExternalIPs": ["2.2.2.2"], "TrafficPolicy": "Cluster"}`,
		`Service headless {"ExternalIPs": ["1.1.1.5"], "TrafficPolicy": "Local", "Ready": true, "ReadyHere": true}`,
	}
	for name, test := range map[string]struct {
		objects []string
		want    string
	}{
		"confirmed blocks and borrowed addresses": {[]string{
			`Affinity 1 {"cidr": "192.168.0.0/26", "node": "a", "state": "confirmed"}`, `Affinity 2 {"cidr": "fd10::/122", "node": "a"}`,
			`Affinity 3 {"cidr": "192.168.1.0/26", "node": "a", "state": "pending"}`, `Affinity 4 {"cidr": "192.168.2.0/26", "node": "b"}`,
			`Block 4 {"cidr": "192.168.2.0/26", "affinity": "host:b", "allocations": [0, null, 1, 2],
				"attributes": [{"secondary": {"node": "b"}}, {"secondary": {"node": "a"}}, {"secondary": {"node": "c"}}]}`,
			`Config default {"ipv6NormalRoutePriority": 100}`,
		}, "192.168.0.0/26 192.168.2.2/32 fd10::/122@2147483547"},
		"a block whose release was interrupted, and a pod that has no lease": {[]string{
			`Pool one {"cidr": "192.168.0.0/16"}`, `Block 1 {"cidr": "192.168.0.0/26", "affinity": "host:a"}`,
			`Affinity 1 {"cidr": "192.168.0.0/26", "node": "a", "state": "pendingDeletion"}`,
			`Pod leased 192.168.0.5/32`, `Pod unleased 192.168.9.9/32`, `Pod outside 172.16.0.9/32`,
		}, "192.168.0.0/26 192.168.9.9/32"},
		"Services": {append(services, `Config default {`+ranges+`}`),
			"1.1.1.0/24 1.1.1.1/32 2.2.2.2/32 3.3.3.0/24 3.3.3.1/32 10.96.0.0/12 10.96.0.1/32 10.96.0.4/32"},
		"Services with no aggregation": {append(services, `Config default {"serviceLoadBalancerAggregation": "Disabled", `+ranges+`}`),
			"1.1.1.0/24 1.1.1.1/32 2.2.2.2/32 3.3.3.1/32 3.3.3.3/32 10.96.0.0/12 10.96.0.1/32 10.96.0.3/32 10.96.0.4/32"},
		"an excluded node": {append(services, `Config default {`+ranges+`}`, `Node a {"`+excludeLabel+`": "true"}`), ""},
		"the host's routes that a filter in use accepts": {[]string{
			`Peer tor {"peerIP": "10.9.0.1", "filters": ["used"]}`, `Filter unused {"exportV4": [{"action": "Accept"}]}`,
			`Filter used {"exportV4": [{"action": "Accept", "cidr": "0.0.0.0/0", "matchOperator": "NotEqual"}, {"action": "Accept", "source": "RemotePeers"}]}`,
		}, "172.16.0.1/32(kernel) 192.168.0.5/32(kernel)"},
	} {
		t.Run(name, func(t *testing.T) {
			var got []string
			plan := planOfA(t, test.objects...)
			for _, route := range plan.Routes {
				text := fmt.Sprintf("%s@%d(%s)", route.Prefix, *plan.LocalPref.Of(kernel.FamilyOf(route.Prefix.Addr())), route.Source)
				got = append(got, strings.NewReplacer("@2147482623", "", "(own)", "").Replace(text))
			}
			equal(t, got, strings.Fields(test.want))
		})
	}
}

func briefTerms(t *testing.T, terms []Term) (all []string) {
	for _, term := range terms {
		all = append(all, brief(t, term))
	}
	return all
}

func TestFilterRules(t *testing.T) {
	// A range is printed as {longest shortest network].
	for rule, want := range map[string][]string{
		`"action": "Reject"`: {"Action=Reject"},
		`"action": "Reject", "cidr": "10.0.0.0/8", "matchOperator": "Equal"`:    {"Action=Reject Ranges=[{8 8 10.0.0.0/8]]"},
		`"action": "Reject", "cidr": "10.0.0.0/8", "matchOperator": "NotEqual"`: {"Action=Reject Outside Ranges=[{8 8 10.0.0.0/8]]"},
		`"action": "Reject", "cidr": "10.0.0.0/8", "matchOperator": "NotIn"`:    {"Action=Reject Outside Ranges=[{32 8 10.0.0.0/8]]"},
		`"action": "Reject", "cidr": "fd00::/8", "matchOperator": "In"`:         nil,
		`"action": "Reject", "peerType": "iBGP"`:                                nil,
		`"action": "Reject", "interface": "*.calico"`:                           nil,
		`"action": "Accept", "future": 1`:                                       nil,
		`"action": "Reject", "future": 1, "peerType": "confed", "priority": 1`:  {"Action=Reject LocalPref=2147483646"},
		`"action": "Reject", "interface": "eth1"`:                               {"Action=Reject NextHops=[10.9.0.1] Source=learned"},
		`"action": "Accept", "interface": "cali*"`: {
			"Action=Accept Ranges=[{32 32 192.168.0.5/32]] Source=own", "Action=Accept Ranges=[{32 32 192.168.0.5/32]] Source=kernel",
		},
		`"action": "Reject", "cidr": "10.0.0.0/8", "matchOperator": "In", "prefixLength": {"min": 4, "max": 24}`: {
			"Action=Reject Ranges=[{24 8 10.0.0.0/8]]",
		},
		`"action": "Reject", "source": "RemotePeers", "peerType": "eBGP", "communities": {"values": ["01:2"]}, "asPathPrefix": [1, "2"]`: {
			"ASPathPrefix=[1 2] Action=Reject Community=1:2 Source=learned",
		},
		`"action": "Accept", "operations": [{"prependASPath": {"prefix": [3]}}, {"prependASPath": {"prefix": [1, 2]}},
			{"setPriority": {"value": 512}}, {"addCommunity": {"value": "1:2:3"}}]`: {
			"Action=Accept AddCommunities=[1:2:3] Prepend=[1 2 3] SetLocalPref=2147483135",
		},
	} {
		t.Run(rule, func(t *testing.T) {
			plan := planOfA(t, noMesh, `Peer tor {"peerIP": "10.9.0.1", "asNumber": 1, "filters": ["f"]}`,
				`Filter f {"exportV4": [{`+rule+`}], "exportV6": [{"action": "Reject"}]}`)
			equal(t, briefTerms(t, plan.Policies[plan.Sessions[0].Policy].Export), want)
		})
	}
}

func TestNextHopModes(t *testing.T) {
	for spec, want := range map[string]string{
		`"asNumber": 1`: " false", `"asNumber": 1, "keepOriginalNextHop": true`: "Keep true", `"keepOriginalNextHop": true`: " true",
		`"nextHopMode": "Self"`: "Self true", `"asNumber": 1, "nextHopMode": "Auto", "keepOriginalNextHop": true`: " false",
	} {
		plan := planOfA(t, noMesh, `Peer tor {"peerIP": "10.9.0.1", `+spec+`}`)
		if got := fmt.Sprint(plan.Policies[plan.Sessions[0].Policy].NextHop, " ", plan.Sessions[0].AllPaths); got != want {
			t.Errorf("%s: the mode and AllPaths are %q, want %q", spec, got, want)
		}
	}
}

func TestExportsOfAllSessions(t *testing.T) {
	plan := planOfA(t, `Node a {"IPv4Address": "10.0.0.2/24", "RouteReflectorClusterID": "1.1.1.1"}`,
		`Pool one {"cidr": "192.168.0.0/16"}`, `Pool two {"cidr": "fd10::/48", "disableBGPExport": true}`,
		`Config default {"serviceExternalIPs": [{"cidr": "2.2.2.2/32"}], "prefixAdvertisements": [{"cidr": "0.0.0.0/0", "communities": ["9:9"]}]}`,
		`Config node.a {"communities": [{"name": "x", "value": "1:2:3"}], "prefixAdvertisements": [{"cidr": "192.168.0.0/24", "communities": ["x", "1:1"]}]}`)
	equal(t, briefTerms(t, plan.Export), []string{
		"Action=Reject Ranges=[{128 48 fd10::/48]]", "AddCommunities=[1:1 1:2:3] Ranges=[{32 24 192.168.0.0/24]]",
		"Action=Accept Source=own", "Action=Accept Ranges=[{32 16 192.168.0.0/16] {32 32 2.2.2.2/32]] Source=learned",
	})
}

func TestIsolatedNodes(t *testing.T) {
	const border, all = `Peer border {"nodeSelector": "has(border)", "peerIP": "10.9.0.1"}`, `Peer all {"peerSelector": "has(border)"}`
	for i, objects := range [][]string{{noMesh, border}, {border}, {noMesh}, {noMesh, border, all}} {
		if got := clusterOf(t, objects...).MayIsolateNodes(); got != (i == 0) {
			t.Errorf("%q: MayIsolateNodes is %t", objects, got)
		}
	}
}

func TestUnsupported(t *testing.T) {
	for object, want := range map[string]string{
		`Config default {"logSeverityScreen": "Info", "programClusterRoutes": "Enabled", "ignoredInterfaces": ["x*"]}`: "",
		`Config node.a {"listenPort": 1, "serviceLoadBalancerAggregation": "Enabled"}`:                                 "",

		`Config default {"bfd": {}}`:                                        "BGPConfiguration default: the field bfd is not supported",
		`Config default {"bindMode": "Other"}`:                              `bindMode is "Other"`,
		`Config default {"localWorkloadPeeringIPV4": "169.254.0.1"}`:        "localWorkloadPeeringIPV4 is not supported",
		`Config default {"prefixAdvertisements": [{"communities": ["x"]}]}`: `["x"], which are neither`,
		`Config node.a {"asNumber": 1}`:                                     "asNumber has effect only in",
		`Config other {}`:                                                   "no effect unless",
		`Peer p {"localWorkloadSelector": "all()", "asNumber": 1}`:          "BGPPeer p: localWorkloadSelector is not supported",
		`Peer p {}`:                                                          "neither peerIP nor peerSelector",
		`Peer p {"peerIP": "router"}`:                                        `BGPPeer p: it cannot be read: peerIP: "router"`,
		`Peer p {"peerSelector": "has("}`:                                    "cannot be read: peerSelector",
		`Peer p {"peerSelector": "all()", "localASNumber": 1}`:               "localASNumber has no effect",
		`Peer p {"peerIP": "1.1.1.1", "password": {"vault": 1}}`:             "the field password.vault is",
		`Peer p {"peerIP": "1.1.1.1", "maxRestartTime": "2h"}`:               "maxRestartTime is over",
		`Peer p {"peerIP": "1.1.1.1", "reachableBy": "::1"}`:                 "reachableBy is not of",
		`Peer p {"peerIP": "1.1.1.1", "filters": ["none"]}`:                  "BGPFilter none does not exist",
		`Filter f {"importV6": [{"action": "Reject"}, {"action": "Log"}]}`:   `BGPFilter f: importV6[1] may reject more: action is "Log"`,
		`Filter f {"exportV4": [{"action": "Accept", "med": 1}]}`:            "exportV4[0] accepts nothing: the field med is not supported",
		`Filter f {"exportV4": [{"communities": {"values": ["65536:1"]}}]}`:  `cannot be read: "65536:1" is not a community`,
		`Filter f {"exportV4": [{"action": "Accept", "cidr": "1.0.0.0/8"}]}`: "cidr needs a matchOperator",
	} {
		objects := []string{object}
		if strings.HasPrefix(object, "Filter") {
			objects = append(objects, `Peer p {"peerIP": "1.1.1.1", "filters": ["f"]}`)
		}
		var got []string
		for _, problem := range clusterOf(t, objects...).Unsupported() {
			got = append(got, problem.String())
			if inert := regexp.MustCompile("effect|neither|not exist|reachableBy").MatchString(want); problem.AsInCalico != inert {
				t.Errorf("%s: AsInCalico is %t", object, problem.AsInCalico)
			}
		}
		if want == "" && len(got) > 0 || want != "" && (len(got) != 1 || !strings.Contains(got[0], want)) {
			t.Errorf("%s: got %q, want %q", object, got, want)
		}
		equal(t, planOfA(t, objects...).Problems, got)
	}
	equal(t, planOfA(t, `Peer own {"node": "a", "peerIP": "10.0.0.10", "keepaliveTime": "5s"}`, `Peer same {"node": "a", "peerIP": "10.0.0.3"}`).Problems,
		[]string{"BGPPeer own: it has no effect on a session that the node mesh sets up differently; change one of them"})
}
