package plugin

import (
	"cmp"
	"fmt"
	"maps"
	"math"
	"net/netip"
	"slices"
	"strings"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/ledger"
)

// Limits on one container's ports, far above real use.
const (
	maxPortRanges   = 256
	maxShiftedPorts = 1 << 16
	// maxSourceUses bounds the sum of all mappings' sources, each of which is a rule in iptables.
	maxSourceUses = 16384
)

const mappingsKey = "runtimeConfig.portMappings"

type portMapping struct {
	HostPort       int      `json:"hostPort"`
	HostPortEnd    int      `json:"hostPortEnd"`
	ContainerPort  int      `json:"containerPort"`
	Protocol       string   `json:"protocol"`
	HostIP         string   `json:"hostIP"`
	AllowedSources []string `json:"allowedSources"`
}

// parse leaves HostIP unset for all addresses of both families.
func (k portMapping) parse(at string) (ledger.Mapping, error) {
	hostIP, err := parseAddr(at+"hostIP", k.HostIP)
	protocol := ledger.Protocol(strings.ToLower(cmp.Or(k.Protocol, "tcp")))
	if protocol.Number() == 0 {
		err = invalid(at+"protocol", "%.40q is not tcp, udp or sctp", k.Protocol)
	}
	last := cmp.Or(k.HostPortEnd, k.HostPort)
	sources, sourcesErr := parseSources(at+"allowedSources", k.AllowedSources)
	mapping := ledger.Mapping{
		Protocol: protocol, HostIP: hostIP, HostPort: uint16(k.HostPort), ContainerPort: uint16(k.ContainerPort), Sources: sources,
	}
	return mapping.Over(mapping.HostPort, uint16(last)), cmp.Or(validateRange(at+"hostPort", k.HostPort, 1, math.MaxUint16),
		validateRange(at+"containerPort", k.ContainerPort, 1, math.MaxUint16), validateRange(at+"hostPortEnd",
			last, k.HostPort, math.MaxUint16), err, sourcesErr)
}

// portKeys say in a network's configuration what most runtimes cannot say in a mapping.
type portKeys struct {
	PortRanges           []string            `json:"portRanges"`
	AllowedSources       []string            `json:"allowedSources"`
	AllowedSourcesByPort map[string][]string `json:"allowedSourcesByPort"`
}

// portRule is some host ports that a key names. With no protocol, it is for all.
type portRule struct {
	ledger.Span
	sources []netip.Prefix
}

func (r portRule) serves(protocol ledger.Protocol) bool {
	return cmp.Or(r.Protocol, protocol) == protocol
}

// parsePortRules returns them in the order of their ports.
func parsePortRules(key string, texts []string, sources map[string][]string) (rules []portRule, err error) {
	if len(texts) > maxPortRanges {
		return nil, invalid(key, "%d entries are more than the limit of %d", len(texts), maxPortRanges)
	}
	for _, text := range texts {
		ports, protocol, hasProtocol := strings.Cut(strings.ToLower(text), "/")
		first, last, ok := ledger.ParsePorts(ports)
		rule := portRule{Span: ledger.Span{Protocol: ledger.Protocol(protocol), First: first, Last: last}}
		if !ok || hasProtocol && rule.Protocol.Number() == 0 {
			return nil, invalid(key, "%.40q is not a port or a range, such as 5432 or 10000-20000/udp", text)
		}
		if i := slices.IndexFunc(rules, func(other portRule) bool {
			return first <= other.Last && other.First <= last && (!hasProtocol || other.serves(rule.Protocol))
		}); i >= 0 {
			return nil, invalid(key, "%q overlaps %q; name each port once", text, texts[i])
		}
		if list, has := sources[text]; has {
			// A null would leave the ports open.
			if rule.sources, err = parseSources(key+"."+text, append([]string{}, list...)); err != nil {
				return nil, err
			}
		}
		rules = append(rules, rule)
	}
	slices.SortFunc(rules, func(a, b portRule) int { return cmp.Compare(a.First, b.First) })
	return rules, nil
}

// resolve applies the network's keys to the runtime's list. A mapping that names no hostIP becomes one for each
// family.
func (k portKeys) resolve(list []portMapping) ([]ledger.Mapping, error) {
	ranges, rangesErr := parsePortRules("portRanges", k.PortRanges, nil)
	byPort, byPortErr := parsePortRules("allowedSourcesByPort", slices.Sorted(maps.Keys(k.AllowedSourcesByPort)), k.AllowedSourcesByPort)
	others, err := parseSources("allowedSources", k.AllowedSources)
	if err := cmp.Or(rangesErr, byPortErr, err); err != nil {
		return nil, err
	} else if len(list) > maxMappings {
		return nil, invalid(mappingsKey, "%d mappings are more than the limit of %d", len(list), maxMappings)
	}
	var set mappingSet
	for i, given := range list {
		at := fmt.Sprintf("%s[%d].", mappingsKey, i)
		whole, err := given.parse(at)
		if err != nil {
			return nil, err
		}
		for _, rule := range ranges {
			if given.HostPortEnd == 0 && rule.First == whole.HostPort && rule.serves(whole.Protocol) {
				whole = whole.Over(rule.First, rule.Last)
			}
		}
		if end := int(whole.Span().Last) + whole.Shift(); end > math.MaxUint16 {
			return nil, invalid(at+"containerPort", "host ports %s would lead to ports up to %d; start lower", whole.Span().Ports(), end)
		}
		for _, piece := range divide(whole, byPort, others) {
			if err := set.add(at, piece, whole.Sources); err != nil {
				return nil, err
			}
		}
	}
	return set.finish()
}

