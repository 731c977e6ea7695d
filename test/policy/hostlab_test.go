package policy

import (
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"reflect"
	"strconv"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/ledger"
	"github.com/cleatnet/cleat/internal/policy"
	"github.com/cleatnet/cleat/internal/policy/nft"
	"github.com/cleatnet/cleat/internal/testkit/nettest"
	"github.com/cleatnet/cleat/internal/testkit/policytest"
)

// hostLab is a node with a machine behind each of two links, and a routed pod. Port 90 of each Service leads to port 91 of its
// server.
type hostLab struct {
	*lab
	*node
	// hosts are the ends by the link that leads to them. The node's own is under "".
	hosts    map[string]policytest.End
	services map[string][]netip.Addr
	base     policytest.HostWorld
	settings policy.Settings
	// servers has a socket for each end and destination port, and clients one for each source.
	servers []unix.PollFd
	clients map[netip.AddrPort]int
	sent    int
}

var hostLabLinks = []string{"", "eth0", "eth1", policytest.PodLink}

func newHostLab(t *testing.T) *hostLab {
	lan := nettest.NewLAN(t)
	n := &node{Node: lan.Join(nettest.Plugins), cluster: policy.NewCluster("node")}
	l := &hostLab{lab: &lab{T: t, nodes: []*node{n}}, node: n, services: map[string][]netip.Addr{}, clients: map[netip.AddrPort]int{}}
	n.end = policytest.End{Namespace: n.Namespace, Addresses: policytest.Addresses(n.V4, n.V6)}
	n.cluster.SetNetworks(networks)
	n.Must(func() error { return ledger.FromEnvironment().SetPolicyMode(new(ledger.PolicyMode)) })
	t.Cleanup(n.tables.Close)
	l.addPod(n, "node", `{"cniVersion": "1.1.0", "name": "pods", "plugins": [{"type": "ptp", "ipam": {"type": "host-local",
		"ranges": [[{"subnet": "10.244.1.0/24"}], [{"subnet": "fd00:244:0:1::/64"}]], "routes": [{"dst": "0.0.0.0/0"}, {"dst": "::/0"}]}}]}`, false)
	l.pods[0].Labels = policy.Labels{"role": "a"}
	policytest.World{Namespaces: map[string]policy.Labels{"red": {}}, Pods: l.pods}.Tell(n.cluster)

	back := n.NewContainer("back")
	n.Sh(`ip link add eth1 type veth peer eth0 netns %s; echo 0 >/proc/sys/net/ipv6/conf/eth1/accept_dad
		ip addr add 198.51.100.1/24 dev eth1; ip addr add 2001:db9::1/64 dev eth1 nodad; ip link set eth1 up`, back.Call().Netns)
	back.Sh(`ip addr add 198.51.100.2/24 dev eth0; ip addr add 2001:db9::2/64 dev eth0 nodad; ip link set eth0 up
		ip route add default via 198.51.100.1; ip route add default via 2001:db9::1`)
	lan.Sh("ip route add default via %s; ip route add default via %s", n.V4, n.V6)
	l.hosts = map[string]policytest.End{"": n.end, policytest.PodLink: l.ends[0],
		"eth0": {Namespace: lan.Namespace, Addresses: policytest.Addresses(nettest.LANV4, nettest.LANV6)},
		"eth1": {Namespace: back.Namespace, Addresses: policytest.Addresses("198.51.100.2", "2001:db9::2")},
	}
	l.base = policytest.HostWorld{Node: "node", Pod: l.pods[0],
		Links: map[string][]netip.Addr{"eth0": n.end.Addresses, "eth1": policytest.Addresses("198.51.100.1", "2001:db9::1")}}

	translations := ""
	for i, link := range hostLabLinks {
		l.services[link] = policytest.Addresses(fmt.Sprint("10.96.0.", 1+i), fmt.Sprint("fd00:96::", 1+i))
		for family, name := range []string{"ip", "ip6"} {
			translations += fmt.Sprintf("%s daddr %s udp dport 90 dnat %[1]s to %[3]s\n", name, l.services[link][family],
				netip.AddrPortFrom(l.hosts[link].Addresses[family], 91))
		}
	}
	n.Sh(`nft -f - <<EOF
table inet proxy {
chain prerouting { type nat hook prerouting priority -100; %[1]s }
chain output { type nat hook output priority -100; %[1]s }
}
EOF`, translations)
	nettest.Eventually(t, "the links' own addresses", func() bool { return n.Sh("ip -6 addr show tentative") == "" })
	return l
}

// tell loads a world as the agent would: as a change, unless the settings are new.
func (l *hostLab) tell(world policytest.HostWorld, adjust ...func(*policy.Settings)) {
	host, err := world.Tell(l.cluster)
	if err != nil {
		l.Fatal(err)
	}
	settings := policy.Settings{Families: kernel.Families, Bridges: true, Host: host}
	for _, change := range adjust {
		change(&settings)
	}
	if !reflect.DeepEqual(settings, l.settings) {
		l.settings, l.compiler = settings, nft.NewCompiler(settings)
	}
	l.node.load()
}

