package plugin

import (
	"cmp"

	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/engine/attach"
	"github.com/cleatnet/cleat/internal/ledger"
)

type ipvlan struct {
	masterKeys
	Mode string `json:"mode"`
	sublink
}

// prepare lets an earlier plugin supply the master and the addresses.
func (v *ipvlan) prepare(c *call) error {
	// Later, prevResult is the chain's own result, in which the master is no longer named.
	inherits := c.prev != nil && v.Master == "" && v.MasterSubnet == ""
	if inherits && c.verb == "ADD" {
		if len(c.prev.Interfaces) != 1 {
			return invalid("master", "it is not set, and the plugins before ipvlan made %d interfaces, not one; name it",
				len(c.prev.Interfaces))
		}
		v.Master = c.prev.Interfaces[0].Name
	}
	mode, err := parseMode(v.Mode, "l2", "l3", "l3s")
	if err := cmp.Or(err, v.describeOnMaster(c, v.masterKeys, ledger.Sublink{Kind: ledger.IPVlan, Mode: mode})); err != nil {
		return err
	} else if inherits && c.verb != "ADD" {
		v.resolveMaster = nil
	}
	if c.prev != nil && len(c.prev.IPs) > 0 {
		v.inherited = *c.prev
	} else if c.forContainer() {
		return v.addresses.require(c)
	}
	return nil
}

// add refuses to change the mode under other containers, which Linux would do with no warning.
func (v *ipvlan) add(c *call, a *attach.Attachment) (cni.Result, error) {
	if !v.part.InContainer && v.findMaster(nil) == nil {
		if other, mode := a.IPVlanOn(v.part.Master); other != nil && mode != v.part.Mode {
			return cni.Result{}, invalid("mode", "%s uses %s in mode %s, and Linux would change that to %s too; use one mode, or another master",
				other, v.part.Master, mode, v.part.Mode)
		}
	}
	return v.sublink.add(c, a)
}
