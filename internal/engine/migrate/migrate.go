// Package migrate recognises and removes what the CNI reference plugins, flanneld and calico-node have made, and prepares the host
// for handing containers back to them. It does not judge whether a container is dead.
package migrate

import (
	"crypto/sha512"
	"encoding/hex"
	"errors"
	"net/netip"
	"slices"
	"strings"

	"github.com/cleatnet/cleat/internal/host/firewall"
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
	// Where and Name identify the leftover. Things lists its rules and chains.
	Where, Name string
	Things      []string
	// Network and ContainerID are empty where the leftover does not name them, and the ID may be cut short.
	Network, ContainerID string
	Addresses            []netip.Addr
	Ports                *ledger.Ports
	// Link is the host link that the leftover serves, if it names no address.
	Link string

	// Owner is one of the Names of its attachment. It is empty for what is known only by its address.
	Owner string

	removal removal
}

// Names returns the ways in which the reference plugins' things name an attachment.
func Names(key ledger.Key) []string {
	return []string{
		hash(key.Network+key.ContainerID, ownerDigits),
		hash(key.Network, 16) + "-" + hash(key.IfName+":"+key.ContainerID, 16),
		interfaceName(key.ContainerID, key.IfName),
		ContainerName(key.ContainerID),
	}
}

// ownerDigits is as much of the hash in a chain's name as an ifb's name has.
const ownerDigits = 12

// ContainerName returns the name, among the Names, that all of a container's attachments share.
func ContainerName(id string) string { return "container " + id }

// interfaceName gives the same name wherever a joined ID and interface name were cut apart, since either may contain
// the character that joined them.
func interfaceName(id, ifName string) string {
	return "interface " + strings.ReplaceAll(id+"-"+ifName, "_", "-")
}

// BelongsTo reports whether the leftover is that of an attachment, which has these addresses.
func (l Leftover) BelongsTo(key ledger.Key, addresses []netip.Addr) bool {
	if l.Owner == "" {
		return slices.ContainsFunc(l.Addresses, func(addr netip.Addr) bool { return slices.Contains(addresses, addr) })
	}
	return slices.Contains(Names(key), l.Owner)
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
	// Key, if set, asks only for that attachment's leftovers. Addresses are that attachment's.
	Key       *ledger.Key
	Addresses []netip.Addr
}

func (q Query) wants(kind Kind) bool {
	return slices.Contains(q.Kinds, kind) && (kind != Forwarding || q.Key == nil || len(q.Addresses) > 0)
}

// Find lists what the reference plugins have made, for living containers too.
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
