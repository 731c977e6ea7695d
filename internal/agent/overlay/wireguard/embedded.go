package wireguard

import (
	"errors"
	"fmt"
	"log/slog"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
	"golang.org/x/time/rate"
	"golang.zx2c4.com/wireguard/conn"
	wg "golang.zx2c4.com/wireguard/device"
	"golang.zx2c4.com/wireguard/tun"
	"golang.zx2c4.com/wireguard/wgctrl/wgtypes"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/cleatnet/cleat/internal/agent/overlay/tundev"
)

const (
	handshakeTries = 4
	handshakePause = 150 * time.Millisecond
)

// embedded is wireguard-go on a TUN device. The device disappears when the agent exits.
type embedded struct {
	*wg.Device
	link *mtuTUN
	// control is the socket for the wg program, if it could be made.
	control    net.Listener
	handshakes sync.Once
}

// mtuTUN is a TUN device whose MTU the agent reports to the library, which limits its padding by that.
type mtuTUN struct {
	tun.Device
	mtu    atomic.Int32
	events chan tun.Event
}

func (t *mtuTUN) MTU() (int, error)        { return int(t.mtu.Load()), nil }
func (t *mtuTUN) Events() <-chan tun.Event { return t.events }

// fragmenting is a socket that works on a path whose MTU is smaller than the link's. The library sends packets
// in GSO batches, which the kernel refuses on such a path, because it fragments only single datagrams.
type fragmenting struct{ conn.Bind }

func (f fragmenting) Send(packets [][]byte, to conn.Endpoint) error {
	err := f.Bind.Send(packets, to)
	if len(packets) == 1 || !errors.Is(err, unix.EMSGSIZE) && !errors.Is(err, unix.EINVAL) {
		return err
	}
	// If some packets of the batch did go out, the peer drops the repeats as replays.
	for i := range packets {
		if err := f.Bind.Send(packets[i:i+1], to); err != nil {
			return err
		}
	}
	return nil
}

// openEmbedded makes the device. A quiet one starts no handshake until it has a packet to send.
func openEmbedded(name string, quiet bool) (implementation, error) {
	device, err := tundev.Open(name)
	if err != nil {
		return nil, err
	}
	e := &embedded{link: &mtuTUN{Device: device, events: make(chan tun.Event)}}
	e.Device = wg.NewDevice(e.link, fragmenting{conn.NewDefaultBind()}, &wg.Logger{Verbosef: wg.DiscardLogf, Errorf: errorLogger(name)})
	if quiet {
		e.handshakes.Do(func() {})
	}
	e.control = serveControl(name, e.Device)
	return e, nil
}

// errorLogger logs one error a minute at most, since the library reports every packet that it fails to send.
func errorLogger(name string) func(string, ...any) {
	limit := rate.NewLimiter(rate.Every(time.Minute), 1)
	return func(format string, args ...any) {
		if limit.Allow() {
			slog.Warn("WireGuard reports an error", "device", name, "error", fmt.Sprintf(format, args...))
		}
	}
}

func (e *embedded) read() (*wgtypes.Device, error) {
	text, err := e.IpcGet()
	if err != nil {
		return nil, err
	}
	return decodeDevice(text)
}

func (e *embedded) configure(config wgtypes.Config) error {
	if err := e.IpcSet(encodeConfig(config)); err != nil {
		return err
	}
	if err := e.Up(); err != nil {
		return err
	}
	if len(config.Peers) > 0 {
		e.handshakes.Do(func() { go e.startHandshakes() })
	}
	return nil
}

// startHandshakes starts a handshake with each of the first peers. They may hold sessions that ended with
// the last agent, and would send into those for 15 s before they asked for new ones.
//
// Two handshakes that cross cancel each other, and WireGuard retries only after 5 s.
// So this tries again sooner, after random pauses that two nodes will not share.
func (e *embedded) startHandshakes() {
	for round := range handshakeTries {
		state, err := e.read()
		if err != nil {
			return
		}
		for _, known := range state.Peers {
			if peer := e.LookupPeer(wg.NoisePublicKey(known.PublicKey)); peer != nil && known.LastHandshakeTime.IsZero() {
				if round > 0 {
					peer.ExpireCurrentKeypairs() // There is no key pair, but this lifts the limit on handshakes.
				}
				_ = peer.SendHandshakeInitiation(false) // The library logs a failure.
			}
		}
		select {
		case <-e.Wait():
			return
		case <-time.After(wait.Jitter(handshakePause<<round, 1)):
		}
	}
}

func (e *embedded) update(mtu int, moved bool) error {
	if e.link.mtu.Swap(int32(mtu)) != int32(mtu) {
		e.link.events <- tun.EventMTUUpdate
	}
	if moved {
		// This forgets the source address that each peer was last answered from.
		return e.BindUpdate()
	}
	return nil
}

func (e *embedded) stopped() bool {
	select {
	case <-e.Wait():
		return true
	default:
		return false
	}
}

func (e *embedded) close() {
	if e.control != nil {
		_ = e.control.Close()
	}
	e.Close()
	close(e.link.events)
}
