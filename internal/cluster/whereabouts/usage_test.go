package whereabouts

import (
	"fmt"
	"net/netip"
	"testing"

	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/testkit/expect"
)

func TestUsageGoesByTheSpansInUse(t *testing.T) {
	p, err := parsePool([]byte(`{"metadata": {"name": "p", "annotations": {"cleat.spans": "[{}]"}},
		"spec": {"range": "10.5.0.0/24", "allocations": {"10": {"id": "a"}, "11": {"id": "parked"}, "200": {"id": "b"}, "x": {}}}}`))
	if err != nil {
		t.Fatal(err)
	}
	span := func(first, last byte, exclude ...netip.Prefix) agentapi.Span {
		at := func(offset byte) netip.Addr { return netip.AddrFrom4([4]byte{10, 5, 0, offset}) }
		return agentapi.Span{Subnet: p.Spec.Range, First: at(first), Last: at(last), Exclude: exclude}
	}
	expect.Equal(t, "with no span", fmt.Sprint(p.usage()), "[{p 10.5.0.1-10.5.0.254 true 254 251}]")
	p.noteSpan(span(10, 11))
	expect.Equal(t, "a full span", fmt.Sprint(p.usage()), "[{p 10.5.0.10-10.5.0.11 true 2 0}]")
	p.noteSpan(span(200, 209, netip.MustParsePrefix("10.5.0.200/30"), netip.MustParsePrefix("10.5.0.201/32")))
	p.noteSpan(span(10, 19))
	expect.Equal(t, "a widened span, and another network's", fmt.Sprint(p.usage()),
		"[{p 10.5.0.10-10.5.0.19 true 10 8} {p 10.5.0.200-10.5.0.209 true 6 6}]")

	for i := range 255 {
		p.noteSpan(span(byte(i), byte(i)))
	}
	if size := len(p.Metadata.Annotations[spansKey]); size > maxSpansBytes {
		t.Errorf("the annotation has %d bytes", size)
	}
	expect.Equal(t, "the latest of many", p.usage()[0].Range, "10.5.0.254-10.5.0.254")
}
