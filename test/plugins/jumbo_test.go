package plugins

import (
	"fmt"
	"net"
	"testing"
	"time"

	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

// wantDatagram sends one that is larger than Ethernet's frames. TCP would hide a mismatch, since it agrees on a segment size.
func wantDatagram(t *testing.T, from, to *nettest.Container, address string) {
	t.Helper()
	const size = 8000
	to.Serve(to.ID, 80)
	from.Reaches(to.ID, address, 80)
	var socket net.PacketConn
	to.Must(func() (err error) { socket, err = net.ListenPacket("udp4", ":9"); return err })
	defer socket.Close()
	from.Must(func() error {
		conn, err := net.Dial("udp4", address+":9")
		if err != nil {
			return err
		}
		defer conn.Close()
		_, err = conn.Write(make([]byte, size))
		return err
	})
	_ = socket.SetDeadline(time.Now().Add(nettest.Scaled(5 * time.Second)))
	if got, _, err := socket.ReadFrom(make([]byte, 2*size)); got != size {
		t.Errorf("%s got %d of the %d bytes from %s: %v", to.ID, got, size, from.ID, err)
	}
}

func TestContainersGetTheMTUOfAForeignBridge(t *testing.T) {
	t.Parallel()
	for _, mtu := range []int{9000, 1400} {
		t.Run(fmt.Sprint(mtu), func(t *testing.T) {
			h, c := newHost(t)
			neighbour := h.NewContainer("neighbour")
			h.Sh("ip link add br0 up type bridge; ip link add nic up mtu %d master br0 type veth peer name eth0 mtu %[1]d netns neighbour", mtu)
			neighbour.Sh("ip addr add 10.1.0.200/24 dev eth0; ip link set eth0 up")
			addChecked(t, h, bridge(onBr0, ipv4), c.Call())
			facts{"ip link show br0": fmt.Sprint("mtu ", mtu), "ip -n c1 link show eth0": fmt.Sprint("mtu ", mtu)}.holdIn(t, h.Namespace)
			wantDatagram(t, neighbour, c, "10.1.0.2")
			wantDatagram(t, c, neighbour, "10.1.0.200")
		})
	}
}
