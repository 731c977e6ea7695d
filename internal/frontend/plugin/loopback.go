package plugin

import (
	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/engine/attach"
	"github.com/cleatnet/cleat/internal/host/link"
	"github.com/cleatnet/cleat/internal/ledger"
)

type loopback struct{}

func (*loopback) prepare(*call) error { return nil }

func (*loopback) add(c *call, a *attach.Attachment) (cni.Result, error) {
	if err := a.Make(ledger.Parts{Loopback: true}); err != nil {
		return cni.Result{}, err
	}
	addresses, err := link.LoopbackAddresses(a.Namespace)
	if c.prev != nil {
		return *c.prev, err
	}
	result := cni.Result{Interfaces: []cni.Interface{{Name: "lo", MAC: "00:00:00:00:00:00", Sandbox: c.netns}}}
	for _, address := range addresses {
		result.IPs = append(result.IPs, cni.IP{Interface: new(0), Address: address})
	}
	return result, err
}

func (*loopback) check(_ *call, ns *kernel.Namespace, _ bool) error {
	return link.CheckInterface(ns, cni.Interface{Name: "lo"}, "", true, nil, nil)
}

func (*loopback) status(*call, *attach.Engine) error { return nil }
