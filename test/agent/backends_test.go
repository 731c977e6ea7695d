package agent

import (
	"errors"
	"fmt"
	"net"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/testkit/expect"
	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

func TestThreeHosts(t *testing.T) {
	type row struct {
		netConf string
		mtu     int
		// near and far are the links that lead to the second host and the third, which is behind a router if it can be.
		near, far string
	}
	const direct, psk = vxlan + `, "DirectRouting": true`, `, "PSK": "AQIDBAUGBwgJCgsMDQ4PEBESExQVFhcYGRobHB0eHyA="`
	each(t, map[string]row{
		"vxlan":                {ipv4(vxlan + `, "VNI": 7, "Port": 4789, "MTU": 1400, "GBP": true`), 1350, "flannel.7", "flannel.7"},
		"vxlan dual":           {dualStack(vxlan), 1430, "flannel.1", "flannel.1"},
		"direct dual":          {dualStack(direct), 1430, "eth0", "flannel.1"},
		"host-gw":              {ipv4(hostGW), 1500, "eth0", "eth0"},
		"host-gw dual":         {dualStack(hostGW), 1500, "eth0", "eth0"},
		"udp by default":       {`{"Network": "10.244.0.0/16"}`, 1472, "flannel0", "flannel0"},
		"wireguard":            {ipv4(wireguard + psk), 1420, "flannel-wg", "flannel-wg"},
		"wireguard separate":   {dualStack(wireguard), 1420, "flannel-wg", "flannel-wg"},
		"wireguard over ipv4":  {dualStack(wireguard + `, "Mode": "ipv4"`), 1420, "flannel-wg", "flannel-wg"},
		"wireguard over ipv6":  {dualStack(wireguard + `, "Mode": "ipv6"`), 1420, "flannel-wg", "flannel-wg"},
		"wireguard over which": {dualStack(wireguard + `, "Mode": "auto"`), 1420, "flannel-wg", "flannel-wg"},
	}, func(t *testing.T, r row) {
		s := newSite(t, r.netConf)
		a, b, c := s.node(), s.node(), s.node()
		if r.far != "eth0" {
			c.moveBehindRouter()
		}
		b.iptables("legacy", kubeletHint, "-P FORWARD DROP")
		c.iptables("nft", "-P FORWARD DROP")
		meet(a.start("--ip-masq"), b.start("--ip-masq"), c.start("--ip-masq"))
		expect.Contains(t, a.agent.Log(), "rules go to nft")
		expect.Contains(t, b.agent.Log(), "rules go to iptables-legacy")

		pods := []*nettest.Pod{a.pod("a1", bridged), a.pod("a2", routed), b.pod("b", routed), c.pod("c", bridged)}
		expect.Contains(t, a.Sh("ip route get %s", pods[2].Result.Addr(0)), "dev "+r.near+" ")
		expect.Contains(t, a.Sh("ip route get %s", pods[3].Result.Addr(0)), "dev "+r.far+" ")
		for _, from := range pods {
			wantMasquerade(from)
			for _, to := range pods {
				if from != to {
					from.TalksTo(to)
				}
			}
		}
		for at, from := range pods {
			to := pods[(at+2)%len(pods)]
			for i := range to.Result.IPs {
				from.Node.Reaches(to.ID, to.Result.Addr(i), 80)
				if err := sendWhole(from, to.Result.Addr(i), r.mtu); err != nil {
					t.Errorf("%d bytes from %s to %s: %v", r.mtu, from.ID, to.Result.Addr(i), err)
				}
				if err := sendWhole(from, to.Result.Addr(i), r.mtu+1); !errors.Is(err, unix.EMSGSIZE) {
					t.Errorf("a byte over the MTU from %s: got %v, want EMSGSIZE", from.ID, err)
				}
			}
		}
		expect.Contains(t, a.findings("peers"), "ok: full-size packets reach 2 other nodes")
		for _, n := range []*node{a, b, c} {
			expect.Equal(t, "fragments made by "+n.V4, n.Sh("nstat -asz IpFragCreates Ip6FragCreates | awk '/Frag/ {sum += $2} END {print sum}'"), "0")
			expect.Lacks(t, n.agent.Log(), "level=ERROR", "event=restore")
		}

		// A node that leaves takes its entries with it.
		gone := c.subnet().Addr().String()
		c.stop()
		s.remove(c.key())
		meet(a, b)
		expect.Lacks(t, a.Sh("ip route; ip neigh show nud permanent; bridge fdb"), gone, "dst "+c.V4)
		pods[0].TalksTo(pods[2])
	})
}

func TestHostGWRefusesAPeerBehindARouter(t *testing.T) {
	t.Parallel()
	s := newSite(t, ipv4(hostGW))
	s.put("10.244.9.0-24", `{"PublicIP":"198.51.100.1","BackendType":"host-gw"}`)
	n := s.node().up()
	expect.Contains(t, n.Cleat("peers"), "refused: its address 198.51.100.1 is not on the segment of eth0")
	expect.Lacks(t, n.Sh("ip route"), "10.244.9.0")
}

// The datagram is a bare IPv4 packet, as stock Flannel sends it.
func TestUDPTakesPacketsFromKnownPeersOnly(t *testing.T) {
	t.Parallel()
	s := newSite(t, ipv4(udp))
	s.put("10.244.0.0-24", `{"PublicIP":"192.0.2.2","PublicIPv6":null}`)
	n, known, stranger := s.node().up(), s.node(), s.node()
	p := n.pod("p", routed)
	var inbox net.PacketConn
	p.Must(func() (err error) {
		inbox, err = net.ListenPacket("udp4", ":9000")
		return err
	})
	defer inbox.Close()
	for _, from := range []*node{stranger, known} {
		from.Must(func() error {
			conn, err := net.Dial("udp4", n.V4+":8285")
			if err != nil {
				return err
			}
			defer conn.Close()
			_, err = conn.Write(barePacket("10.244.0.5", p.Result.Addr(0), 9000, "from "+from.V4))
			return err
		})
	}
	var got []string
	for timeout, text := 30*time.Second, make([]byte, 100); ; timeout = 300 * time.Millisecond {
		_ = inbox.SetDeadline(time.Now().Add(timeout))
		size, source, err := inbox.ReadFrom(text)
		if err != nil {
			break
		}
		got = append(got, fmt.Sprintf("%s as %s", text[:size], source))
	}
	expect.Equal(t, "what arrived", strings.Join(got, ", "), "from 192.0.2.2 as 10.244.0.5:9000")
}

// barePacket returns an IPv4 packet with a short UDP datagram between two equal ports.
func barePacket(from, to string, port uint16, text string) []byte {
	packet := []byte{0x45, 0, 0, byte(28 + len(text)), 0, 0, 0, 0, 64, unix.IPPROTO_UDP, 0, 0}
	packet = append(append(packet, net.ParseIP(from).To4()...), net.ParseIP(to).To4()...)
	sum := 0
	for i := 0; i < len(packet); i += 2 {
		sum += int(packet[i])<<8 | int(packet[i+1])
	}
	sum = ^(sum + sum>>16)
	packet[10], packet[11] = byte(sum>>8), byte(sum)
	return append(append(packet, byte(port>>8), byte(port), byte(port>>8), byte(port), 0, byte(8+len(text)), 0, 0), text...)
}
