package agent

import (
	"fmt"
	"net"
	"net/netip"
	"strings"
	"time"

	"golang.org/x/sys/unix"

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

// pod is a container that answers with its ID on port 80.
type pod struct {
	*nettest.Container
	node    *node
	network string
	call    nettest.Call
	result  nettest.Result
}

// newPod does not attach it.
func (n *node) newPod(id, network string, ports ...int) *pod {
	n.t.Helper()
	p := &pod{Container: n.NewContainer(id), node: n, network: network}
	if p.call = p.Call(); len(ports) > 0 {
		p.call = p.call.Publish(ports...)
	}
	p.Serve(id, 80)
	return p
}

func (n *node) pod(id, network string, ports ...int) *pod {
	n.t.Helper()
	return n.newPod(id, network, ports...).must("ADD")
}

// limited adds a pod with a host port and a bandwidth limit each way.
func (n *node) limited(id, network string, port int) *pod {
	n.t.Helper()
	p := n.newPod(id, network)
	p.call.Runtime = fmt.Sprintf(`{"portMappings": [{"hostPort": %d, "containerPort": 80, "protocol": "tcp"}],
		"bandwidth": {"ingressRate": 8000000, "ingressBurst": 800000, "egressRate": 16000000, "egressBurst": 800000}}`, port)
	return p.must("ADD")
}

func (p *pod) run(verb string) error {
	call := p.call
	if verb != "ADD" {
		call.Prev = p.result.Raw
	}
	result, err := p.node.Chain(verb, p.network, call)
	if verb == "ADD" {
		p.result = result
	}
	return err
}

func (p *pod) must(verb string) *pod {
	p.node.t.Helper()
	if err := p.run(verb); err != nil {
		p.node.t.Fatalf("%s: %v", p.ID, err)
	}
	return p
}

func (p *pod) addr() string { return p.result.Addr(0) }

// veth returns the host's end.
func (p *pod) veth() string {
	for _, link := range p.result.Interfaces {
		if link.Sandbox == "" && link.Name != "cni0" && link.Name != "local0" {
			return link.Name
		}
	}
	return ""
}

// talksTo requires that the other sees the pod's own address, in each family.
func (p *pod) talksTo(other *pod) {
	p.node.t.Helper()
	for i := range p.result.IPs {
		wantEqual(p.node.t, "the source that "+other.ID+" sees of "+p.ID, p.Reaches(other.ID, other.result.Addr(i), 80), p.result.Addr(i))
	}
}

// awaitPath waits for a path that is being mended, and then requires talksTo.
func (p *pod) awaitPath(other *pod) {
	p.node.t.Helper()
	for i := range p.result.IPs {
		awaitAnswer(p.node, p.Namespace, other.ID, other.result.Addr(i), 80)
	}
	p.talksTo(other)
}

func awaitAnswer(n *node, from *nettest.Namespace, name, host string, port int) {
	n.t.Helper()
	await(n.t, fmt.Sprintf("an answer from %s at %s port %d", name, host, port), func() bool {
		reply, _ := from.Fetch("tcp", host, port, 250*time.Millisecond)
		return reply.Name == name
	})
}

func (n *node) addresses() []string { return []string{n.V4, n.V6} }

// leaves requires that the pod reaches the outside under its node's address.
func (p *pod) leaves() {
	p.node.t.Helper()
	for i := range p.result.IPs {
		wantEqual(p.node.t, "the source that the outside sees of "+p.ID, p.Reaches("outside", outside[i], 80), p.node.addresses()[i])
	}
}

// isPublished requires that a host port works from the outside, whose address the pod sees, and from the node's loopback.
func (p *pod) isPublished(port int) {
	p.node.t.Helper()
	for i := range p.result.IPs {
		wantEqual(p.node.t, "the source at a host port", p.node.site.Reaches(p.ID, p.node.addresses()[i], port), outside[i])
	}
	p.node.Reaches(p.ID, "127.0.0.1", port)
}

// sendWhole sends one packet of a size to port 80, forbids fragments, and waits for the answer.
func (p *pod) sendWhole(to string, size int) error {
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
