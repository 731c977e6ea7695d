// Package checksum computes the Internet checksum of RFC 1071, which the standard library does not export.
package checksum

import "encoding/binary"

// Of returns the checksum of the parts, taken as one message. Only the last may have an odd length. A message that contains
// its correct checksum gives zero.
func Of(parts ...[]byte) uint16 {
	var sum uint64
	for _, part := range parts {
		for ; len(part) >= 2; part = part[2:] {
			sum += uint64(binary.BigEndian.Uint16(part))
		}
		if len(part) == 1 {
			sum += uint64(part[0]) << 8
		}
	}
	for sum > 0xffff {
		sum = sum>>16 + sum&0xffff
	}
	return ^uint16(sum)
}
