package firewall

import (
	"net"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

// sender keeps one UDP flow going, from one source port.
type sender struct {
	t      *testing.T
	socket net.PacketConn
	to     *net.UDPAddr
}

func newSender(t *testing.T, from *nettest.Namespace, address string, port int) *sender {
	t.Helper()
	return newSenderAt(t, from, "", address, port)
}

func newSenderAt(t *testing.T, from *nettest.Namespace, source, address string, port int) *sender {
	t.Helper()
	s := &sender{t: t, to: &net.UDPAddr{IP: net.ParseIP(address), Port: port}}
	from.Must(func() (err error) {
		s.socket, err = net.ListenPacket("udp", net.JoinHostPort(source, "0"))
		return err
	})
	t.Cleanup(func() { _ = s.socket.Close() })
	return s
}

// ask sends a packet, and returns the name in the next answer, if one comes soon.
func (s *sender) ask() string { return s.askFor(100 * time.Millisecond) }

func (s *sender) askFor(timeout time.Duration) string {
	_, _ = s.socket.WriteTo([]byte("?"), s.to)
	_ = s.socket.SetReadDeadline(time.Now().Add(timeout))
	text := make([]byte, 512)
	size, _, _ := s.socket.ReadFrom(text)
	name, _, _ := strings.Cut(string(text[:size]), " ")
	return name
}

// reaches never pauses for long, so a stale flow cannot simply expire.
func (s *sender) reaches(name string) {
	s.t.Helper()
	nettest.Eventually(s.t, name+" to answer at "+s.to.String(), func() bool { return s.ask() == name })
}

// flowID returns the kernel's identity for the host's entry that tracks the flow.
func (s *sender) flowID(h *host) string {
	s.t.Helper()
	port := strconv.Itoa(s.socket.LocalAddr().(*net.UDPAddr).Port)
	return h.Sh("conntrack -L -o id -p udp --orig-dst %s --sport %s | grep -o 'id=[0-9]*'", s.to.IP, port)
}

func TestSteadyUDPSendersFollowThePort(t *testing.T) {
	inEachCase(t, shapes, func(t *testing.T, h *host, n network) {
		const port = 8125
		// Its rules turn connection tracking on, and keep it on.
		bystander := h.start("bystander", n, udp(port+1))
		h.Outside.Serve("outside", port)
		senders := []*sender{newSender(t, h.Namespace, "127.0.0.1", port)}
		others := map[*sender]string{}
		for _, f := range dualStack {
			senders = append(senders, newSender(t, h.Outside.Namespace, f.host, port), newSender(t, bystander.Namespace, f.host, port))
			for name, s := range map[string]*sender{
				"outside":   newSender(t, bystander.Namespace, f.outside, port),
				"bystander": newSender(t, h.Outside.Namespace, f.host, port+1),
			} {
				s.reaches(name)
				others[s] = s.flowID(h)
			}
		}
		allReach := func(name string) {
			t.Helper()
			for _, s := range senders {
				s.reaches(name)
			}
			for s, id := range others {
				if s.ask(); s.flowID(h) != id {
					t.Errorf("the flow to %s lost its entry when %s took the port", s.to, name)
				}
			}
		}
		h.Serve("host", port)
		allReach("host")

		a := h.start("a", n, udp(port))
		allReach("a")
		a.crash()
		b := h.newPod("b", n, udp(port)).sandboxOf("statsd", "uid-1").add()
		allReach("b")
		c := h.newPod("c", n, udp(port)).sandboxOf("statsd", "uid-1").add()
		allReach("c")
		kept := senders[1].flowID(h)
		if h.del(b); senders[1].flowID(h) != kept {
			t.Error("a late DEL removed the entry of a flow to the new holder")
		}
		h.del(c)
		allReach("host")
	})
}

func TestUDPSendersComeBackAfterAFlush(t *testing.T) {
	onEachDriver(t, func(t *testing.T, h *host) {
		n := network{native: true}
		h.Serve("host", 8125)
		h.start("a", n, udp(8125))
		h.flush()
		h.iptables("-A INPUT -m conntrack --ctstate ESTABLISHED -j ACCEPT")
		s := newSender(t, h.Outside.Namespace, v4.host, 8125)
		s.reaches("host")
		h.start("b", n)
		s.reaches("a")
	})
}

func TestUDPSendersComeBackWithTheSharedRules(t *testing.T) {
	onEachDriver(t, func(t *testing.T, h *host) {
		h.Serve("host", 8125)
		h.start("a", network{native: true}, udp(8125))
		if h.driver == nft {
			h.Sh("nft flush chain inet cleat prerouting")
		} else {
			h.iptables("-t nat -F PREROUTING")
		}
		s := newSender(t, h.Outside.Namespace, v4.host, 8125)
		s.reaches("host")
		h.Cleat("repair")
		s.reaches("a")
	})
}
