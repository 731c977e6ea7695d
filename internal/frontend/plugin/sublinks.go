package plugin

import (
	"cmp"
	"math"
	"slices"
	"strings"

	spec "github.com/containernetworking/cni/pkg/types"

	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/engine/attach"
	"github.com/cleatnet/cleat/internal/host/link"
	"github.com/cleatnet/cleat/internal/ledger"
)

// parseMode takes the first of the modes for the default.
func parseMode(text string, modes ...string) (string, error) {
	mode := strings.ToLower(cmp.Or(text, modes[0]))
	if last := len(modes) - 1; !slices.Contains(modes, mode) {
		return "", invalid("mode", "%.40q is not %s or %s", text, strings.Join(modes[:last], ", "), modes[last])
	}
	return mode, nil
}

// ownMAC is for the types that have the key mac.
func (c *call) ownMAC(configured string) (string, error) {
	mac, err := parseMAC(setting{"mac", configured}, setting{"CNI_ARGS MAC", c.arg("MAC")}, setting{"runtimeConfig.mac", c.RuntimeConfig.MAC})
	return mac, cmp.Or(err, c.refuseUnknownArgs())
}

type macvlan struct {
	masterKeys
	Mode       string `json:"mode"`
	MAC        string `json:"mac"`
	BCQueueLen uint32 `json:"bcqueuelen"`
	sublink
}

func (m *macvlan) prepare(c *call) error {
	mode, modeErr := parseMode(m.Mode, "bridge", "private", "vepa", "passthru")
	mac, macErr := c.ownMAC(m.MAC)
	part := ledger.Sublink{Kind: ledger.Macvlan, Mode: mode, BroadcastQueue: m.BCQueueLen, Inside: ledger.Inside{MAC: mac}}
	return cmp.Or(modeErr, macErr, m.restOn(c, m.masterKeys, part), m.addresses.requireFor(c.version))
}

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
			return invalid("master", "it is not set, and the plugins before ipvlan made %d interfaces, not one; name it", len(c.prev.Interfaces))
		}
		v.Master = c.prev.Interfaces[0].Name
	}
	mode, err := parseMode(v.Mode, "l2", "l3", "l3s")
	if err := cmp.Or(err, v.restOn(c, v.masterKeys, ledger.Sublink{Kind: ledger.IPVlan, Mode: mode})); err != nil {
		return err
	} else if inherits && c.verb != "ADD" {
		v.settle = nil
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
			return cni.Result{}, invalid("mode", "%s uses %s in mode %s, and Linux would change that to %s too; use one mode, or another master", other, v.part.Master, mode, v.part.Mode)
		}
	}
	return v.sublink.add(c, a)
}

type vlan struct {
	masterKeys
	ID int `json:"vlanId"`
	sublink
}

func (v *vlan) prepare(c *call) error {
	if v.Master == "" && v.MasterSubnet == "" {
		return invalid("master", "it is missing; name the link that carries the VLAN")
	}
	return cmp.Or(validateRange("vlanId", v.ID, 0, link.MaxVLAN), v.restOn(c, v.masterKeys, ledger.Sublink{Kind: ledger.VLAN, VLAN: v.ID}), v.addresses.require(c))
}

type dummy struct {
	DNS spec.DNS `json:"dns"`
	sublink
}

func (d *dummy) prepare(c *call) error {
	return cmp.Or(d.describe(c, ledger.Sublink{Kind: ledger.Dummy}, d.DNS), d.addresses.require(c))
}

type tap struct {
	MTU            int      `json:"mtu"`
	MAC            string   `json:"mac"`
	MultiQueue     bool     `json:"multiQueue"`
	Owner          *uint32  `json:"owner"`
	Group          *uint32  `json:"group"`
	SELinuxContext string   `json:"selinuxContext"`
	Bridge         string   `json:"bridge"`
	DNS            spec.DNS `json:"dns"`
	sublink
}

func (t *tap) prepare(c *call) error {
	for key, id := range map[string]*uint32{"owner": t.Owner, "group": t.Group} {
		if id != nil && *id == math.MaxUint32 {
			return invalid(key, "%d is nobody's ID; leave the key out", *id)
		}
	}
	if t.Bridge != "" && !cni.ValidLinkName(t.Bridge) {
		return invalid("bridge", "%.80q %s", t.Bridge, cni.LinkNameRule)
	} else if t.Bridge != "" {
		t.settle = func() error { return link.RequireBridge(t.Bridge) }
	}
	mac, err := c.ownMAC(t.MAC)
	part := ledger.Sublink{
		Kind: ledger.Tap, Master: t.Bridge, InContainer: true, MTU: t.MTU, Inside: ledger.Inside{MAC: mac},
		Tap: ledger.TapOptions{MultiQueue: t.MultiQueue, Owner: t.Owner, Group: t.Group, Label: t.SELinuxContext},
	}
	return cmp.Or(err, t.describe(c, part, t.DNS), t.addresses.requireFor(c.version))
}
