package udp

import (
	"fmt"

	"golang.org/x/sys/unix"
)

const (
	// headroom is where the TUN library puts the virtio header of a packet that it writes.
	headroom = 16
	// bufferSize fits any packet. It is no power of two, so that the buffers do not share cache sets.
	bufferSize = 1<<16 + 1600
)

// arena is memory for packets. Any buffer may have to hold 64 KiB, and most never
// hold more than one MTU. Outside Go's heap, what is not touched costs nothing.
type arena []byte

func mapArena(buffers int) (arena, error) {
	memory, err := unix.Mmap(-1, 0, buffers*bufferSize, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		return nil, fmt.Errorf("map memory for packets: %w", err)
	}
	_ = unix.Madvise(memory, unix.MADV_NOHUGEPAGE) // It fails where there are no huge pages.
	return memory, nil
}

// buffers returns count buffers, starting at the one numbered first.
func (a arena) buffers(first, count int) [][]byte {
	buffers := make([][]byte, count)
	for i := range buffers {
		buffers[i] = a[(first+i)*bufferSize:][:bufferSize:bufferSize]
	}
	return buffers
}

func (a arena) unmap() { _ = unix.Munmap(a) }
