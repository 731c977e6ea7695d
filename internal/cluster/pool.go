package cluster

import (
	"cmp"
	"iter"
	"math/big"
	"net/netip"

	"github.com/cleatnet/cleat/internal/base/kernel"
)

type poolKeys struct {
	bits        int
	first, last string
}

// Pool is the subnets of one family that nodes may take for themselves.
type Pool struct{ First, Last netip.Prefix }

// Pools returns a pool for each network. Kubernetes assigns subnets, so only etcd needs them.
func (c Config) Pools() (pools []Pool, err error) {
	if len(c.Networks) == 0 {
		return nil, Errorf("Network", "it is missing; give the pods' network, such as 10.244.0.0/16")
	}
	for _, network := range c.Networks {
		pool, err := c.pools.Of(kernel.FamilyOf(network.Addr())).pool(network)
		if err != nil {
			return nil, err
		}
		pools = append(pools, pool)
	}
	return pools, nil
}

func (k poolKeys) pool(network netip.Prefix) (Pool, error) {
	family := kernel.FamilyOf(network.Addr())
	shortest, longest := network.Bits()+2, network.Addr().BitLen()-2
	bits := cmp.Or(k.bits, max(shortest, kernel.Pick(family, 24, 64)))
	if shortest > longest {
		return Pool{}, Errorf(keyOf(family, "Network"), "%s has no room for four subnets; use /%d or larger", network, longest-2)
	} else if bits < shortest || bits > longest {
		return Pool{}, Errorf(keyOf(family, "SubnetLen"),
			"%d is not between %d and %d, as %s needs", bits, shortest, longest, network)
	}
	bound := func(key, text string, otherwise netip.Prefix) (netip.Prefix, error) {
		addr, err := netip.ParseAddr(text)
		switch subnet := netip.PrefixFrom(addr, bits); {
		case text == "":
			return otherwise, nil
		case err != nil || !network.Contains(addr):
			return subnet, Errorf(keyOf(family, key), "%.80q is not an address in %s", text, network)
		case subnet != subnet.Masked():
			return subnet, Errorf(keyOf(family, key), "%s does not start a /%d; write %s", addr, bits, subnet.Masked().Addr())
		default:
			return subnet, nil
		}
	}
	// The first subnet is left out, since its first address is the network's own.
	first, firstErr := bound("SubnetMin", k.first, shift(netip.PrefixFrom(network.Addr(), bits), 1))
	last, lastErr := bound("SubnetMax", k.last, shift(netip.PrefixFrom(shift(network, 1).Addr(), bits), -1))
	if err := cmp.Or(firstErr, lastErr); err != nil {
		return Pool{}, err
	} else if last.Addr().Less(first.Addr()) {
		return Pool{}, Errorf(keyOf(family, "SubnetMin"), "%s is after the last subnet, %s", first.Addr(), last.Addr())
	}
	return Pool{first, last}, nil
}

// shift returns the subnet of the same size that lies steps further on, going round at the end.
func shift(subnet netip.Prefix, steps int64) netip.Prefix {
	raw, width := subnet.Addr().AsSlice(), uint(subnet.Addr().BitLen())
	number := new(big.Int).Lsh(big.NewInt(steps), width-uint(subnet.Bits()))
	number.Add(number, new(big.Int).SetBytes(raw)).Mod(number, new(big.Int).Lsh(big.NewInt(1), width))
	addr, _ := netip.AddrFromSlice(number.FillBytes(raw))
	return netip.PrefixFrom(addr, subnet.Bits())
}

// Has reports whether subnet is one of the pool's.
func (p Pool) Has(subnet netip.Prefix) bool {
	return subnet.Bits() == p.First.Bits() && subnet == subnet.Masked() &&
		!subnet.Addr().Less(p.First.Addr()) && !p.Last.Addr().Less(subnet.Addr())
}

// Free yields, in order, the subnets that overlap none of those taken, which are sorted.
func (p Pool) Free(taken []netip.Prefix) iter.Seq[netip.Prefix] {
	return func(yield func(netip.Prefix) bool) {
		rest := taken
		for subnet := p.First; p.Has(subnet); {
			for len(rest) > 0 && !rest[0].Overlaps(subnet) && rest[0].Addr().Less(subnet.Addr()) {
				rest = rest[1:]
			}
			passed := subnet
			if len(rest) > 0 && rest[0].Overlaps(subnet) {
				passed = Cover(rest[0], subnet)
			} else if !yield(subnet) {
				return
			}
			next := shift(passed, 1).Addr()
			if !subnet.Addr().Less(next) {
				return
			}
			subnet = netip.PrefixFrom(next, subnet.Bits())
		}
	}
}

func (p Pool) String() string { return p.First.String() + " to " + p.Last.String() }
