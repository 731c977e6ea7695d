package plugin

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/host/ipam"
	"github.com/cleatnet/cleat/internal/ledger"
)

type rangeKeys struct {
	Subnet     string `json:"subnet"`
	RangeStart string `json:"rangeStart"`
	RangeEnd   string `json:"rangeEnd"`
	Gateway    string `json:"gateway"`
}

func parseSubnet(key, text string) (ipam.Range, error) {
	subnet, err := parsePrefix(key, text)
	if err != nil {
		return ipam.Range{}, err
	}
	r, err := ipam.NewRange(subnet)
	if err != nil {
		return ipam.Range{}, invalid(key, "%w", err)
	}
	return r, nil
}

func (k rangeKeys) parse(at string) (ipam.Range, error) {
	r, subnetErr := parseSubnet(at+"subnet", k.Subnet)
	start, startErr := parseAddr(at+"rangeStart", k.RangeStart)
	end, endErr := parseAddr(at+"rangeEnd", k.RangeEnd)
	gateway, gatewayErr := parseAddr(at+"gateway", k.Gateway)
	if err := cmp.Or(subnetErr, startErr, endErr, gatewayErr); err != nil {
		return r, err
	}
	r.Start, r.End, r.Gateway = cmp.Or(start, r.Start), cmp.Or(end, r.End), cmp.Or(gateway, r.Gateway)
	switch {
	case !r.Subnet.Contains(r.Start):
		return r, invalid(at+"rangeStart", "%s is not in the subnet %s", r.Start, r.Subnet)
	case !r.Subnet.Contains(r.End):
		return r, invalid(at+"rangeEnd", "%s is not in the subnet %s", r.End, r.Subnet)
	case r.End.Less(r.Start):
		return r, invalid(at+"rangeStart", "%s is after rangeEnd, %s", r.Start, r.End)
	case r.Gateway.Is4() != r.Start.Is4():
		return r, invalid(at+"gateway", "%s is not of the same family as %s", r.Gateway, r.Subnet)
	}
	return r, nil
}

// rangeSets gathers sets from several keys, and keeps the first error.
type rangeSets struct {
	sets []ipam.RangeSet
	all  []ipam.Range
	err  error
}

func (s *rangeSets) add(key string, set []rangeKeys) {
	if len(set) == 0 {
		s.err = cmp.Or(s.err, invalid(key, "a set needs at least one range"))
	}
	s.sets = append(s.sets, nil)
	for i, keys := range set {
		at := fmt.Sprintf("%s[%d].", key, i)
		r, err := keys.parse(at)
		s.extend(at+"subnet", r, err)
	}
}

func (s *rangeSets) addOne(at string, keys rangeKeys) {
	r, err := keys.parse(at)
	s.sets = append(s.sets, nil)
	s.extend(at+"subnet", r, err)
}

// extend adds a parsed range to the last set.
func (s *rangeSets) extend(key string, r ipam.Range, err error) {
	if s.err = cmp.Or(s.err, err); s.err != nil {
		return
	}
	set := &s.sets[len(s.sets)-1]
	if i := slices.IndexFunc(s.all, r.Overlaps); i >= 0 {
		s.err = invalid(key, "the range %s overlaps %s", r, s.all[i])
	} else if len(*set) > 0 && (*set)[0].Start.Is4() != r.Start.Is4() {
		s.err = invalid(key, "a set has one address family; give %s a set of its own", r.Subnet)
	} else if len(s.all) == maxRanges {
		s.err = invalid(key, "a network has at most %d ranges", maxRanges)
	}
	*set, s.all = append(*set, r), append(s.all, r)
}

// subnetRequest asks for an address from each whole subnet. key is the list's.
func subnetRequest(c *call, store ledger.Store, key string, subnets []string) (ipam.Request, error) {
	var sets rangeSets
	for i, text := range subnets {
		at := fmt.Sprintf("%s[%d]", key, i)
		r, err := parseSubnet(at, text)
		sets.sets = append(sets.sets, nil)
		sets.extend(at, r, err)
	}
	return sets.request(c, store)
}

func texts(prefixes []netip.Prefix) (all []string) {
	for _, prefix := range prefixes {
		all = append(all, prefix.String())
	}
	return all
}

// request asks for an address from each set, and for those that the runtime names.
func (s *rangeSets) request(c *call, store ledger.Store) (ipam.Request, error) {
	request := ipam.Request{Store: store, Sets: s.sets}
	if err := cmp.Or(s.err, c.refuseUnknownArgs()); err != nil {
		return request, err
	}
	if c.version.Before("0.3.0") && (len(s.sets) > 2 || len(s.sets) == 2 && s.sets[0][0].Start.Is4() == s.sets[1][0].Start.Is4()) {
		return request, cni.IncompatibleVersion.Errorf("cniVersion %s allows one address of each family; use 0.3.0 or later", c.version)
	}
	for _, one := range c.namedAddresses() {
		addr, err := one.address()
		if err != nil {
			return request, err
		} else if !addr.IsValid() || slices.Contains(request.Required, addr) {
			continue
		}
		if err := s.validateRequired(one.key, addr, request.Required); err != nil {
			return request, err
		}
		request.Required = append(request.Required, addr)
	}
	return request, nil
}

// namedAddresses returns those that the pod or the runtime asks for.
func (c *call) namedAddresses() []setting {
	named := slices.Clone(c.required)
	for _, text := range commaList(c.arg("IP")) {
		named = append(named, setting{"CNI_ARGS IP", text})
	}
	for _, text := range c.Args.CNI.IPs {
		named = append(named, setting{"args.cni.ips", text})
	}
	for _, text := range c.RuntimeConfig.IPs {
		named = append(named, setting{"runtimeConfig.ips", text})
	}
	return named
}

// address ignores a prefix length.
func (s setting) address() (netip.Addr, error) {
	text, _, _ := strings.Cut(s.value, "/")
	return parseAddr(s.key, cmp.Or(text, s.value))
}

func (s *rangeSets) validateRequired(key string, addr netip.Addr, others []netip.Addr) error {
	i := slices.IndexFunc(s.sets, func(set ipam.RangeSet) bool { return set.Contains(addr) })
	switch {
	case i < 0:
		return invalid(key, "%s is in none of the network's ranges", addr)
	case !s.sets[i].Leasable(addr):
		return invalid(key, "%s is the gateway", addr)
	case slices.ContainsFunc(others, s.sets[i].Contains):
		return invalid(key, "%s is the second address asked of the range set %s, which gives one", addr, s.sets[i])
	}
	return nil
}

// addWhole adds a set of one whole subnet.
func (s *rangeSets) addWhole(key, subnet string) {
	r, err := parseSubnet(key, subnet)
	s.sets = append(s.sets, nil)
	s.extend(key, r, err)
}
