// Package adopt recognises what the CNI reference plugins made for a container,
// and removes it. It judges nobody.
package adopt

import (
	"crypto/sha512"
	"encoding/hex"
	"errors"
	"net/netip"
	"slices"

	"github.com/cleatnet/cleat/internal/firewall"
	"github.com/cleatnet/cleat/internal/ledger"
)

// Kind is a kind of leftover.
type Kind string

// The kinds.
const (
	Ports      Kind = "host ports"
	Masquerade Kind = "masquerade"
	Forwarding Kind = "forwarding"
	SpoofCheck Kind = "spoof check"
	IFB        Kind = "ifb"
	Backup     Kind = "tuning backup"
)

// Kinds lists them all.
var Kinds = []Kind{Ports, Masquerade, Forwarding, SpoofCheck, IFB, Backup}

// Leftover is what one plugin made for one container, in one place.
type Leftover struct {
	Kind Kind
	// Where and Name identify it. Things spells out its rules and chains.
	Where, Name string
	Things      []string
	// Network and ContainerID are empty where it does not say, and the ID may be cut short.
	Network, ContainerID string
	Addresses            []netip.Addr
	Ports                *ledger.Ports
	// Link is the host link that it serves, where it has no address.
	Link string

	// owns is nil for what is known only by its address.
	owns   func(ledger.Key) bool
	remove func() error
}

// Anonymous reports whether nothing but its address says whose it is.
func (l Leftover) Anonymous() bool { return l.owns == nil }

// BelongsTo reports whether it is that of an attachment, which has these addresses.
func (l Leftover) BelongsTo(key ledger.Key, addresses []netip.Addr) bool {
	if l.Anonymous() {
		return slices.ContainsFunc(l.Addresses, func(addr netip.Addr) bool { return slices.Contains(addresses, addr) })
	}
	return l.owns(key)
}

func (l *Leftover) addAddress(addr netip.Addr) {
	if addr.IsValid() && !slices.Contains(l.Addresses, addr) {
		l.Addresses = append(l.Addresses, addr)
	}
}

func (l *Leftover) addMapping(mapping ledger.Mapping, to netip.AddrPort) {
	l.addAddress(to.Addr())
	if l.Ports == nil {
		l.Ports = &ledger.Ports{Targets: []ledger.Target{{Address: netip.PrefixFrom(to.Addr(), to.Addr().BitLen())}}}
	}
	mapping.ContainerPort = to.Port()
	l.Ports.Mappings = append(l.Ports.Mappings, mapping)
}

// hash is how the reference plugins shorten names.
func hash(text string, digits int) string {
	sum := sha512.Sum512([]byte(text))
	return hex.EncodeToString(sum[:])[:digits]
}

// Query narrows a search, so that it seldom needs to start iptables.
type Query struct {
	Kinds []Kind
	// Key, if set, asks only for that attachment's. Addresses are its own.
	Key       *ledger.Key
	Addresses []netip.Addr
}

func (q Query) wants(kind Kind) bool {
	return slices.Contains(q.Kinds, kind) && (kind != Forwarding || q.Key == nil || len(q.Addresses) > 0)
}

// Find lists leftovers, of the living too.
func Find(wall *firewall.Firewall, query Query) ([]Leftover, error) {
	found, err := findIFBs(query)
	found = append(found, findBackups(query)...)
	if slices.ContainsFunc([]Kind{Ports, Masquerade, Forwarding, SpoofCheck}, query.wants) {
		view, viewErr := wall.View()
		if viewErr != nil {
			return nil, viewErr
		}
		inIPTables, iptablesErr := findInIPTables(view, query)
		inNFT, nftErr := findInNFT(view, query)
		inFirewalld, firewalldErr := findInFirewalld(view, query)
		found, err = slices.Concat(inIPTables, inNFT, inFirewalld, found), errors.Join(err, iptablesErr, nftErr, firewalldErr, view.NFT.Err)
	}
	return slices.DeleteFunc(found, func(l Leftover) bool {
		return !query.wants(l.Kind) || query.Key != nil && !l.BelongsTo(*query.Key, query.Addresses)
	}), err
}

// Remove removes a leftover. One that somebody else removed meanwhile is no error.
func Remove(wall *firewall.Firewall, leftover Leftover) error {
	err := leftover.remove()
	if err != nil {
		now, findErr := Find(wall, Query{Kinds: []Kind{leftover.Kind}})
		if findErr != nil || slices.ContainsFunc(now, func(l Leftover) bool { return l.Where == leftover.Where && l.Name == leftover.Name }) {
			return err
		}
	}
	// A client's next packet then finds the port's next holder.
	wall.ForgetFlows(leftover.Ports)
	return nil
}
