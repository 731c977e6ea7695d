package firewall

import (
	"io"
	"net"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/host/conntrack"
	"github.com/cleatnet/cleat/internal/ledger"
	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

// entriesTo lists the host's conntrack entries of a protocol that lead to an address.
func (h *host) entriesTo(protocol, address string) string {
	h.t.Helper()
	return h.Sh("conntrack -L -o id -p %s --reply-src %s 2>/dev/null | grep -o 'id=[0-9]*' || true", protocol, address)
}

// dialInBackground gives the first word that a server says, or the error, whenever that comes.
func dialInBackground(from *nettest.Namespace, address string, port int) <-chan string {
	answer := make(chan string, 1)
	go func() {
		var text []byte
		err := from.Do(func() error {
			conn, err := net.DialTimeout("tcp", net.JoinHostPort(address, strconv.Itoa(port)), nettest.Scaled(40*time.Second))
			if err != nil {
				return err
			}
			defer conn.Close()
			text, err = io.ReadAll(conn)
			return err
		})
		if name, _, _ := strings.Cut(string(text), " "); err == nil {
			answer <- name
		} else {
			answer <- err.Error()
		}
	}()
	return answer
}

func TestWaitingClientsReachTheNewHolder(t *testing.T) {
	t.Parallel()
	for name, row := range map[string]struct {
		driver  driver
		without string
	}{"nft": {nft, ""}, "iptables": {iptablesNFT, ""}, "with no child": {nft, "delete-echo"}} {
		parallel(t, name, func(t *testing.T) {
			h, n := newHost(t, row.driver), network{native: true}
			h.Env = []string{"CLEAT_WITHOUT=" + row.without}
			bystander, dead := h.start("bystander", n, tcp(8081)), h.start("dead", n, tcp(8080))
			h.Outside.Reaches("bystander", v4.host, 8081)
			kept := h.entriesTo("tcp", bystander.addr(v4))
			// The neighbour entries keep the host from telling the clients that the address is dead.
			for _, f := range dualStack {
				h.Sh("ip neighbour replace %s lladdr 02:00:00:00:00:99 dev br0", dead.addr(f))
			}
			dead.crash()
			var answers []<-chan string
			for _, f := range dualStack {
				answers = append(answers, dialInBackground(h.Outside.Namespace, f.host, 8080))
				nettest.Eventually(t, "an entry that leads to the dead", func() bool { return h.entriesTo("tcp", dead.addr(f)) != "" })
			}
			// Between the holders a client would be refused, and give up.
			h.loadNative("table inet quiet { chain input { type filter hook input priority 0; tcp dport 8080 drop; }; }")

			h.start("heir", n, tcp(8080))
			for _, answer := range answers {
				if got := <-answer; got != "heir" {
					t.Errorf("a waiting client got %q, want the heir", got)
				}
			}
			if now := h.entriesTo("tcp", bystander.addr(v4)); now != kept || kept == "" {
				t.Errorf("the bystander's entry is now %q, and was %q", now, kept)
			}
			h.wantNoEvent("warn")
		})
	}
}

func TestDelTakesThePortsEntries(t *testing.T) {
	t.Parallel()
	h, n := newHost(t, nft), network{native: true}
	for protocol, state := range map[string]string{"tcp": "--state ESTABLISHED", "sctp": "--state ESTABLISHED --orig-vtag 1 --reply-vtag 2"} {
		// Such entries outlast their connections by days. One is for a port that is not the container's.
		p := h.start(protocol, n, mapping{port: 8080, inside: 8080, protocol: protocol})
		for _, port := range []int{8080, 8090} {
			h.Sh("conntrack -I -p %s -s %s -d %s --sport 4%04[4]d --dport %[4]d --dst-nat %s -t 1000 %s 2>&1", protocol, v4.outside, v4.host, port, p.addr(v4), state)
		}
		h.del(p)
		nettest.Eventually(t, "one "+protocol+" entry to be left", func() bool { return len(strings.Fields(h.entriesTo(protocol, p.addr(v4)))) == 1 })
		h.Sh("conntrack -L -p %s | grep dport=8090", protocol)
	}
}

func TestLateReplyDoesNotKeepAFlow(t *testing.T) {
	t.Parallel()
	h, n := newHost(t, nft), network{native: true}
	h.start("first", n, tcp(8080))
	var listener net.PacketConn
	h.Must(func() (err error) {
		listener, err = net.ListenPacket("udp4", ":8125")
		return err
	})
	defer listener.Close()
	s := newSender(t, h.Outside.Namespace, v4.host, 8125)
	s.askFor(time.Millisecond)
	_ = listener.SetReadDeadline(time.Now().Add(nettest.Scaled(10 * time.Second)))
	_, client, err := listener.ReadFrom(nil)
	if err != nil {
		t.Fatal(err)
	}
	// The listener goes on answering until its entry has gone, and one answer has begun another.
	p := h.newPod("a", n, udp(8125))
	added, reversed := make(chan error, 1), conntrack.Filter{Family: kernel.IPv4, Protocol: ledger.UDP, Port: uint16(client.(*net.UDPAddr).Port)}
	go func() { added <- p.run("ADD") }()
	nettest.Eventually(t, "an entry that the reply has begun", func() bool {
		var found conntrack.Selection
		_, _ = listener.WriteTo([]byte("host"), client)
		h.Must(func() (err error) {
			found, err = conntrack.Select(reversed, func(e conntrack.Entry) bool { return e.Client.Port() == 8125 })
			return err
		})
		return len(found) > 0
	})
	if err := <-added; err != nil {
		t.Fatal(err)
	}
	s.reaches("a")
}

func TestAddLeavesTheSearchToAChild(t *testing.T) {
	t.Parallel()
	h, n := newHost(t, nft), network{native: true}
	h.start("first", n, tcp(8080))
	h.Serve("host", 8125)
	s := newSender(t, h.Outside.Namespace, v4.host, 8125)
	s.reaches("host")
	trace := h.traced("sendto", h.newPod("a", n, udp(8125)))
	s.reaches("a")
	searches := 0
	for line := range strings.Lines(trace) {
		if strings.Contains(line, "IPCTNL_MSG_CT_GET") {
			if searches++; strings.Contains(line, "<cleat>") {
				t.Errorf("ADD itself lists the entries: %s", line)
			}
		}
	}
	if searches == 0 {
		t.Errorf("nothing lists the entries:\n%s", trace)
	}
}
