package model

import (
	"net/netip"
	"slices"

	"github.com/cleatnet/cleat/internal/kernel"
)

// Uplink is a link with addresses that the host routes by source. A published port's reply gets such an address only
// after routing. So a connection that arrives there is marked, and routing rules for the mark repeat those for the address.
type Uplink struct {
	Link      string
	Family    kernel.Family
	Addresses []netip.Addr
	// Mark is what replies have in the bits of UplinkMask, from prerouting until they are forwarded.
	Mark uint32
	// Yields has the bits that others' routing rules read, and UplinkMask. A packet with any of them is not marked.
	Yields uint32
}

// The marks lie below the bits of portmap, kube-proxy, Calico and Tailscale, and spare those of Cilium and AWS.
const (
	UplinkMask uint32 = 0x1fff
	// RequestBit tells a request's mark from a reply's.
	RequestBit uint32 = 0x40
	// EitherMask matches both.
	EitherMask = UplinkMask &^ RequestBit
)

// RequestMark is the mark of the connection, and of its requests. Only a reverse path filter needs the latter.
func (u Uplink) RequestMark() uint32 { return u.Mark | RequestBit }

// UplinksOf returns those of one family.
func UplinksOf(all []Uplink, family kernel.Family) []Uplink {
	return slices.DeleteFunc(slices.Clone(all), func(u Uplink) bool { return u.Family != family })
}
