package firewall

import (
	"errors"
	"fmt"
	"net"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

// noRoutes makes a network's containers reach only its subnet.
func noRoutes(n network) network {
	var ranges []any
	for _, f := range n.stack() {
		ranges = append(ranges, []keys{{"subnet": n.subnet(f)}})
	}
	n.link = merge(keys{"ipam": keys{"type": "host-local", "ranges": ranges}}, n.link)
	return n
}

// join attaches the pod to a further network, with the same ports.
func (p *pod) join(n network) *pod {
	p.host.t.Helper()
	other := &pod{p.Second(fmt.Sprint("eth", n.number), ""), p.host, n}
	return other.add()
}

func (p *pod) setRPFilter(host, container int) {
	const set = "echo %d | tee /proc/sys/net/ipv4/conf/*/rp_filter"
	p.host.Sh(set, host)
	p.Sh(set, container)
}

// portsShown returns the cell of `cleat ps` for each network that has one.
func (h *host) portsShown() string {
	h.t.Helper()
	var cells []string
	for _, row := range regexp.MustCompile(`(net\d) .* (8080\S*(?: only\))?\S*)`).FindAllStringSubmatch(h.Cleat("ps"), -1) {
		cells = append(cells, row[1]+" "+row[2])
	}
	return strings.Join(cells, "; ")
}

func (h *host) wantPortsShown(want string) {
	h.t.Helper()
	if got := h.portsShown(); got != want {
		h.t.Errorf("ps shows %q, want %q\n%s", got, want, h.Cleat("ps"))
	}
}

func (h *host) wantAnswer(families ...family) {
	h.t.Helper()
	for _, f := range families {
		wantSource(h.t, h.Outside.Reaches("a", f.host, 8080), f.outside)
	}
	h.Reaches("a", "127.0.0.1", 8080)
}

func TestPortGoesToANetworkThatAnswers(t *testing.T) {
	t.Parallel()
	for name, row := range map[string]struct {
		first  network
		driver driver
		modes  []int
	}{
		"no routes":     {noRoutes(network{}), nft, []int{0, 1, 2}},
		"default route": {network{native: true}, nft, []int{0, 1, 2}},
		"no gateway":    {noRoutes(network{link: keys{"isGateway": false}}), iptablesNFT, []int{2}},
		"ptp":           {network{link: keys{"type": "ptp"}}, legacy, []int{1}},
	} {
		for _, mode := range row.modes {
			parallel(t, fmt.Sprintf("%s, rp_filter %d", name, mode), func(t *testing.T) {
				h := newHost(t, row.driver)
				p := h.newPod("a", row.first, tcp(8080))
				p.setRPFilter(mode, mode)
				p.add()
				second := p.join(network{number: 1})
				h.wantAnswer(dualStack...)
				third := p.join(noRoutes(network{number: 2}))
				fourth := p.join(network{number: 3, native: true})
				h.wantAnswer(dualStack...)
				h.del(fourth)
				h.wantAnswer(dualStack...)
				h.del(p)
				h.wantAnswer(dualStack...)
				h.wantPortsShown("net1 8080/tcp->80")
				h.del(second)
				h.wantPortsShown("net2 8080/tcp->80(local only)")
				h.Reaches("a", "127.0.0.1", 8080)
				h.del(third)
				h.wantNothingLeft()
			})
		}
	}
}

// The second network has the default route and no ports, so replies come back by another bridge than requests left by.
func TestPsAgreesWithPacketsUnderEachRPFilter(t *testing.T) {
	t.Parallel()
	h := newHost(t, nft)
	p := h.start("a", noRoutes(network{families: []family{v4}}), tcp(8080))
	h.wantPortsShown("net0 8080/tcp->80(local only)")
	h.Outside.CannotReach(v4.host, 8080)
	p.join(network{number: 1, families: []family{v4}, portmap: keys{"capabilities": keys{}}})
	for mode := range 9 {
		onHost, inside := mode/3, mode%3
		if p.setRPFilter(onHost, inside); onHost == 1 || inside == 1 {
			h.wantPortsShown("net0 8080/tcp->80(local only)")
			h.Outside.CannotReach(v4.host, 8080)
		} else {
			h.wantPortsShown("net0 8080/tcp->80")
			h.wantAnswer(v4)
		}
	}
}

func TestPsOnOneNetwork(t *testing.T) {
	t.Parallel()
	for name, row := range map[string]struct {
		network
		mapping
		want string
	}{
		"masqAll":     {noRoutes(network{portmap: keys{"masqAll": true}}), tcp(8080), "8080/tcp->80"},
		"no gateway":  {noRoutes(network{link: keys{"isGateway": false}}), tcp(8080), "8080/tcp->80(unreachable)"},
		"for the LAN": {network{families: []family{v4}, link: keys{"ipam": keys{"type": "host-local", "subnet": "10.89.0.0/24", "routes": []keys{{"dst": "192.0.2.0/24"}}}}}, tcp(8080), "8080/tcp->80"},
		"macvlan":     {noRoutes(network{link: keys{"type": "macvlan", "master": "uplink"}}), tcp(8080), "8080/tcp->80(unreachable)"},
	} {
		parallel(t, name, func(t *testing.T) {
			h := newHost(t, nft)
			h.start("a", row.network, row.mapping)
			if h.wantPortsShown("net0 " + row.want); strings.Contains(row.want, "(") {
				h.Outside.CannotReach(v4.host, 8080)
			} else {
				h.Outside.Reaches("a", v4.host, 8080)
			}
		})
	}
}

func TestRepairMovesOnlyAPortThatIsCutOff(t *testing.T) {
	t.Parallel()
	h, only := newHost(t, nft), []family{v4}
	p := h.newPod("a", network{families: only}, tcp(8080), udp(8080))
	p.setRPFilter(2, 2)
	second := p.add().join(noRoutes(network{number: 1, families: only}))
	p.Sh("ip route replace default via %s", second.network.gateway(v4))
	h.Cleat("repair")
	h.wantPortsShown("net0 8080/tcp->80,8080/udp->80")
	h.wantAnswer(v4)

	p.setRPFilter(1, 1)
	h.Cleat("repair")
	h.wantPortsShown("net1 8080/tcp->80,8080/udp->80")
	h.wantAnswer(v4)
	h.wantEvent("from another of the container's networks")

	p.Sh("ip link del eth1; ip route add default via %s", p.network.gateway(v4))
	h.Sh("%s/cleat repair || true", h.BinDir) // It cannot bring the link back.
	h.wantAnswer(v4)
}

func TestRestrictedPortThatAnswersStays(t *testing.T) {
	t.Parallel()
	h, only := newHost(t, nft), []family{v4}
	p := h.newPod("a", noRoutes(network{families: only, portmap: keys{"allowedSources": []string{"127.0.0.1"}}}), tcp(8080))
	p.add().join(network{number: 1, families: only})
	h.Reaches("a", "127.0.0.1", 8080)
	h.Outside.CannotReach(v4.host, 8080)
}

func TestConnectionOutlastsItsPortsMove(t *testing.T) {
	t.Parallel()
	h, only := newHost(t, nft), []family{v4}
	p := h.newPod("a", noRoutes(network{families: only}), mapping{port: 8080, inside: 81})
	var listener net.Listener
	var client net.Conn
	p.Must(func() (err error) { listener, err = net.Listen("tcp", ":81"); return err })
	defer listener.Close()
	p.add()
	h.Must(func() (err error) { client, err = net.Dial("tcp", "127.0.0.1:8080"); return err })
	defer client.Close()
	server, err := listener.Accept()
	if err != nil {
		t.Fatal(err)
	}
	defer server.Close()

	p.join(network{number: 1, families: only})
	h.wantPortsShown("net1 8080/tcp->81")
	_, writeErr := client.Write([]byte("?"))
	deadlineErr := server.SetDeadline(time.Now().Add(nettest.Scaled(10 * time.Second)))
	if _, err := server.Read(make([]byte, 1)); errors.Join(err, writeErr, deadlineErr) != nil {
		t.Errorf("the connection is broken: %v", errors.Join(err, writeErr, deadlineErr))
	}
}

// macvlanOnUplink is a network on the subnet of the host and the machine outside.
func macvlanOnUplink(routes ...keys) string {
	addresses := []keys{{"address": "192.0.2.100/24", "gateway": v4.outside}, {"address": "2001:db8::100/64", "gateway": v6.outside}}
	return encode(keys{"cniVersion": "1.0.0", "name": "lan", "plugins": []keys{
		{"type": "macvlan", "master": "uplink", "ipam": keys{"type": "static", "addresses": addresses, "routes": routes}},
	}})
}

// wantAnswerOnLAN uses UDP too, for which the server takes the source of its reply from its routes.
func (h *host) wantAnswerOnLAN() {
	h.t.Helper()
	for _, f := range dualStack {
		h.Outside.Reaches("a", f.host, 8080)
		if reply, err := h.Outside.Fetch("udp", f.host, 8080, 10*time.Second); reply.Name != "a" {
			h.t.Fatalf("UDP to %s: %v", f.host, err)
		}
	}
}

func TestPortAnswersTheSubnetOfAMacvlan(t *testing.T) {
	onEachDriver(t, func(t *testing.T, h *host) {
		p := h.newPod("a", network{}, tcp(8080), udp(8080))
		p.setRPFilter(1, 1)
		lan := p.add().Second("net1", macvlanOnUplink()).MustRun("ADD")
		h.wantAnswerOnLAN()
		if said := h.Cleat("doctor --conf-dir /run/none || true"); strings.Contains(said, "published ports") {
			t.Errorf("the doctor says:\n%s", said)
		}

		// A client that the container answers through the host keeps its address.
		p.Sh("ip route add %s via %s", v4.outside, p.network.gateway(v4))
		h.Cleat("repair")
		h.wantAnswer(v4)
		lan.MustRun("DEL")
		h.wantAnswer(dualStack...)

		h.del(p)
		lan.MustRun("ADD")
		p.add()
		h.wantAnswerOnLAN()
		h.del(p)
		h.wantNothingLeft()
	})
}

// Calico's kind of link has no address on the host, which masquerades with its address on the macvlan's subnet.
func TestPortOfARoutedPodAnswersTheSubnetOfAMacvlan(t *testing.T) {
	t.Parallel()
	h := newHost(t, nft)
	p := h.newPod("a", network{link: keys{"type": "calico", "ipam": keys{
		"type": "host-local", "ranges": [][]keys{{{"subnet": "10.89.0.0/24"}}, {{"subnet": "fd89::/64"}}},
	}}}, tcp(8080), udp(8080))
	p.add().Second("net1", macvlanOnUplink()).MustRun("ADD")
	h.wantAnswerOnLAN()
	h.Reaches("a", "127.0.0.1", 8080)
}

func TestPortsPassOverAMacvlanThatMultusAttachesFirst(t *testing.T) {
	t.Parallel()
	h := newHost(t, nft)
	multus := func(delegates ...string) string {
		return fmt.Sprintf(`{"cniVersion": "1.0.0", "name": "both", "plugins": [
			{"type": "multus", "capabilities": {"portMappings": true}, "delegates": [%s]}]}`, strings.Join(delegates, ","))
	}
	lan := macvlanOnUplink(keys{"dst": v4.whole}, keys{"dst": v6.whole})
	p := h.newPod("a", network{}, tcp(8080), udp(8080))
	p.Network = multus(lan, noRoutes(network{}).conflist(""))
	p.MustRun("ADD")
	h.wantAnswerOnLAN()
	h.wantPortsShown("net0 8080/tcp->80,8080/udp->80")
	h.wantNoEvent("may lead nowhere")

	// The macvlan has the default route, so the replies to a distant client would leave by it too.
	h.Outside.Sh("ip addr add %s dev lo; ip route add %s dev eth0 src %[1]s", v4.far, v4.host)
	h.Sh("ip route replace %s via %s", v4.far, v4.outside)
	h.Outside.Reaches("a", v4.host, 8080)
	p.MustRun("DEL")
	h.wantNothingLeft()

	p.Network = multus(lan)
	p.MustRun("ADD")
	h.wantEvent("host ports may lead nowhere")
}
