package hosts

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

// The host's own services. Every firewall opens the first.
const ssh, private = 22, 5432

// internet has the addresses of a server beyond the host's gateways.
var internet = []string{"203.0.113.1", "2001:db8:ff::1"}

// networks has Cleat's own type, and the reference plugins' chains with a bridge and without. BRIDGE is the host's, or a new one.
var networks = []string{
	`{"cniVersion": "1.0.0", "name": "own", "plugins": [
		{"type": "cleat", "bridge": "BRIDGE", "subnets": ["10.89.0.0/24", "fd00:89::/64"], "capabilities": {"portMappings": true}}]}`,
	`{"cniVersion": "1.0.0", "name": "chain", "plugins": [
		{"type": "bridge", "bridge": "cni0", "isDefaultGateway": true, "ipMasq": true, "hairpinMode": true,
		 "ipam": {"type": "host-local", "ranges": [[{"subnet": "10.89.1.0/24"}], [{"subnet": "fd00:89:1::/64"}]]}},
		{"type": "portmap", "capabilities": {"portMappings": true}}, {"type": "firewall"}]}`,
	`{"cniVersion": "1.0.0", "name": "routed", "plugins": [
		{"type": "ptp", "ipMasq": true, "ipam": {"type": "host-local", "routes": [{"dst": "0.0.0.0/0"}, {"dst": "::/0"}],
		 "ranges": [[{"subnet": "10.89.2.0/24"}], [{"subnet": "fd00:89:2::/64"}]]}},
		{"type": "portmap", "capabilities": {"portMappings": true}}, {"type": "firewall"}]}`,
}

// host is a machine of some shape, with Cleat as it is installed by default: the plugins and the standalone agent.
type host struct {
	*nettest.Node
	t     *testing.T
	shape shape
	agent *nettest.Agent

	outside, standby *nettest.Container
	entrances        []entrance
	// exit names the machine by which the host reaches the internet.
	exit   string
	bridge string
	// flushed says that the host's firewall is gone.
	flushed bool
	// pristine is the host before its first container since the boot.
	pristine []string

	containers []*nettest.Pod
	started    int
}

// entrance is a neighbour, and the addresses at which it knows the host.
type entrance struct {
	*nettest.Container
	addresses []string
}

func newHost(t *testing.T, shape shape) *host {
	t.Helper()
	h := &host{Node: &nettest.Node{Host: nettest.NewHost(t, nettest.Plugins), T: t}, t: t, shape: shape}
	h.boot()
	return h
}

func (h *host) boot() {
	h.t.Helper()
	h.PrivateEtc()
	h.bridge, h.containers = "cleat0", nil
	h.outside = h.Uplink()
	h.entrances = []entrance{{h.outside, []string{nettest.HostV4, nettest.HostV6}}}
	h.leadsToTheInternet(h.outside)
	h.Serve("ssh", ssh)
	h.Serve("private", private)
	if h.ifup(); h.shape.boot != nil {
		h.shape.boot(h)
	}
	h.Sh("rm -rf /etc/cni; mkdir -p /etc/cni/net.d")
	for i, network := range h.networks() {
		h.Sh("cat >/etc/cni/net.d/%d.conflist <<'END'\n%s\nEND", i, network)
	}
	h.pristine = h.linksAndRoutes()
	h.agent = h.StartAgent("--standalone").Await()
}

// reboot sends no DEL, as after a power cut.
func (h *host) reboot() {
	h.t.Helper()
	h.Reboot()
	h.boot()
}

func (h *host) ifup() {
	h.t.Helper()
	if h.shape.ifup != nil {
		h.shape.ifup(h)
	} else {
		h.configure("uplink")
	}
}

func (h *host) configure(link string) {
	h.t.Helper()
	h.Sh(`ip addr replace %[2]s/24 dev %[1]s; ip addr replace %[3]s/64 dev %[1]s nodad
		ip route replace default via %[4]s; ip route replace default via %[5]s metric 1024`,
		link, nettest.HostV4, nettest.HostV6, nettest.OutsideV4, nettest.OutsideV6)
}

// serveTheInternet makes a gateway answer with its own name, which shows the way that a packet took.
func serveTheInternet(gateway *nettest.Container) {
	gateway.Serve(gateway.ID, 80)
	gateway.Sh("ip addr add %s dev lo; ip addr add %s dev lo", internet[0], internet[1])
}

func (h *host) leadsToTheInternet(gateway *nettest.Container) {
	serveTheInternet(gateway)
	h.exit = gateway.ID
}

func (h *host) networks() []string {
	configured := slices.Clone(networks)
	configured[0] = strings.Replace(configured[0], "BRIDGE", h.bridge, 1)
	return configured
}

func (h *host) startContainers() {
	h.t.Helper()
	for i, network := range h.networks() {
		h.containers = append(h.containers, h.start(network, 9080+i))
	}
}

func (h *host) start(network string, port int) *nettest.Pod {
	h.t.Helper()
	h.started++
	return h.NewPod(fmt.Sprint("c", h.started), network).Publish(port).MustRun("ADD")
}

// replace ends a container, and starts another with its port.
func (h *host) replace(c *nettest.Pod) {
	h.t.Helper()
	h.Del(c.Network, c.Call)
	*c = *h.start(c.Network, c.Ports[0])
}
