package snoop

import (
	"encoding/binary"
	"slices"
)

// stream puts one direction of a TCP connection back in order, and splits it into DNS messages.
type stream struct {
	// next is the sequence number that follows the bytes that are in order. partial has those of them that are not yet a
	// whole message.
	next    uint32
	partial []byte
	// early has the segments that have come ahead of a gap, in order, and earlyBytes is the memory that they take.
	early      []segment
	earlyBytes int
}

type segment struct {
	sequence uint32
	data     []byte
}

const (
	// maxEarlyBytes has room for the largest message.
	maxEarlyBytes = 128 << 10
	// segmentOverhead is what keeping a segment costs besides its data.
	segmentOverhead = 64
)

// ahead returns how far a sequence number is ahead of the stream.
func (s *stream) ahead(sequence uint32) int { return int(int32(sequence - s.next)) }

// missed reports whether the receiver has acknowledged bytes that the stream has not seen, besides a FIN. They have gone by while
// the agent was frozen, and will not come again.
func (s *stream) missed(reply packet) bool {
	return reply.flags&flagACK != 0 && s.ahead(reply.acknowledged) > 1
}

func (s *stream) size() int { return cap(s.partial) + s.earlyBytes }

// add takes a segment, and calls handle for each message that it completes. The receiver can read nothing beyond a gap either,
// so an early segment need not be held. add returns false if it has no room for one, which must then be dropped.
func (s *stream) add(sequence uint32, data []byte, handle func(message []byte)) bool {
	if len(data) > 0 && s.ahead(sequence) > 0 {
		return s.keep(sequence, data)
	}
	s.extend(segment{sequence, data})
	for len(s.early) > 0 && s.ahead(s.early[0].sequence) <= 0 {
		s.extend(s.early[0])
		s.earlyBytes -= len(s.early[0].data) + segmentOverhead
		s.early = slices.Delete(s.early, 0, 1)
	}
	rest := s.partial
	for len(rest) >= 2 {
		end := 2 + int(binary.BigEndian.Uint16(rest))
		if len(rest) < end {
			break
		}
		handle(rest[2:end])
		rest = rest[end:]
	}
	if len(rest) < len(s.partial) {
		s.partial = append([]byte(nil), rest...)
	}
	if len(s.early) == 0 {
		s.early = nil
	}
	return true
}

// extend adds what is new in a segment that is not early.
func (s *stream) extend(one segment) {
	if seen := -s.ahead(one.sequence); seen >= 0 && seen < len(one.data) {
		s.partial, s.next = append(s.partial, one.data[seen:]...), s.next+uint32(len(one.data)-seen)
	}
}

func (s *stream) keep(sequence uint32, data []byte) bool {
	at, found := slices.BinarySearchFunc(s.early, sequence, func(one segment, wanted uint32) int { return int(int32(one.sequence - wanted)) })
	if found && len(s.early[at].data) >= len(data) {
		return true
	} else if s.earlyBytes+len(data)+segmentOverhead > maxEarlyBytes {
		return false
	}
	s.early = slices.Insert(s.early, at, segment{sequence, slices.Clone(data)})
	s.earlyBytes += len(data) + segmentOverhead
	return true
}
