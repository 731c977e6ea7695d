package plugin

import (
	"cmp"

	"github.com/cleatnet/cleat/internal/host/link"
	"github.com/cleatnet/cleat/internal/ledger"
)

type vlan struct {
	masterKeys
	ID int `json:"vlanId"`
	sublink
}

func (v *vlan) prepare(c *call) error {
	if v.Master == "" && v.MasterSubnet == "" {
		return invalid("master", "it is missing; name the link that carries the VLAN")
	}
	return cmp.Or(validateRange("vlanId", v.ID, 0, link.MaxVLAN),
		v.describeOnMaster(c, v.masterKeys, ledger.Sublink{Kind: ledger.VLAN, VLAN: v.ID}), v.addresses.require(c))
}
