package whereabouts

import (
	"context"
	"encoding/json"
	"net/netip"
	"slices"

	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cluster"
	"github.com/cleatnet/cleat/internal/cni"
)

// spansKey is the annotation that lists the spans which pods have drawn from, the latest first. A pool's spec has only the
// subnet, of which a network often uses a small part.
const spansKey = "cleat.spans"

// maxSpansBytes keeps that annotation within the room that the holders leave.
const maxSpansBytes = 16 << 10

// spans returns those of the annotation that fit the pool.
func (p *pool) spans() (all []agentapi.Span) {
	if json.Unmarshal([]byte(p.Metadata.Annotations[spansKey]), &all) != nil {
		return nil
	}
	return slices.DeleteFunc(all, func(span agentapi.Span) bool {
		return span.Subnet != p.Spec.Range.Masked() || !span.Subnet.Contains(span.First) || !span.Subnet.Contains(span.Last)
	})
}

// noteSpan adds a span to the annotation. It replaces those that it overlaps, which are most likely its earlier forms.
func (p *pool) noteSpan(span agentapi.Span) {
	span.Exclude = slices.DeleteFunc(kernel.Aggregate(span.Exclude), func(hole netip.Prefix) bool { return !hole.Overlaps(span.Subnet) })
	others := slices.DeleteFunc(p.spans(), func(other agentapi.Span) bool {
		return !other.Last.Less(span.First) && !span.Last.Less(other.First)
	})
	for all := append([]agentapi.Span{span}, others...); len(all) > 0; all = all[:len(all)-1] {
		if text := cni.JSON(all); len(text) <= maxSpansBytes {
			p.Metadata.Annotations[spansKey] = string(text)
			return
		}
	}
}

// usage says how full each span is. Until Cleat has allocated from a pool, it can only go by the whole subnet.
func (p *pool) usage() (all []agentapi.Range) {
	spans := p.spans()
	if subnet := p.Spec.Range.Masked(); len(spans) == 0 && subnet.IsValid() {
		whole := agentapi.Span{Subnet: subnet, First: subnet.Addr(), Last: kernel.LastOf(subnet)}
		if subnet.Bits() < subnet.Addr().BitLen()-1 {
			whole.First, whole.Last = whole.First.Next(), whole.Last.Prev()
		}
		spans = append(spans, whole)
	}
	for _, span := range spans {
		size := cluster.CountAddresses(kernel.Between(span.First, span.Last), span.Exclude)
		free := size
		for offset := range p.Spec.Allocations {
			if free > 0 && allows(span, p.addressAt(offset)) {
				free--
			}
		}
		all = append(all, agentapi.Range{
			Network: p.Metadata.Name, Range: span.First.String() + "-" + span.Last.String(), Shared: true, Size: size, Free: free,
		})
	}
	return all
}

// Usage reads all pools, and says how full they are.
func (p *Pools) Usage(ctx context.Context) (ranges []agentapi.Range, _ error) {
	all, _, err := p.loadAll(ctx) // Reclaim reports the malformed.
	for _, one := range all {
		ranges = append(ranges, one.usage()...)
	}
	return ranges, err
}
