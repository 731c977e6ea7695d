package plugin

import (
	"cmp"
	"fmt"
	"net/netip"
	"strings"

	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/host/ipam"
)

// spanKeys is one of Whereabouts' ranges.
type spanKeys struct {
	Range   string   `json:"range"`
	Start   string   `json:"range_start"`
	End     string   `json:"range_end"`
	Exclude []string `json:"exclude"`
}

// parse ignores a bound that is no usable address of the range, as Whereabouts does, and returns a warning for each.
func (k spanKeys) parse(at string) (span agentapi.Span, warnings []string, _ error) {
	first, rest, dashed := strings.Cut(k.Range, "-")
	if dashed {
		k.Range, k.Start = rest, first
		k.End, _, _ = strings.Cut(rest, "/")
	}
	subnet, err := parsePrefix(at+"range", withoutLeadingZeros(k.Range))
	if err != nil {
		return span, nil, err
	} else if start, _ := parseAddr("", withoutLeadingZeros(first)); dashed && !subnet.Contains(start) {
		return span, nil, invalid(at+"range", "its first address, %.80q, is not in %s", first, subnet.Masked())
	}
	if longest := subnet.Addr().BitLen() - 2; subnet.Bits() > longest {
		return span, nil, invalid(at+"range", "%s is too small to allocate from; use /%d or larger", subnet.Masked(), longest)
	}
	whole, err := ipam.NewRange(subnet.Masked())
	if err != nil {
		return span, nil, invalid(at+"range", "%w", err)
	}
	// Whereabouts gives out neither end of a subnet, in IPv6 too.
	span = agentapi.Span{Subnet: whole.Subnet, First: whole.Start, Last: kernel.LastOf(whole.Subnet).Prev()}
	bound := func(key, text string, usual, end netip.Addr) netip.Addr {
		addr, _ := parseAddr(key, withoutLeadingZeros(text))
		if (ipam.Range{Start: span.First, End: span.Last}).Contains(addr) {
			return addr
		} else if text != "" && addr != end {
			warnings = append(warnings, fmt.Sprintf("%s%s is ignored: %.80q is not an address from %s to %s",
				at, key, text, span.First, span.Last))
		}
		return usual
	}
	span.First = bound("range_start", k.Start, span.First, span.Subnet.Addr())
	span.Last = bound("range_end", k.End, span.Last, kernel.LastOf(span.Subnet))
	for i, text := range k.Exclude {
		text = withoutLeadingZeros(text)
		excluded, err := parsePrefix(fmt.Sprintf("%sexclude[%d]", at, i), text)
		if addr, _ := parseAddr("", text); addr.IsValid() {
			excluded = kernel.SingleIP(addr)
		} else if err != nil {
			return span, nil, err
		}
		span.Exclude = append(span.Exclude, excluded.Masked())
	}
	return span, warnings, nil
}

// withoutLeadingZeros rewrites an address, a prefix or a list of them for netip.
// Whereabouts reads 010 as ten, as Go did before 1.17, and never as octal.
func withoutLeadingZeros(text string) string {
	var plain strings.Builder
	for text != "" {
		end := strings.IndexAny(text, ".:/, ")
		if end < 0 {
			end = len(text)
		}
		if end > 0 {
			plain.WriteString(cmp.Or(strings.TrimLeft(text[:end], "0"), "0"))
		}
		next := min(end+1, len(text))
		plain.WriteString(text[end:next])
		text = text[next:]
	}
	return plain.String()
}
