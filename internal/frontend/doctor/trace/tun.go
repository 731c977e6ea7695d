package trace

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"net/netip"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/base/kernel"
)

// ErrNoClient means that this host cannot create the TUN device that simulates a client.
var ErrNoClient = errors.New("cannot simulate a client")

// tun hands the host a packet as if from another machine, so that it takes the path of forwarded traffic. The kernel
// deletes the device and its routes when the descriptor is closed.
type tun struct {
	token    token
	device   int
	from, to netip.AddrPort
}

func openTUN(t token, r Request) (sender, error) {
	device, err := unix.Open("/dev/net/tun", unix.O_RDWR|unix.O_NONBLOCK|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, fmt.Errorf("%w: open /dev/net/tun: %w", ErrNoClient, err)
	}
	if err := setUpTUN(device, r.From); err != nil {
		_ = unix.Close(device)
		return nil, fmt.Errorf("%w: %w", ErrNoClient, err)
	}
	return &tun{token: t, device: device, from: netip.AddrPortFrom(r.From, uint16(32768+rand.IntN(28000))), to: r.To}, nil
}

// setUpTUN makes the device, and routes the client's address to it.
func setUpTUN(device int, client netip.Addr) error {
	request, err := unix.NewIfreq("cleat-probe%d")
	if err == nil {
		request.SetUint16(unix.IFF_TUN | unix.IFF_NO_PI)
		err = unix.IoctlIfreq(device, unix.TUNSETIFF, request)
	}
	if err != nil {
		return fmt.Errorf("make a TUN device: %w", err)
	}
	link, err := netlink.LinkByName(request.Name())
	if err == nil {
		err = netlink.LinkSetUp(link)
	}
	if err == nil && client.Is4() {
		err = kernel.LinkSysctl("ipv4", request.Name(), "forwarding").Ensure("1")
	}
	if err != nil {
		return fmt.Errorf("set up %s: %w", request.Name(), err)
	}
	// Replies must come back here, whichever table a rule picks for them, and never leave the host.
	tables := map[int]bool{unix.RT_TABLE_MAIN: true}
	rules, _ := kernel.Dump(func() ([]netlink.Rule, error) { return netlink.RuleList(int(kernel.FamilyOf(client))) })
	for _, rule := range rules {
		if rule.Table > 0 && rule.Table != unix.RT_TABLE_LOCAL {
			tables[rule.Table] = true
		}
	}
	for table := range tables {
		route := netlink.Route{LinkIndex: link.Attrs().Index, Dst: kernel.IPNet(kernel.SingleIP(client)), Table: table}
		if err := netlink.RouteAdd(&route); err != nil {
			return fmt.Errorf("route %s to %s: %w", client, request.Name(), err)
		}
	}
	return nil
}

func (t *tun) fd() int { return t.device }

func (t *tun) write(flags uint8) error {
	_, err := unix.Write(t.device, wrap(t.from.Addr(), t.to.Addr(), t.token.segment(t.from, t.to, flags)))
	return err
}

func (t *tun) send() error { return t.write(flagSYN) }

func (t *tun) receive() kind {
	for buffer := make([]byte, 2048); ; {
		size, err := unix.Read(t.device, buffer)
		if err != nil {
			return unrelated
		}
		source, protocol, payload := unwrap(buffer[:size])
		if found := t.token.classify(protocol, payload); found > request && source == t.to.Addr() {
			return found
		}
	}
}

// close resets the handshake first, or the container would repeat its SYN-ACK with the route gone.
func (t *tun) close() {
	_ = t.write(flagRST)
	_ = unix.Close(t.device)
}
