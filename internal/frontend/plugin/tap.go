package plugin

import (
	"cmp"
	"math"

	spec "github.com/containernetworking/cni/pkg/types"

	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/host/link"
	"github.com/cleatnet/cleat/internal/ledger"
)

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
		t.resolveMaster = func() error { return link.RequireBridge(t.Bridge) }
	}
	mac, err := c.ownMAC(t.MAC)
	part := ledger.Sublink{
		Kind: ledger.Tap, Master: t.Bridge, InContainer: true, MTU: t.MTU, Inside: ledger.Inside{MAC: mac},
		Tap: ledger.TapOptions{MultiQueue: t.MultiQueue, Owner: t.Owner, Group: t.Group, Label: t.SELinuxContext},
	}
	return cmp.Or(err, t.describe(c, part, t.DNS), t.addresses.requireFor(c.version))
}
