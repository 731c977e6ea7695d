package firewall

import (
	"cmp"
	"encoding/json"
	"fmt"
	"maps"
	"net/netip"

	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

// family has what differs between IPv4 and IPv6.
type family struct {
	name, iptables, nft string
	host, outside       string
	// spare is another address on the uplink, and far is one beyond it.
	spare, far    string
	subnet, whole string
}

var (
	v4 = family{"IPv4", "iptables", "ip", nettest.HostV4, nettest.OutsideV4, "192.0.2.3", "198.51.100.1", "10.89.%d.0/24", "0.0.0.0/0"}
	v6 = family{"IPv6", "ip6tables", "ip6", nettest.HostV6, nettest.OutsideV6, "2001:db8::3", "2001:db8:f::1", "fd89:%d::/64", "::/0"}

	dualStack = []family{v4, v6}
)

type keys = map[string]any

// network is a configuration list. The zero value is a dual-stack chain of
// bridge, portmap and firewall.
type network struct {
	native bool
	// number tells a host's networks apart.
	number   int
	families []family
	// These are laid over each plugin's keys.
	link, portmap, firewall keys
	withoutFirewall         bool
}

var shapes = map[string]network{"chain": {}, "native": {native: true}}

func (n network) bridge() string { return fmt.Sprintf("br%d", n.number) }

func (n network) subnet(f family) string { return fmt.Sprintf(f.subnet, n.number) }

func (n network) gateway(f family) string {
	return netip.MustParsePrefix(n.subnet(f)).Addr().Next().String()
}

func (n network) stack() []family {
	if n.families == nil {
		return dualStack
	}
	return n.families
}

// conflist spells the network, with backend in each key that selects a driver.
func (n network) conflist(backend string) string {
	var subnets []string
	var ranges, routes []any
	for _, f := range n.stack() {
		subnets = append(subnets, n.subnet(f))
		ranges, routes = append(ranges, []keys{{"subnet": n.subnet(f)}}), append(routes, keys{"dst": f.whole})
	}
	capabilities := keys{"portMappings": true}
	plugins := []keys{
		merge(keys{
			"type": "bridge", "bridge": n.bridge(), "isGateway": true, "hairpinMode": true, "ipMasq": true, "ipMasqBackend": backend,
			"ipam": keys{"type": "host-local", "ranges": ranges, "routes": routes},
		}, n.link),
		merge(keys{"type": "portmap", "capabilities": capabilities, "backend": backend}, n.portmap),
		merge(keys{"type": "firewall", "backend": backend}, n.firewall),
	}
	if n.native {
		native := keys{"type": "cleat", "bridge": n.bridge(), "subnets": subnets, "capabilities": capabilities, "backend": backend}
		plugins = []keys{merge(merge(native, n.link), n.portmap)}
	} else if n.withoutFirewall {
		plugins = plugins[:2]
	}
	return encode(keys{"cniVersion": "1.0.0", "name": fmt.Sprintf("net%d", n.number), "plugins": plugins})
}

func merge(base, over keys) keys {
	maps.Copy(base, over)
	return base
}

func encode(value any) string {
	text, err := json.Marshal(value)
	if err != nil {
		panic(err)
	}
	return string(text)
}

// mapping publishes a container's port 80, unless it says another.
type mapping struct {
	port, last, inside int
	protocol, hostIP   string
	sources            []string
}

func tcp(port int) mapping { return mapping{port: port} }
func udp(port int) mapping { return mapping{port: port, protocol: "udp"} }

func (m mapping) on(hostIP string) mapping {
	m.hostIP = hostIP
	return m
}

// through makes it a range, which begins at inside in the container.
func (m mapping) through(last, inside int) mapping {
	m.last, m.inside = last, inside
	return m
}

func (m mapping) from(sources ...string) mapping {
	m.sources = sources
	return m
}

func (m mapping) MarshalJSON() ([]byte, error) {
	return json.Marshal(keys{
		"hostPort": m.port, "hostPortEnd": m.last, "containerPort": cmp.Or(m.inside, 80),
		"protocol": cmp.Or(m.protocol, "tcp"), "hostIP": m.hostIP, "allowedSources": m.sources,
	})
}
