package attach

import (
	"github.com/cleatnet/cleat/internal/host/shape"
	"github.com/cleatnet/cleat/internal/ledger"
)

// limitKind is a limit on the container's bandwidth, at the host's end of its veth.
func limitKind() kind {
	return kind{
		in:       func(p ledger.Parts) bool { return p.Limit != nil },
		make:     func(_ *making, p ledger.Parts) error { return shape.Make(*p.Limit) },
		remove:   func(_ *removal, p ledger.Parts) error { return shape.Remove(*p.Limit) },
		stage:    settings,
		check:    func(host *hostSnapshot, _ *ledger.Record, p ledger.Parts) error { return host.qdiscs.Check(*p.Limit) },
		repair:   func(r *repairer, _ *ledger.Record, p ledger.Parts) error { return r.host.qdiscs.Repair(*p.Limit) },
		hostLink: func(p ledger.Parts) ledger.HostLink { return p.Limit.Link },
		describe: (*description).limit,
	}
}

func (d *description) limit(parts ledger.Parts) {
	limit := parts.Limit
	if limit.Ingress != (ledger.Bucket{}) {
		d.add("limit", "host", "%s into the container, on %s", limit.Ingress, limit.Link.Name)
	}
	if limit.Egress != (ledger.Bucket{}) {
		d.add("link", "host", "%s %s, an ifb fed by %s", limit.IFB.Name, limit.IFB.MAC, limit.Link.Name)
		d.add("limit", "host", "%s out of the container, on %s", limit.Egress, limit.IFB.Name)
	}
}
