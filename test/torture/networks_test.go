package torture

import (
	"crypto/sha256"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/cleatnet/cleat/internal/ledger"
	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

const (
	stateDir = "/var/lib/cni"
	confDir  = "/var/lib/net.d"
	// The machine outside has this address too, on macvlan's subnet.
	lanNeighbour = "198.51.100.1/24"
)

// pool is a store of leases, named after its network.
type pool struct {
	name    string
	subnets []netip.Prefix
	// size is how many containers it has addresses for.
	size int
	// hidden says that the host cannot see who has an address.
	hidden bool
	// bridged says that the addresses have no routes of their own, so any port of the bridge may have them.
	bridged bool
	// foreign says that the third party keeps it, away from Cleat's disk.
	foreign bool
}

func (p *pool) dir() string {
	if p.foreign {
		return thirdPartyDir + "/leases/" + p.name
	}
	return stateDir + "/networks/" + p.name
}

func prefixes(texts ...string) (all []netip.Prefix) {
	for _, text := range texts {
		all = append(all, netip.MustParsePrefix(text))
	}
	return all
}

var (
	chainPool  = &pool{name: "chain", subnets: prefixes("10.89.0.0/29", "fd00:89::/64"), size: 3, bridged: true}
	nativePool = &pool{name: "native", subnets: prefixes("10.90.0.0/29", "fd00:90::/125"), size: 5, bridged: true}
	ptpPool    = &pool{name: "ptp", subnets: prefixes("10.91.0.0/29", "fd00:91::/64"), size: 2}
	lanPool    = &pool{name: "lan", subnets: prefixes("198.51.100.0/24"), size: 3, hidden: true}
	thirdPool  = &pool{name: "third", subnets: prefixes("10.92.0.0/24", "fd00:92::/64"), size: 253, foreign: true}
	pools      = []*pool{chainPool, nativePool, ptpPool, lanPool, thirdPool}
)

// network is a configuration list.
type network struct {
	name, config string
	types        []string
	// pools has one for each interface that a container gets.
	pools []*pool
}

func newNetwork(name string, pools []*pool, plugins ...[2]string) *network {
	n := &network{name: name, pools: pools}
	var objects []string
	for _, plugin := range plugins {
		n.types = append(n.types, plugin[0])
		objects = append(objects, fmt.Sprintf(`{"type": %q, "capabilities": {"portMappings": true, "bandwidth": true}%s}`, plugin[0], plugin[1]))
	}
	n.config = fmt.Sprintf(`{"cniVersion": "1.1.0", "name": %q, "plugins": [%s]}`, name, strings.Join(objects, ","))
	return n
}

// makeNetworks returns them by name. Behind multus are two that containers also join directly.
func makeNetworks(binDir string) map[string]*network {
	chain := newNetwork("chain", []*pool{chainPool}, [2]string{"bridge", `, "bridge": "br0", "isDefaultGateway": true, "ipMasq": true, "hairpinMode": true,
		"ipam": {"type": "host-local", "ranges": [[{"subnet": "10.89.0.0/29", "rangeEnd": "10.89.0.4"}], [{"subnet": "fd00:89::/64", "rangeEnd": "fd00:89::5"}]]}`},
		[2]string{"portmap"}, [2]string{"bandwidth"}, [2]string{"firewall"})
	lan := newNetwork("lan", []*pool{lanPool}, [2]string{"macvlan", `, "master": "uplink",
		"ipam": {"type": "host-local", "subnet": "198.51.100.0/24", "rangeEnd": "198.51.100.4"}`})
	third := newNetwork("third", []*pool{thirdPool}, [2]string{"ptp", `, "ipMasq": true, "ipam": {"type": "third", "dataDir": "` + thirdPartyDir + `/leases",
		"routes": [{"dst": "0.0.0.0/0"}, {"dst": "::/0"}], "ranges": [[{"subnet": "10.92.0.0/24"}], [{"subnet": "fd00:92::/64"}]]}`},
		[2]string{"portmap"}, [2]string{"firewall"})
	third.config = third.referenceConfig()
	return map[string]*network{
		"third":  third,
		"chain":  chain,
		"lan":    lan,
		"native": newNetwork("native", []*pool{nativePool}, [2]string{"cleat", `, "bridge": "br1", "subnets": ["10.90.0.0/29", "fd00:90::/125"]`}),
		"ptp": newNetwork("ptp", []*pool{ptpPool}, [2]string{"ptp", `, "ipMasq": true, "ipam": {"type": "host-local", "routes": [{"dst": "0.0.0.0/0"}, {"dst": "::/0"}],
			"ranges": [[{"subnet": "10.91.0.0/29", "rangeEnd": "10.91.0.3"}], [{"subnet": "fd00:91::/64", "rangeEnd": "fd00:91::4"}]]}`},
			[2]string{"portmap"}, [2]string{"firewall"}),
		"multi": newNetwork("multi", []*pool{chainPool, lanPool}, [2]string{"multus",
			fmt.Sprintf(`, "binDir": %q, "confDir": %q, "delegates": [%s, %s]`, binDir, confDir, chain.config, lan.config)}),
	}
}

var networks map[string]*network

// referenceConfig has the last version that Debian's reference plugins know.
func (n *network) referenceConfig() string { return strings.Replace(n.config, `"1.1.0"`, `"1.0.0"`, 1) }

func (n *network) foreign() bool { return n.pools[0].foreign }

// routed reports whether the network's traffic passes through the host, which gives it ports and masquerade.
func (n *network) routed() bool { return !n.pools[0].hidden }

func (n *network) uses(p *pool) bool { return slices.Contains(n.pools, p) }

// recordPaths returns a container's records, that of the runtime's own attachment first.
func (n *network) recordPaths(name string) []string {
	keys := []ledger.Key{{Network: n.name, ContainerID: containerID(name), IfName: "eth0"}}
	if len(n.pools) > 1 {
		for i, ifName := range []string{"eth0", "net1"} {
			keys = append(keys, ledger.Key{Network: n.pools[i].name, ContainerID: containerID(name), IfName: ifName})
		}
	}
	var paths []string
	for _, key := range keys {
		paths = append(paths, (&ledger.Ledger{StateDir: stateDir + "/cleat"}).RecordPath(key.Tag()))
	}
	return paths
}

// containerID is long like a runtime's, so that half of one is nobody else's.
func containerID(name string) string {
	return fmt.Sprintf("%s-%.10x", name, sha256.Sum256([]byte(name)))
}

// call returns all that a runtime passes for the container that an ADD describes.
func (o op) call() nettest.Call {
	call := nettest.Call{ID: containerID(o.Name), Netns: "/run/netns/" + o.Name, IfName: "eth0"}
	if o.Pod != "" {
		call.Args = "IgnoreUnknown=1;K8S_POD_NAME=" + o.Pod + ";K8S_POD_UID=" + o.Pod
	}
	var mappings []string
	for _, p := range o.Ports {
		protocol, number := p.split()
		mappings = append(mappings, fmt.Sprintf(`{"hostPort": %d, "containerPort": 80, "protocol": %q}`, number, protocol))
	}
	limit := ""
	if o.Limit {
		limit = `, "bandwidth": {"ingressRate": 100000000, "ingressBurst": 1000000, "egressRate": 100000000, "egressBurst": 1000000}`
	}
	call.Runtime = fmt.Sprintf(`{"portMappings": [%s]%s}`, strings.Join(mappings, ","), limit)
	return call
}
