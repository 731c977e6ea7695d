package attach

import (
	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/host/link"
	"github.com/cleatnet/cleat/internal/ledger"
)

// loopbackKind is the container's lo, which ADD sets up.
func loopbackKind() kind {
	return kind{
		in:       func(p ledger.Parts) bool { return p.Loopback },
		make:     func(m *making, _ ledger.Parts) error { return link.SetLoopback(m.Namespace, true) },
		remove:   (*removal).lowerLoopback,
		stage:    settings,
		describe: func(d *description, _ ledger.Parts) { d.add("link", "container", "lo") },
	}
}

// lowerLoopback acts only on a DEL. After an uninstall the container may live on, on another program's network.
func (r *removal) lowerLoopback(ledger.Parts) error {
	if r.reason != "" {
		return nil
	}
	return r.inContainer(func(ns *kernel.Namespace) error { return link.SetLoopback(ns, false) })
}
