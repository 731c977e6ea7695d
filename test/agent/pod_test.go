package agent

import (
	"fmt"
	"net"
	"net/netip"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/testkit/expect"
	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

func conflist(name string, plugins ...string) string {
	return fmt.Sprintf(`{"name": %q, "cniVersion": "1.1.0", "plugins": [%s]}`, name, strings.Join(plugins, ", "))
}

const capabilities = `"capabilities": {"portMappings": true, "bandwidth": true}`

var (
	// bridged is Flannel's stock network, and routed is Cleat's own.
	bridged = conflist("cbr0", `{"type": "flannel", "delegate": {"hairpinMode": true, "isDefaultGateway": true}}`, `{"type": "portmap", `+capabilities+`}`)
	routed  = conflist("cleat", `{"type": "cleat", `+capabilities+`}`)
	// local needs no cluster.
	local = conflist("local", `{"type": "cleat", "bridge": "local0", "subnets": ["10.89.0.0/24", "fd00:89::/64"], `+capabilities+`}`)
)

// newPod does not attach the pod.
func (n *node) newPod(id, network string, ports ...int) *nettest.Pod {
	n.t.Helper()
	p := n.NewPod(id, network)
	if p.ResultInDel = true; len(ports) > 0 {
		p.Publish(ports...)
	}
	return p
}

func (n *node) pod(id, network string, ports ...int) *nettest.Pod {
	n.t.Helper()
	return n.newPod(id, network, ports...).MustRun("ADD")
}

// limited adds a pod with a host port and a bandwidth limit each way.
func (n *node) limited(id, network string, port int) *nettest.Pod {
	n.t.Helper()
	return n.newPod(id, network, port).
		Ask(`{"bandwidth": {"ingressRate": 8000000, "ingressBurst": 800000, "egressRate": 16000000, "egressBurst": 800000}}`).MustRun("ADD")
}

// vethOf returns the host's end.
func vethOf(p *nettest.Pod) string {
	for _, link := range p.Result.Interfaces {
		if link.Sandbox == "" && link.Name != "cni0" && link.Name != "local0" {
			return link.Name
		}
	}
	return ""
}

// awaitPath waits for a path that is being repaired, and then requires TalksTo.
func awaitPath(p *nettest.Pod, other *nettest.Pod) {
	p.Node.T.Helper()
	for i := range p.Result.IPs {
		awaitAnswer(p.Node.T, p.Namespace, other.ID, other.Result.Addr(i), 80)
	}
	p.TalksTo(other)
}

func awaitAnswer(t nettest.TB, from *nettest.Namespace, name, host string, port int) {
	t.Helper()
	nettest.Eventually(t, fmt.Sprintf("an answer from %s at %s port %d", name, host, port), func() bool {
		reply, _ := from.Fetch("tcp", host, port, 250*time.Millisecond)
		return reply.Name == name
	})
}

// wantMasquerade requires that the pod reaches the outside under its node's address.
func wantMasquerade(p *nettest.Pod) {
	p.Node.T.Helper()
	for i := range p.Result.IPs {
		expect.Equal(p.Node.T, "the source that the outside sees of "+p.ID, p.Reaches("outside", outside[i], 80), p.Node.Addresses()[i])
	}
}

// wantPublished requires that a host port works from the outside, whose address the pod sees, and from the node's loopback.
func wantPublished(p *nettest.Pod, port int) {
	p.Node.T.Helper()
	for i := range p.Result.IPs {
		expect.Equal(p.Node.T, "the source at a host port", p.Node.LAN.Reaches(p.ID, p.Node.Addresses()[i], port), outside[i])
	}
	p.Node.Reaches(p.ID, "127.0.0.1", port)
}

// sendWhole sends one packet of a size to port 80, forbids fragments, and waits for the answer.
func sendWhole(p *nettest.Pod, to string, size int) error {
	addr := netip.MustParseAddr(to)
	header, level, option := 28, unix.SOL_IP, unix.IP_MTU_DISCOVER
	if addr.Is6() {
		header, level, option = 48, unix.SOL_IPV6, unix.IPV6_MTU_DISCOVER
	}
	return p.Do(func() error {
		conn, err := net.DialUDP("udp", nil, net.UDPAddrFromAddrPort(netip.AddrPortFrom(addr, 80)))
		if err != nil {
			return err
		}
		defer conn.Close()
		raw, _ := conn.SyscallConn()
		if _ = raw.Control(func(fd uintptr) { err = unix.SetsockoptInt(int(fd), level, option, unix.IP_PMTUDISC_DO) }); err != nil {
			return err
		} else if _, err := conn.Write(make([]byte, size-header)); err != nil {
			return err
		}
		_ = conn.SetDeadline(time.Now().Add(nettest.Scaled(10 * time.Second)))
		_, err = conn.Read(make([]byte, 512))
		return err
	})
}
