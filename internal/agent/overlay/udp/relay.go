package udp

import (
	"cmp"
	"errors"
	"log/slog"
	"net"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/net/ipv4"
	"golang.org/x/sys/unix"
	"golang.org/x/time/rate"
	"golang.zx2c4.com/wireguard/tun"

	"github.com/cleatnet/cleat/internal/agent/overlay/tundev"
	"github.com/cleatnet/cleat/internal/host/link"
)

// The sizes of the batches.
const (
	// segmentBatch holds a 64 KiB burst of TCP cut into segments of 256 bytes.
	segmentBatch = 256
	receiveBatch = 64
	deliverBatch = 128
)

// relay moves packets between the device and a socket, with one goroutine each way, so in order.
type relay struct {
	device tun.Device
	name   string
	index  int
	peers  peers
	icmp   *reporter
	memory arena

	// socket is nil while the goroutines do not run.
	socket  *socket
	running sync.WaitGroup
	// failed says that the device can no longer be read.
	failed atomic.Bool
	// Warnings about unknown senders have a limit of their own, so that they cannot crowd out the other warnings.
	warnings, unknownSenders *rate.Limiter
}

func openRelay(deviceName string) (*relay, netlink.Link, error) {
	device, err := tundev.Open(deviceName)
	if err != nil {
		return nil, nil, err
	}
	found, err := link.Named(deviceName)
	if found == nil {
		_ = device.Close()
		return nil, nil, cmp.Or(err, errors.New(deviceName+" was deleted as soon as it was made"))
	}
	memory, err := mapArena(segmentBatch + receiveBatch + deliverBatch)
	if err != nil {
		_ = device.Close()
		return nil, nil, err
	}
	return &relay{
		device: device, name: deviceName, index: found.Attrs().Index, icmp: openReporter(), memory: memory,
		warnings: rate.NewLimiter(rate.Every(time.Minute), 3), unknownSenders: rate.NewLimiter(rate.Every(time.Minute), 1),
	}, found, nil
}

// start does nothing if the relay is running.
func (r *relay) start(s *socket) {
	if r.socket != nil {
		return
	}
	r.socket = s
	r.setDeadline(time.Time{})
	r.running.Go(r.sendAll)
	r.running.Go(r.receiveAll)
}

// stop waits for the goroutines to end, and leaves the device and the socket open.
func (r *relay) stop() {
	if r.socket == nil {
		return
	}
	r.setDeadline(time.Unix(1, 0))
	r.running.Wait()
	r.socket = nil
}

func (r *relay) setDeadline(deadline time.Time) {
	// These fail only on what is closed, and nothing waits on that.
	_ = r.device.File().SetDeadline(deadline)
	_ = r.socket.conn.SetDeadline(deadline)
}

func (r *relay) close() {
	r.stop()
	_ = r.device.Close()
	r.icmp.close()
	r.memory.unmap()
}

// warn logs nothing for a relay that is stopping, nor for a deleted device, which EnsureDevices reports.
func (r *relay) warn(message string, err error) {
	if !errors.Is(err, os.ErrDeadlineExceeded) && !errors.Is(err, os.ErrClosed) && r.warnings.Allow() {
		slog.Warn(message, "device", r.name, "error", err)
	}
}

// sendAll carries packets from the device to the peers.
func (r *relay) sendAll() {
	buffers, sizes := r.memory.buffers(0, segmentBatch), make([]int, segmentBatch)
	burst := make([][]byte, 0, segmentBatch)
	for {
		count, err := r.device.Read(buffers, sizes, 0)
		_, fromFile := errors.AsType[*os.PathError](err)
		switch {
		case errors.Is(err, os.ErrDeadlineExceeded):
			return
		case errors.Is(err, os.ErrClosed), fromFile && !errors.Is(err, unix.EINVAL):
			r.failed.Store(true)
			return
		case err != nil:
			r.warn("dropped packets that could not be segmented", err)
		}
		burst = burst[:0]
		for i, size := range sizes[:count] {
			burst = append(burst, buffers[i][:size])
		}
		if count > 0 {
			r.send(burst)
		}
	}
}

// send takes the segments of one packet. They have the same addresses and TTL, so the first decides for all.
func (r *relay) send(burst [][]byte) {
	first, ok := parse(burst[0])
	if !ok {
		return // It is probably IPv6, which the kernel sends on any link.
	}
	peer := r.peers.route(first.destination())
	if peer == nil {
		r.icmp.report(first, netUnreachable)
		return
	}
	for _, segment := range burst {
		if !packet(segment).decrementTTL() {
			r.icmp.report(segment, timeExceeded)
			return
		}
	}
	if err := r.socket.send(burst, peer.Endpoint); err != nil {
		r.warn("dropped packets that could not be sent to a peer", err)
	}
}

// receiveAll carries packets from the peers to the device.
func (r *relay) receiveAll() {
	messages := make([]ipv4.Message, receiveBatch)
	for i, buffer := range r.memory.buffers(segmentBatch, receiveBatch) {
		messages[i] = ipv4.Message{Buffers: [][]byte{buffer}, OOB: make([]byte, unix.CmsgSpace(4))}
	}
	buffers := r.memory.buffers(segmentBatch+receiveBatch, deliverBatch)
	batch := make([][]byte, 0, deliverBatch)
	for {
		count, err := r.socket.batch.ReadBatch(messages, 0)
		if errors.Is(err, os.ErrDeadlineExceeded) {
			return
		} else if err != nil {
			r.warn("cannot receive from peers", err)
			time.Sleep(10 * time.Millisecond)
			continue
		}
		for i := range messages[:count] {
			message := &messages[i]
			if !r.fromPeer(message) {
				continue
			}
			for datagram := range slices.Chunk(message.Buffers[0][:message.N], datagramSize(message)) {
				if !r.admit(datagram) {
					continue
				}
				// Each datagram gets a buffer of its own, in which the library may join the following segments to it.
				if batch = append(batch, append(buffers[len(batch)][:headroom], datagram...)); len(batch) == deliverBatch {
					batch = r.deliver(batch)
				}
			}
		}
		batch = r.deliver(batch)
	}
}

func (r *relay) fromPeer(message *ipv4.Message) bool {
	sender, _ := message.Addr.(*net.UDPAddr)
	if r.peers.knows(sender.AddrPort().Addr().Unmap()) {
		return true
	}
	if r.unknownSenders.Allow() {
		slog.Warn("dropped a datagram from an address that no peer has published; "+
			"if it is a node's, set that node's --public-ip to it", "sender", sender)
	}
	return false
}

// admit reports whether a peer's datagram goes on, and if so lowers its TTL.
func (r *relay) admit(datagram []byte) bool {
	p, ok := parse(datagram)
	if ok && !p.decrementTTL() {
		r.icmp.report(p, timeExceeded)
		return false
	}
	return ok
}

// deliver writes a batch to the device, and returns it empty.
func (r *relay) deliver(batch [][]byte) [][]byte {
	if len(batch) > 0 {
		if _, err := r.device.Write(batch, headroom); err != nil {
			r.warn("dropped packets that the device refused", err)
		}
	}
	return batch[:0]
}
