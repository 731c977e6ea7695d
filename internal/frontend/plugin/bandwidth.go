package plugin

import (
	"cmp"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/engine/attach"
	"github.com/cleatnet/cleat/internal/host/link"
	"github.com/cleatnet/cleat/internal/host/shape"
	"github.com/cleatnet/cleat/internal/ledger"
)

type bandwidth struct {
	rateKeys

	ingress, egress rateLimit
}

type rateKeys struct {
	IngressRate  *uint64 `json:"ingressRate"`
	IngressBurst *uint64 `json:"ingressBurst"`
	EgressRate   *uint64 `json:"egressRate"`
	EgressBurst  *uint64 `json:"egressBurst"`
}

// rateLimit is the limit in one direction, in bit/s and bits.
type rateLimit struct{ rate, burst uint64 }

func parseRateLimit(direction string, rate, burst *uint64) (rateLimit, error) {
	f := rateLimit{*cmp.Or(rate, new(uint64)), *cmp.Or(burst, new(uint64))}
	if f.rate == 0 && !shape.Placeholder(f.burst) {
		return f, invalid(direction+"Burst", "it needs %sRate too", direction)
	} else if f.rate > 0 && f.rate < 8 {
		return f, invalid(direction+"Rate", "%d bit/s is less than the kernel's least, 8", f.rate)
	}
	return f, nil
}

func (b *bandwidth) prepare(c *call) error { return cmp.Or(b.prepareKeys(c), c.needPrev()) }

func (b *bandwidth) prepareKeys(c *call) error {
	keys, at := b.rateKeys, ""
	if keys == (rateKeys{}) {
		keys, at = c.RuntimeConfig.Bandwidth, "runtimeConfig.bandwidth."
	}
	var ingressErr, egressErr error
	b.ingress, ingressErr = parseRateLimit(at+"ingress", keys.IngressRate, keys.IngressBurst)
	b.egress, egressErr = parseRateLimit(at+"egress", keys.EgressRate, keys.EgressBurst)
	return cmp.Or(ingressErr, egressErr)
}

func (b *bandwidth) unlimited() bool { return b.ingress.rate == 0 && b.egress.rate == 0 }

// plan describes the limit on a veth. It returns nil if there is no limit.
func (b *bandwidth) plan(a *attach.Attachment, veth ledger.HostLink, mtu int) *ledger.Limit {
	if b.unlimited() {
		return nil
	}
	limit := &ledger.Limit{
		Link:    veth,
		Ingress: shape.NewBucket(b.ingress.rate, b.ingress.burst, mtu),
		Egress:  shape.NewBucket(b.egress.rate, b.egress.burst, mtu),
	}
	if b.egress.rate > 0 {
		limit.IFB = link.NewIFB(a.Tag())
	}
	return limit
}

func withIFB(result cni.Result, limit *ledger.Limit) cni.Result {
	if limit != nil && limit.IFB.Name != "" {
		result.Interfaces = append(result.Interfaces, cni.Interface{Name: limit.IFB.Name, MAC: limit.IFB.MAC})
	}
	return result
}

func (b *bandwidth) add(c *call, a *attach.Attachment) (cni.Result, error) {
	if b.unlimited() {
		return *c.prev, nil
	}
	veth, mtu, err := link.Peer(a.Namespace, c.key.IfName)
	if err != nil {
		return cni.Result{}, err
	}
	limit := b.plan(a, link.Identify(veth), mtu)
	if err := cmp.Or(a.Supersede(), shape.CheckUnshaped(veth, *limit)); err != nil {
		return cni.Result{}, err
	}
	return withIFB(*c.prev, limit), a.Make(ledger.Parts{Limit: limit})
}

func (b *bandwidth) check(c *call, ns *kernel.Namespace, recorded bool) error {
	// The reference plugin's limit on ingress leaves nothing but its qdisc.
	if !recorded && b.egress.rate == 0 {
		veth, mtu, err := link.Peer(ns, c.key.IfName)
		recorded = err == nil && shape.CheckUnshaped(veth, ledger.Limit{Ingress: shape.NewBucket(b.ingress.rate, 0, mtu)}) != nil
	}
	return c.checkRecorded(ns, recorded || b.unlimited())
}

func (*bandwidth) status(*call, *attach.Engine) error { return nil }
