package agent

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/cni/subnetenv"
	"github.com/cleatnet/cleat/internal/frontend/doctor"
	"github.com/cleatnet/cleat/internal/testkit/expect"
	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

const (
	subnetKeys = "/coreos.com/network/subnets/"
	// confDir keeps the agent away from the machine's /etc/cni.
	confDir = "/var/lib/net.d"

	vxlan     = `"Type": "vxlan"`
	hostGW    = `"Type": "host-gw"`
	udp       = `"Type": "udp"`
	wireguard = `"Type": "wireguard"`
)

func ipv4(backend string) string {
	return `{"Network": "10.244.0.0/16", "Backend": {` + backend + `}}`
}

func dualStack(backend string) string {
	return `{"Network": "10.244.0.0/16", "EnableIPv6": true, "IPv6Network": "fd00:244::/56", "Backend": {` + backend + `}}`
}

// site is a LAN whose gateway runs etcd, and answers as "outside" on port 80.
type site struct {
	*nettest.LAN
	t    *testing.T
	etcd *nettest.Daemon
}

// outside has the gateway's addresses, in the order of a pod's.
var outside = []string{nettest.LANV4, nettest.LANV6}

func newLAN(t *testing.T) *site {
	t.Helper()
	s := &site{LAN: nettest.NewLAN(t), t: t}
	s.Serve("outside", 80)
	return s
}

func newSite(t *testing.T, netConf string) *site {
	t.Helper()
	s := newLAN(t)
	s.etcd = s.StartEtcd()
	if netConf != "" {
		s.Configure(netConf)
	}
	return s
}

func (s *site) put(key, value string) {
	s.t.Helper()
	s.EtcdCall("put", nettest.EtcdKeys{Key: []byte(subnetKeys + key), Value: []byte(value)})
}

func (s *site) remove(key string) {
	s.t.Helper()
	s.EtcdCall("deleterange", nettest.EtcdKeys{Key: []byte(subnetKeys + key)})
}

// subnetKey is a node's key in etcd.
type subnetKey struct {
	Key, Value []byte
	Lease      int64 `json:"lease,string"`
	Revision   int64 `json:"mod_revision,string"`
}

// keys returns them by the last part of their names.
func (s *site) keys() map[string]subnetKey {
	s.t.Helper()
	keys := map[string]subnetKey{}
	all := s.EtcdCall("range", nettest.EtcdKeys{Key: []byte(subnetKeys), RangeEnd: []byte(subnetKeys + "\xff")})
	for _, key := range expect.Decode[struct{ Kvs []subnetKey }](s.t, all).Kvs {
		keys[strings.TrimPrefix(string(key.Key), subnetKeys)] = key
	}
	return keys
}

// node is a host of a site, and its latest agent.
type node struct {
	*nettest.Node
	t     *testing.T
	site  *site
	agent *nettest.Agent
	flags []string
}

func (s *site) node() *node {
	s.t.Helper()
	n := &node{Node: s.Join(nettest.Plugins), t: s.t, site: s}
	n.Env = []string{"GOGC=400"} // Hundreds of agents start, and would spend a fifth of their time collecting garbage.
	return n
}

// pair returns two nodes that masquerade, and have routes to each other.
func (s *site) pair() (a, b *node) {
	s.t.Helper()
	a, b = s.node().start("--ip-masq"), s.node().start("--ip-masq")
	meet(a, b)
	return a, b
}

// standalone returns a host whose agent has no cluster.
func standalone(t *testing.T, flags ...string) *node {
	t.Helper()
	return newLAN(t).node().up(append(flags, "--standalone")...)
}

// start does not wait for the agent. Its log is shown if the test fails.
func (n *node) start(flags ...string) *node {
	n.t.Helper()
	agent := n.StartAgent(append([]string{"--etcd-endpoints=" + nettest.EtcdURL, "--cni-conf-dir=" + confDir}, flags...)...)
	n.agent, n.flags = agent, flags
	n.t.Cleanup(func() {
		if n.t.Failed() {
			n.t.Logf("cleatd on %s:\n%s", n.V4, agent.Log())
		}
	})
	return n
}

func (n *node) up(flags ...string) *node {
	n.t.Helper()
	n.start(flags...).agent.Await()
	return n
}

func (n *node) stop() {
	n.t.Helper()
	if code := n.agent.Stop(); code != 0 {
		n.t.Fatalf("cleatd exited with %d", code)
	}
}

func (n *node) restart() {
	n.t.Helper()
	n.stop()
	n.up(n.flags...)
}

// meet waits until each node is ready, and has routes to the others.
func meet(nodes ...*node) {
	for _, n := range nodes {
		n.t.Helper()
		n.agent.Await()
		n.awaitMetric(`cleat_peers{state="routed"}`, len(nodes)-1)
	}
}

