package snoop

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strconv"
	"strings"
	"time"

	nfqueue "github.com/florianl/go-nfqueue/v2"
	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/policy/nft"
)

const (
	// A full queue drops packets, since one that went by would give its pod an address that the rules do not have.
	queueLength = 4096
	// The buffer takes memory only for the packets that wait.
	queueBytes = 4 << 20
)

// queue is a netfilter queue with its own reader.
type queue struct {
	socket *nfqueue.Nfqueue
	stop   context.CancelFunc
}

// waiting is a packet that the kernel holds.
type waiting struct {
	socket *nfqueue.Nfqueue
	id     uint32
}

// release lets the packet go on, or drops it. If that fails, the queue has been closed and the packet is gone.
func (w waiting) release(accept bool) {
	verdict := nfqueue.NfDrop
	if accept {
		verdict = nfqueue.NfAccept
	}
	_ = w.socket.SetVerdict(w.id, verdict)
}

// openQueue calls handle for each packet. No rule may lead to the queue yet, as the library takes a packet for a reply.
func openQueue(number uint16, handle func(waiting, []byte)) (*queue, error) {
	ctx, stop := context.WithCancel(context.Background())
	socket, err := nfqueue.Open(&nfqueue.Config{
		NfQueue: number, MaxQueueLen: queueLength, MaxPacketLen: 0xffff, Copymode: nfqueue.NfQnlCopyPacket,
	})
	if err != nil {
		stop()
		return nil, fmt.Errorf("open a netlink socket: %w", err)
	}
	q := &queue{socket, stop}
	err = errors.Join(socket.Con.SetReadBuffer(queueBytes), socket.SetOption(netlink.NoENOBUFS, true))
	if err == nil {
		err = socket.RegisterWithErrorFunc(ctx, func(a nfqueue.Attribute) int {
			if a.PacketID != nil && a.Payload != nil {
				handle(waiting{socket, *a.PacketID}, *a.Payload)
			} else if a.PacketID != nil {
				waiting{socket, *a.PacketID}.release(false)
			}
			return 0
		}, func(err error) int {
			// The kernel refuses the verdict for a packet that it has dropped meanwhile, as it does when a link goes down.
			if !errors.Is(err, unix.ENOENT) && ctx.Err() == nil {
				time.Sleep(time.Millisecond)
			}
			return 0
		})
	}
	if err != nil {
		q.close()
		return nil, fmt.Errorf("read netfilter queue %d, which needs the module nfnetlink_queue and no other reader: %w", number, err)
	}
	return q, nil
}

func (q *queue) close() {
	q.stop()
	_ = q.socket.Close() // The kernel frees the queue with its socket.
}

// Overflows returns how many DNS packets the kernel has dropped because their queue was full.
func Overflows() (packets uint64, _ error) {
	text, err := os.ReadFile("/proc/thread-self/net/netfilter/nfnetlink_queue")
	for row := range strings.Lines(string(text)) {
		var columns []uint64
		for field := range strings.FieldsSeq(row) {
			number, _ := strconv.ParseUint(field, 10, 64)
			columns = append(columns, number)
		}
		// These are the queue's number, and the drops for its length and for its socket's buffer.
		if len(columns) > 6 && columns[0]&^0xff == nft.FirstQueue {
			packets += columns[5] + columns[6]
		}
	}
	return packets, err
}
