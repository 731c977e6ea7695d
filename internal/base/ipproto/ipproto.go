// Package ipproto names the protocols that IP carries. It builds on any system, since kubectl-cleat needs it.
package ipproto

import "strconv"

// Name is a protocol's name, or its number if it is not one of those below.
type Name string

// The protocols that have ports.
const (
	TCP  Name = "tcp"
	UDP  Name = "udp"
	SCTP Name = "sctp"
)

// ICMP stands for the ICMP of either family.
const ICMP Name = "icmp"

var numbers = map[Name]uint8{TCP: 6, UDP: 17, SCTP: 132}

// Number returns the number of a protocol that has ports, and otherwise zero.
func (n Name) Number() uint8 { return numbers[n] }

// Of is the inverse of Number.
func Of(number uint8) Name {
	switch number {
	case 6:
		return TCP
	case 17:
		return UDP
	case 132:
		return SCTP
	}
	return Name(strconv.Itoa(int(number)))
}

// IsICMP reports whether a number is that of ICMP or ICMPv6.
func IsICMP(number uint8) bool { return number == 1 || number == 58 }
