package enforce

import (
	"slices"

	"github.com/cleatnet/cleat/internal/firewall/ruleset"
	"github.com/cleatnet/cleat/internal/kernel"
	"github.com/cleatnet/cleat/internal/ledger"
	"github.com/cleatnet/cleat/internal/policy"
)

// Revoked returns what keeps a connection cut once its entry is gone. TCP needs nothing, since its segments show that they start no connection.
func (c Connection) Revoked() []policy.Revoked {
	if c.Protocol == ledger.TCP || c.Protocol.Number() == 0 {
		return nil
	}
	// IPVS gives the answers of a server on the host the Service's address before the rules see them.
	return slices.Compact([]policy.Revoked{{Protocol: c.Protocol, Client: c.Client, Server: c.Server()}, {Protocol: c.Protocol, Client: c.Client, Server: c.Dialled}})
}

// Reopens returns the cut flow of which the connection would be the server's side.
func (c Connection) Reopens() policy.Revoked {
	return policy.Revoked{Protocol: c.Protocol, Client: c.Dialled, Server: c.Client}
}

// ListRevoked returns the flows that the kernel keeps cut.
func ListRevoked(tables *ruleset.Tables) (map[policy.Revoked]bool, error) {
	all := map[policy.Revoked]bool{}
	for _, family := range kernel.Families {
		keys, err := tables.Keys(policy.RevokedSet(family))
		if err != nil {
			return nil, err
		}
		for _, key := range keys {
			all[policy.RevokedOf(key)] = true
		}
	}
	return all, nil
}

// SetRevoked keeps some more flows cut, and releases others.
func SetRevoked(tables *ruleset.Tables, cut, released []policy.Revoked) error {
	// One that has just timed out could not be removed, so those are added first too.
	var adding, removing ruleset.Change
	for _, flow := range slices.Concat(cut, released) {
		adding.AddElements = append(adding.AddElements, flow.Element())
	}
	removing.RemoveElements = adding.AddElements[len(cut):]
	for _, change := range []ruleset.Change{adding, removing} {
		if change.Empty() {
			continue
		} else if err := tables.Write(change); err != nil {
			return err
		}
	}
	return nil
}
