package enforce

import (
	"net/netip"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/host/firewall/ruleset"
	"github.com/cleatnet/cleat/internal/ledger"
	"github.com/cleatnet/cleat/internal/policy/nft"
)

// Revoked returns the flows to block so that a connection stays cut once its entry is deleted. TCP needs none,
// since its flags show that a segment starts no connection. own reports whether an address is the host's.
func (c Connection) Revoked(own func(netip.Addr) bool) []nft.Revoked {
	if c.Protocol == ledger.TCP || c.Protocol.Number() == 0 {
		return nil
	}
	flows := []nft.Revoked{{Protocol: c.Protocol, Client: c.Client, Server: c.Server()}}
	// If the server is on the host, IPVS rewrites its replies to the Service's address before the rules see them.
	if c.Dialled != c.Server() && own(c.To.Address) {
		flows = append(flows, nft.Revoked{Protocol: c.Protocol, Client: c.Client, Server: c.Dialled})
	}
	return flows
}

// Reopens returns the revoked flow that this connection would reopen from the server's side.
func (c Connection) Reopens() nft.Revoked {
	return nft.Revoked{Protocol: c.Protocol, Client: c.Dialled, Server: c.Client}
}

// ListRevoked returns the flows that the kernel keeps cut.
func ListRevoked() (map[nft.Revoked]bool, error) {
	var tables ruleset.Tables
	defer tables.Close()
	all := map[nft.Revoked]bool{}
	for _, family := range kernel.Families {
		keys, err := tables.Keys(nft.RevokedSet(family))
		if err != nil {
			return nil, err
		}
		for _, key := range keys {
			all[nft.RevokedOf(key)] = true
		}
	}
	return all, nil
}

// Revoking returns the change that keeps flows cut.
func Revoking(flows []nft.Revoked) (change ruleset.Change) {
	for _, flow := range flows {
		change.AddElements = append(change.AddElements, flow.Element())
	}
	return change
}
