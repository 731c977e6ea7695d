package nft

import (
	"github.com/google/nftables"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/host/firewall/nft/stmt"
)

// portMaps hold the mappings of one family and one kind of host address. The
// address and the port have a map each, since nft before 0.9.4 cannot list a
// map of both. The third says which chain has the mapping's conditions and SNAT.
type portMaps struct {
	key                   []stmt.Field
	address, port, policy *set
}

// familySets are the sets that each family has.
type familySets struct {
	// wildcard is keyed by protocol and port, and bound by the host's address too.
	wildcard, bound portMaps
	// masquerade sends an address to the chain of its subnet.
	masquerade *set
	// self pairs each address with itself, where it has no subnet to match.
	self *set
	// confined has the masqueraded addresses, on a host whose kill switch Cleat copies.
	confined *set
}

var (
	// known holds every set by name.
	known = map[string]*set{}

	setsOf   = map[kernel.Family]familySets{kernel.IPv4: declareFamily(kernel.IPv4), kernel.IPv6: declareFamily(kernel.IPv6)}
	localnet = declare("localnet", nftables.SetDatatype{}, nftables.TypeIFName)
	isolated = declare("isolated", nftables.SetDatatype{}, nftables.TypeIFName)
)

func declare(name string, data nftables.SetDatatype, key ...nftables.SetDatatype) *set {
	known[name] = &set{name: name, key: key, data: data}
	return known[name]
}

func declareFamily(family kernel.Family) familySets {
	address, digit := kernel.Pick(family, nftables.TypeIPAddr, nftables.TypeIP6Addr), kernel.Pick(family, "4", "6")
	ports := func(prefix string, fields []stmt.Field, key ...nftables.SetDatatype) portMaps {
		key = append(key, nftables.TypeInetProto, nftables.TypeInetService)
		return portMaps{
			key:     append(fields, stmt.Protocol, stmt.DestinationPort),
			address: declare(prefix+"_address"+digit, address, key...),
			port:    declare(prefix+"_port"+digit, nftables.TypeInetService, key...),
			policy:  declare(prefix+"_policy"+digit, nftables.TypeVerdict, key...),
		}
	}
	return familySets{
		wildcard:   ports("any", nil),
		bound:      ports("bound", []stmt.Field{stmt.Destination(family)}, address),
		masquerade: declare("masquerade"+digit, nftables.TypeVerdict, address),
		self:       declare("self"+digit, nftables.SetDatatype{}, address, address),
		confined:   declare("confined"+digit, nftables.SetDatatype{}, address),
	}
}
