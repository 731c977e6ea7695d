package plugin

import (
	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/engine/attach"
	"github.com/cleatnet/cleat/internal/host/link"
	"github.com/cleatnet/cleat/internal/ledger"
)

type vrf struct {
	Name  string `json:"vrfname"`
	Table uint32 `json:"table"`
}

func (v *vrf) prepare(c *call) error {
	if v.Name == "" {
		return invalid("vrfname", "it is missing; name the VRF")
	} else if !cni.ValidLinkName(v.Name) {
		return invalid("vrfname", "%.80q %s", v.Name, cni.LinkNameRule)
	}
	return c.needPrev()
}

func (v *vrf) wanted() ledger.VRF { return ledger.VRF{Name: v.Name, Table: int(v.Table)} }

func (v *vrf) add(c *call, a *attach.Attachment) (cni.Result, error) {
	return *c.prev, withTablesLocked(a, func() error {
		plan, err := link.PlanVRF(a.Namespace, c.key.IfName, v.wanted())
		if err != nil {
			return err
		}
		return a.Make(ledger.Parts{VRF: &plan})
	})
}

func (v *vrf) check(c *call, ns *kernel.Namespace, _ bool) error {
	return link.CheckVRF(ns, c.key.IfName, v.wanted())
}

func (*vrf) status(*call, *attach.Engine) error { return nil }