func (n *node) awaitMetric(series string, want int) {
	n.t.Helper()
	nettest.Eventually(n.t, fmt.Sprintf("%s to be %d on %s", series, want, n.V4), func() bool { return n.agent.Metric(series) == float64(want) })
}

func (n *node) awaitLog(text string) {
	n.t.Helper()
	nettest.Eventually(n.t, fmt.Sprintf("%q in the log of %s", text, n.V4), func() bool { return strings.Contains(n.agent.Log(), text) })
}

func (n *node) awaitUnready(reason string) {
	n.t.Helper()
	nettest.Eventually(n.t, fmt.Sprintf("%q from /readyz", reason), func() bool {
		ready, why := n.agent.Ready()
		return !ready && strings.Contains(why, reason)
	})
}

// holds reports whether a script succeeds.
func (n *node) holds(format string, args ...any) bool {
	_, err := n.Try(fmt.Sprintf(format, args...))
	return err == nil
}

func (n *node) awaitThat(format string, args ...any) {
	n.t.Helper()
	nettest.Eventually(n.t, fmt.Sprintf(format, args...), func() bool { return n.holds(format, args...) })
}

// env returns the zero File while there is none.
func (n *node) env() (env subnetenv.File) {
	_ = n.Do(func() (err error) {
		env, err = subnetenv.Read(subnetenv.DefaultPath)
		return err
	})
	return env
}

func (n *node) subnet() netip.Prefix {
	n.t.Helper()
	subnets := n.env().Subnets
	if len(subnets) == 0 {
		n.t.Fatalf("%s has no subnet", n.V4)
	}
	return subnets[0]
}

// key returns the last part of the name of the node's key in etcd.
func (n *node) key() string {
	var names []string
	for _, subnet := range n.env().Subnets {
		names = append(names, fmt.Sprintf("%s-%d", subnet.Addr(), subnet.Bits()))
	}
	return strings.Join(names, "&")
}

func (n *node) mac(link string) string {
	n.t.Helper()
	return n.Sh("ip -brief link show %s | awk '{print $3}'", link)
}

// iptables runs commands for both families, in the variant "legacy" or "nft".
func (n *node) iptables(variant string, commands ...string) {
	n.t.Helper()
	for _, command := range commands {
		n.Sh("iptables-%[1]s -w %[2]s; ip6tables-%[1]s -w %[2]s", variant, command)
	}
}

// kubeletHint is how a kubelet tells which variant of iptables the host uses.
const kubeletHint = "-t mangle -N KUBE-IPTABLES-HINT"

// drivers have the way to make a host call for each.
var drivers = map[string]func(*node){
	"nft":             func(*node) {},
	"iptables-legacy": func(n *node) { n.iptables("legacy", kubeletHint) },
	"iptables-nft":    func(n *node) { n.Sh("ip link add kube-ipvs0 type bridge") },
}

// moveBehindRouter gives the node a segment of its own, to which the gateway routes.
func (n *node) moveBehindRouter() *node {
	n.t.Helper()
	n.V4, n.V6 = "198.51.100.1", "2001:db8:1::1"
	n.site.Sh(`echo 1 >/proc/sys/net/ipv4/ip_forward; echo 1 >/proc/sys/net/ipv6/conf/all/forwarding
		ip link set %[1]s nomaster; ip addr add 198.51.100.254/24 dev %[1]s
		ip addr add 2001:db8:1::fe/64 dev %[1]s nodad; ip addr add fe80::fe/64 dev %[1]s nodad`, n.Port)
	n.Sh(`ip addr flush dev eth0 scope global; ip addr add %s/24 dev eth0; ip addr add %s/64 dev eth0 nodad
		ip route replace default via 198.51.100.254; ip -6 route replace default via 2001:db8:1::fe`, n.V4, n.V6)
	return n
}

func (n *node) peers() []agentapi.Peer {
	n.t.Helper()
	return expect.Decode[[]agentapi.Peer](n.t, n.Cleat("peers --json"))
}

// findings returns what the doctor says on a topic, a line for each.
func (n *node) findings(topics ...string) (text string) {
	n.t.Helper()
	for _, f := range expect.Decode[[]doctor.Finding](n.t, n.Cleat("doctor --json --conf-dir "+confDir+" --bin-dir "+n.BinDir+" || true")) {
		if slices.Contains(topics, f.Topic) {
			text += fmt.Sprintf("%s: %s; %s\n", f.Level, f.Message, f.Fix)
		}
	}
	return text
}

// soleProblem returns the one that the doctor must find with the agent, the peers and the configuration.
func (n *node) soleProblem() string {
	n.t.Helper()
	text := n.findings("agent", "peers", "configuration")
	problems := slices.DeleteFunc(strings.Split(text, "\n"), func(line string) bool { return !strings.HasPrefix(line, "problem: ") })
	if len(problems) != 1 {
		n.t.Errorf("want one problem, got:\n%s", text)
	}
	return strings.Join(problems, "\n")
}
