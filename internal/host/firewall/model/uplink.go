package model

import (
	"net/netip"
	"slices"

	"github.com/cleatnet/cleat/internal/base/kernel"
)

// Uplink is a link with addresses that the host routes by source. A published port's reply gets such an address only
// after routing. So a connection that arrives there is marked, and routing rules for the mark repeat those for the address.
type Uplink struct {
	// Link has the addresses, and Links are those by which requests for them count as the uplink's.
	// Links is empty, which stands for any link, if the addresses are on the loopback or a dummy link.
	Link      string
	Links     []string
	Family    kernel.Family
	Addresses []netip.Addr
	// Mark is the connection's, and its packets' from prerouting until they are forwarded. Requests need it for reverse path filters.
	Mark uint32
	// Yields has the bits that others' routing rules read, and UplinkMask. A packet with any of them is not marked.
	Yields uint32
}

// UplinkMask has the bits of such a mark. They lie below those of portmap, kube-proxy, Calico and Tailscale, and avoid AWS's.
const UplinkMask uint32 = 0x1f7f

// Label returns the number of the uplink's conntrack label, which is the part of its mark that tells uplinks apart.
// A connection gets the label as well as the mark, because other programs overwrite connection marks and leave labels alone.
func (u Uplink) Label() int { return int(u.Mark & 0x7f) }

// UplinksOf returns those of one family.
func UplinksOf(all []Uplink, family kernel.Family) []Uplink {
	return slices.DeleteFunc(slices.Clone(all), func(u Uplink) bool { return u.Family != family })
}
