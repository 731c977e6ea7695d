// Package whereabouts gives out addresses that a whole cluster shares, and keeps
// them in Whereabouts' own objects. Every write names the version that it was
// decided on, so it needs no lock, and works beside Whereabouts itself.
// Each node also lists its addresses on its own Node, so that a pool which is lost gives none twice.
//
// Only a node knows what its sandboxes have, so only it frees its addresses, until it has left the cluster. What the API says
// about a node can keep an address in use, but a single read of the API never frees one.
package whereabouts

import (
	"fmt"
	"math/big"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cluster/kube"
	"github.com/cleatnet/cleat/internal/ledger"
)

const group = "whereabouts.cni.cncf.io/v1alpha1"

// pool is an IPPool.
type pool struct {
	Metadata struct {
		kube.Meta
		Generation  int64             `json:"generation"`
		Annotations map[string]string `json:"annotations,omitempty"`
	} `json:"metadata"`
	Spec struct {
		Range netip.Prefix `json:"range"`
		// Allocations is keyed by the address's offset in Range.
		Allocations map[string]allocation `json:"allocations"`
	} `json:"spec"`
	// changed lists the offsets that were given or freed since it was read.
	changed []string
	// stored is the allocations as they were read.
	stored map[string]allocation
	// checked says that it is known to have every address that a node claims.
	checked bool
}

// checkedKey is the annotation that keeps checked. It names the object and the generation of its spec, so
// it no longer fits a pool that was made anew, restored from a copy, or changed by any other program.
const checkedKey = "cleat.checked"

func (p *pool) checkedAt(generation int64) string { return fmt.Sprint(p.Metadata.UID, " ", generation) }

func (p *pool) give(offset string, a allocation, h holder) {
	p.clearOffset(offset)
	p.Spec.Allocations[offset] = a
	if h.node != "" && p.hasRoom() {
		p.Metadata.Annotations[holderKey(offset)] = h.text(a)
	}
}

func (p *pool) clearOffset(offset string) {
	delete(p.Spec.Allocations, offset)
	delete(p.Metadata.Annotations, holderKey(offset))
	p.changed = append(p.changed, offset)
}

type allocation struct {
	ID     string `json:"id"`
	PodRef string `json:"podref"`
	IfName string `json:"ifname,omitempty"`
}

// parked is the ID of an allocation that waits for a StatefulSet's next pod.
const parked = "parked"

// placeholderPrefix starts the ID of an allocation that keeps a claimed address until its node puts the real one back.
const placeholderPrefix = "node/"

// placeholder names the claim that it stands for, so that its node can give its next claim a later time, even if its clock
// has gone back.
func placeholder(node string, claimed time.Time) allocation {
	return allocation{ID: placeholderPrefix + node + "@" + claimed.Format(time.RFC3339Nano)}
}

// standsFor returns a placeholder's node and the time of its claim. node is empty for any other allocation.
func (a allocation) standsFor() (node string, claimed time.Time) {
	if rest, found := strings.CutPrefix(a.ID, placeholderPrefix); found {
		node, rest, _ = strings.Cut(rest, "@")
		claimed, _ = time.Parse(time.RFC3339Nano, rest)
	}
	return node, claimed
}

func (a allocation) isPlaceholder() bool { return strings.HasPrefix(a.ID, placeholderPrefix) }

// pod returns the zero Pod for a container that is not a pod.
func (a allocation) pod() ledger.Pod {
	if namespace, name, _ := strings.Cut(a.PodRef, "/"); namespace != "" && name != "" {
		return ledger.Pod{Namespace: namespace, Name: name}
	}
	return ledger.Pod{}
}

// of reports whether it is an attachment's. Older releases of Whereabouts stored no interface name.
func (a allocation) of(key ledger.Key) bool {
	return a.ID == key.ContainerID && (a.IfName == "" || a.IfName == key.IfName)
}

// holder is the node and StatefulSet of an allocation, for which Whereabouts has no fields. It is kept in an annotation of
// the pool's.
type holder struct {
	node string
	// set names the StatefulSet whose next pod is to get the address, if any.
	set string
}