// divide cuts a mapping at each port where the network's allowed sources change, and gives each piece its sources.
func divide(whole ledger.Mapping, byPort []portRule, others []netip.Prefix) (pieces []ledger.Mapping) {
	next, end := int(whole.HostPort), int(whole.Span().Last)
	upTo := func(last int, sources []netip.Prefix) {
		if last = min(last, end); next <= last {
			piece := whole.Over(uint16(next), uint16(last))
			piece.Sources = sources
			pieces, next = append(pieces, piece), last+1
		}
	}
	for _, rule := range byPort {
		if rule.serves(whole.Protocol) {
			upTo(int(rule.First)-1, others)
			upTo(int(rule.Last), rule.sources)
		}
	}
	upTo(end, others)
	return pieces
}

// mappingSet gathers a container's mappings, and makes sure that no packet matches two of them.
type mappingSet struct {
	mappings                    []ledger.Mapping
	ranges, shifted, sourceUses int
	// index finds a mapping by its ports.
	index map[ledger.Span]int
}

// add puts a mapping in each family that may use it. Its sources are the network's, which own can only narrow.
func (s *mappingSet) add(at string, piece ledger.Mapping, own []netip.Prefix) error {
	allowed, restricted := narrow(piece.Sources, own), len(piece.Sources)+len(own) > 0
	usable := false
	for _, family := range kernel.Families {
		mapping := piece
		mapping.HostIP, mapping.Sources = cmp.Or(piece.HostIP, family.Any()), kernel.OfFamily(allowed, family)
		if kernel.FamilyOf(mapping.HostIP) != family || restricted && len(mapping.Sources) == 0 {
			continue
		} else if usable = true; !restricted || mapping.Sources[0].Bits() == 0 {
			mapping.Sources = nil
		}
		if i, repeated := s.index[mapping.Span()]; repeated {
			if err := sameEffect(at+"hostPort", s.mappings[i], mapping); err != nil {
				return err
			}
			continue
		} else if s.index == nil {
			s.index = map[ledger.Span]int{}
		}
		s.index[mapping.Span()], s.mappings, s.sourceUses = len(s.mappings), append(s.mappings, mapping), s.sourceUses+len(mapping.Sources)
	}
	if piece.IsRange() {
		if s.ranges++; piece.Shift() != 0 {
			s.shifted += int(piece.HostPortEnd-piece.HostPort) + 1
		}
	}
	switch {
	case !usable:
		return invalid(at+"hostPort", "nobody could use %s/%s: no source is allowed both by the mapping and by the network, in the family of hostIP",
			piece.Span().Ports(), piece.Protocol)
	case s.ranges > maxPortRanges:
		return invalid(mappingsKey, "they have more than the limit of %d ranges", maxPortRanges)
	case s.shifted > maxShiftedPorts:
		return invalid(mappingsKey, "ranges lead more than the limit of %d ports to other numbers", maxShiftedPorts)
	case s.sourceUses > maxSourceUses:
		return invalid(mappingsKey, "their allowed sources add up to more than the limit of %d; publish a range in place of single ports",
			maxSourceUses)
	}
	return nil
}

func sameEffect(key string, a, b ledger.Mapping) error {
	if a.Shift() != b.Shift() {
		return invalid(key, "%s is mapped to container ports %d and %d; keep one", b, a.PortFor(b.HostPort), b.ContainerPort)
	} else if !slices.Equal(a.Sources, b.Sources) {
		return invalid(key, "%s is published twice, with different allowed sources; keep one", b)
	}
	return nil
}

// finish drops the mappings that a range covers already, such as the single ports into which Podman 4 turns a range.
func (s *mappingSet) finish() (kept []ledger.Mapping, _ error) {
	ranges := slices.DeleteFunc(slices.Clone(s.mappings), func(m ledger.Mapping) bool { return !m.IsRange() })
	covers := func(outer, inner ledger.Span) bool {
		return outer.HostIP == inner.HostIP && outer.First <= inner.First && inner.Last <= outer.Last
	}
	for _, mapping := range s.mappings {
		span, covered := mapping.Span(), false
		// The mapping for one address comes first, and a client that it turns away would reach the mapping for all addresses.
		if i, both := s.index[span.Wildcard()]; both && len(mapping.Sources) > 0 &&
			!slices.Equal(mapping.Sources, s.mappings[i].Sources) {
			return nil, invalid(mappingsKey, "%s and %s have different allowed sources; keep one", mapping, s.mappings[i])
		}
		for _, other := range ranges {
			switch outer := other.Span(); {
			case outer == span || !outer.Overlaps(span) || covers(span, outer):
			case !covers(outer, span):
				return nil, invalid(mappingsKey, "%s overlaps %s; publish each port once", mapping, other)
			default:
				if err := sameEffect(mappingsKey, other, mapping); err != nil {
					return nil, err
				}
				covered = true
			}
		}
		if !covered {
			kept = append(kept, mapping)
		}
	}
	return kept, nil
}
