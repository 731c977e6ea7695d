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