// The API allows 256 KiB. Beyond this an allocation has no holder, and counts as one of Whereabouts' own.
const maxAnnotationBytes = 200 << 10

func holderKey(offset string) string { return "cleat.holder." + offset }

// The start of the ID tells the annotation from one that Whereabouts has left behind.
func (h holder) text(a allocation) string {
	return strings.TrimSpace(fmt.Sprintf("%.8s %s %s", a.ID, h.node, h.set))
}

func (p *pool) holderOf(offset string) (h holder, known bool) {
	words := append(strings.Split(p.Metadata.Annotations[holderKey(offset)], " "), "", "")
	h = holder{words[1], words[2]}
	return h, h.node != "" && h.text(p.Spec.Allocations[offset]) == p.Metadata.Annotations[holderKey(offset)]
}

// nodeOf returns the node of an allocation or a placeholder, or "" if that is not known.
func (p *pool) nodeOf(offset string) string {
	if node, _ := p.Spec.Allocations[offset].standsFor(); node != "" {
		return node
	} else if h, known := p.holderOf(offset); known {
		return h.node
	}
	return ""
}

func (p *pool) hasRoom() bool {
	size := 0
	for name, value := range p.Metadata.Annotations {
		size += len(name) + len(value)
	}
	return size < maxAnnotationBytes
}

func objectName(network, text string) string {
	if strings.HasSuffix(text, ":") {
		text += "0"
	}
	return strings.TrimPrefix(network+"-"+strings.NewReplacer("/", "-", ":", "-").Replace(text), "-")
}

func poolName(network string, subnet netip.Prefix) string {
	return objectName(network, subnet.String())
}

// network returns the network_name that the pool's own name starts with.
func (p *pool) network() string {
	return strings.TrimSuffix(strings.TrimSuffix(p.Metadata.Name, poolName("", p.Spec.Range.Masked())), "-")
}

func number(addr netip.Addr) *big.Int { return new(big.Int).SetBytes(addr.AsSlice()) }

func (p *pool) offsetOf(addr netip.Addr) string {
	return new(big.Int).Sub(number(addr), number(p.Spec.Range.Addr())).String()
}

// addressAt returns the zero Addr for an invalid offset.
func (p *pool) addressAt(offset string) (addr netip.Addr) {
	raw := p.Spec.Range.Addr().AsSlice()
	if n, ok := new(big.Int).SetString(offset, 10); ok &&
		n.Add(n, number(p.Spec.Range.Addr())).Sign() >= 0 && n.BitLen() <= 8*len(raw) {
		addr, _ = netip.AddrFromSlice(n.FillBytes(raw))
	}
	return addr
}

// prefixAt returns the address with the length of the range.
func (p *pool) prefixAt(offset string) netip.Prefix {
	return netip.PrefixFrom(p.addressAt(offset), p.Spec.Range.Bits())
}

func allows(span agentapi.Span, addr netip.Addr) bool {
	return span.Subnet.Contains(addr) && !addr.Less(span.First) && !span.Last.Less(addr) &&
		!kernel.Covers(span.Exclude, kernel.SingleIP(addr))
}

// find returns the lowest address of the span whose allocation passes the test.
func (p *pool) find(span agentapi.Span, test func(allocation) bool) (lowest netip.Addr) {
	for offset, a := range p.Spec.Allocations {
		if addr := p.addressAt(offset); test(a) && allows(span, addr) && (!lowest.IsValid() || addr.Less(lowest)) {
			lowest = addr
		}
	}
	return lowest
}

// free returns the lowest address of the span that nobody has, or the zero Addr.
func (p *pool) free(span agentapi.Span, reserved func(netip.Addr) bool) netip.Addr {
	for addr := span.First; addr.IsValid() && !span.Last.Less(addr); addr = addr.Next() {
		if i := slices.IndexFunc(span.Exclude, func(excluded netip.Prefix) bool { return excluded.Contains(addr) }); i >= 0 {
			addr = kernel.LastOf(span.Exclude[i]) // It may have 2^64 addresses.
		} else if _, taken := p.Spec.Allocations[p.offsetOf(addr)]; !taken && !reserved(addr) {
			return addr
		}
	}
	return netip.Addr{}
}