// written returns a world with endpoints of the node's, and policies by their specifications in JSON.
func (l *hostLab) written(endpoints []policytest.HostEndpoint, specs ...string) policytest.HostWorld {
	world := l.base
	for i, e := range endpoints {
		e.Name, e.Node, e.Labels = fmt.Sprint("endpoint", i), "node", policy.Labels{"host": e.Link}
		world.Endpoints = append(world.Endpoints, e)
	}
	for i, text := range specs {
		p := policytest.HostPolicy{Name: fmt.Sprint("policy", i)}
		if err := json.Unmarshal([]byte(text), &p.Spec); err != nil {
			l.Fatal(err)
		}
		world.Policies = append(world.Policies, p)
	}
	return world
}

// datagrams returns those between every two ends, directly and through the Services.
func (l *hostLab) datagrams() (all []policytest.Datagram) {
	for _, in := range hostLabLinks {
		for _, out := range hostLabLinks {
			for family := 0; family < 2 && in != out; family++ {
				d := policytest.Datagram{In: in, Out: out, DialledOut: out}
				for _, sourcePort := range policytest.HostSourcePorts[:2] {
					for _, port := range policytest.HostDestinationPorts {
						d.From, d.To = netip.AddrPortFrom(l.hosts[in].Addresses[family], sourcePort), netip.AddrPortFrom(l.hosts[out].Addresses[family], port)
						d.Dialled = d.To
						all = append(all, d)
					}
				}
				// With the source port of another flow to that server, NAT would pick a new one.
				d.From = netip.AddrPortFrom(d.From.Addr(), policytest.HostSourcePorts[2])
				d.Dialled, d.DialledOut = netip.AddrPortFrom(l.services[out][family], 90), "eth0"
				all = append(all, d)
			}
		}
	}
	return all
}

func flowOf(from, to netip.AddrPort) agentapi.Flow {
	return agentapi.Flow{From: agentapi.End{Address: from.Addr()}, To: agentapi.End{Address: to.Addr()},
		Protocol: ledger.UDP, Port: to.Port(), SourcePort: from.Port()}
}

// socket returns a bound UDP socket of an end's.
func (l *hostLab) socket(link string, at netip.AddrPort) (fd int) {
	l.hosts[link].Must(func() (err error) {
		family, address := policytest.SocketAddress(at.Addr(), at.Port())
		if fd, err = unix.Socket(family, unix.SOCK_DGRAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0); err != nil {
			return err
		}
		l.Cleanup(func() { _ = unix.Close(fd) })
		return unix.Bind(fd, address)
	})
	return fd
}

// deliver sends each datagram once, and fails unless exactly the expected ones arrive. None is answered, so each direction of
// an untracked flow is a test of its own.
func (l *hostLab) deliver(what string, expected map[policytest.Datagram]bool) {
	l.Helper()
	ids, waiting := map[string]policytest.Datagram{}, 0
	for d, arrives := range expected {
		if l.clients[d.From] == 0 {
			l.clients[d.From] = l.socket(d.In, d.From)
		}
		if l.clients[d.To] == 0 {
			l.clients[d.To] = l.socket(d.Out, d.To)
			l.servers = append(l.servers, unix.PollFd{Fd: int32(l.clients[d.To]), Events: unix.POLLIN})
		}
		l.sent++
		id := strconv.Itoa(l.sent)
		if ids[id] = d; arrives {
			waiting++
		}
		_, to := policytest.SocketAddress(d.Dialled.Addr(), d.Dialled.Port())
		if err := unix.Sendto(l.clients[d.From], []byte(id), 0, to); err != nil && !errors.Is(err, unix.EPERM) {
			l.Fatalf("%s: send %+v: %v", what, d, err)
		}
	}
	buffer := make([]byte, 16)
	for deadline := time.Now().Add(nettest.Scaled(15 * time.Second)); time.Now().Before(deadline); {
		ready, err := unix.Poll(l.servers, 5)
		if err == nil && ready == 0 && waiting == 0 {
			return
		}
		for _, server := range l.servers {
			for size, err := unix.Read(int(server.Fd), buffer); err == nil; size, err = unix.Read(int(server.Fd), buffer) {
				d := ids[string(buffer[:size])]
				if !expected[d] {
					l.Fatalf("%s: %+v has arrived", what, d)
				}
				delete(ids, string(buffer[:size]))
				waiting--
			}
		}
	}
	for _, d := range ids {
		if expected[d] {
			l.Fatalf("%s: %+v is among %d that have not arrived", what, d, waiting)
		}
	}
}

// probes returns TCP and UDP probes of both families between two ends.
func (l *hostLab) probes(from, to string, port uint16, allowed bool) []policytest.Probe {
	return l.hosts[from].Probes(l.hosts[to], port, allowed)
}
