package plugin

import (
	"cmp"

	spec "github.com/containernetworking/cni/pkg/types"

	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/engine/attach"
	"github.com/cleatnet/cleat/internal/host/firewall"
	"github.com/cleatnet/cleat/internal/ledger"
)

type ptp struct {
	IPMasq        bool     `json:"ipMasq"`
	IPMasqBackend string   `json:"ipMasqBackend"`
	MTU           int      `json:"mtu"`
	DNS           spec.DNS `json:"dns"`
	exemptKeys

	routed
	preference firewall.Preference
}

func (p *ptp) prepare(c *call) (err error) {
	p.routed = routed{mtu: p.MTU, dns: p.DNS, inSubnet: true}
	if p.IPMasq {
		p.preference, err = parseBackend("ipMasqBackend", p.IPMasqBackend)
	}
	if err := cmp.Or(err, p.prepareExempt(p.IPMasq), p.addresses.prepare(c), p.addresses.require(c)); err != nil {
		return err
	}
	return validateMTUFor("mtu", p.MTU, p.addresses.gateways())
}

func (p *ptp) add(c *call, a *attach.Attachment) (cni.Result, error) {
	result, veth, err := p.plan(c, a)
	if err != nil {
		return result, err
	}
	parts := ledger.Parts{Veth: veth}
	if p.IPMasq {
		parts.Firewall = &ledger.Firewall{Masquerade: veth.Addresses, Exempt: p.exempt}
		if parts.Firewall.Driver, err = a.Driver(p.preference); err != nil {
			return result, err
		}
	}
	return p.make(c, a, parts, result)
}
