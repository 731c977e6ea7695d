package attach

import (
	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/host/link"
	"github.com/cleatnet/cleat/internal/ledger"
)

// sourceRoutingKind is a routing table for each address of the container's interface.
func sourceRoutingKind() kind {
	return kind{
		in:   func(p ledger.Parts) bool { return p.SourceRouting != nil },
		make: func(m *making, p ledger.Parts) error { return link.RouteBySource(m.Namespace, *p.SourceRouting) },
		remove: func(r *removal, p ledger.Parts) error {
			return r.inContainer(func(ns *kernel.Namespace) error { return link.StopRoutingBySource(ns, *p.SourceRouting) })
		},
		stage: settings,
		describe: func(d *description, p ledger.Parts) {
			for _, rule := range p.SourceRouting.Rules {
				d.add("route", "container", "from %s lookup %d", rule.From, rule.Table)
			}
		},
	}
}
