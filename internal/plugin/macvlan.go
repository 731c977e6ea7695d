package plugin

import (
	"cmp"
	"errors"
	"strings"

	spec "github.com/containernetworking/cni/pkg/types"

	"github.com/cleatnet/cleat/internal/attach"
	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/kernel"
	"github.com/cleatnet/cleat/internal/ledger"
	"github.com/cleatnet/cleat/internal/link"
)

type macvlan struct {
	Master          string   `json:"master"`
	Mode            string   `json:"mode"`
	MTU             int      `json:"mtu"`
	LinkInContainer bool     `json:"linkInContainer"`
	MAC             string   `json:"mac"`
	BCQueueLen      uint32   `json:"bcqueuelen"`
	DNS             spec.DNS `json:"dns"`

	addresses addresser
}

func (m *macvlan) prepare(c *call) (err error) {
	if m.Mode = strings.ToLower(cmp.Or(m.Mode, "bridge")); link.MacvlanModes[m.Mode] == 0 {
		return invalid("mode", "%.40q is not bridge, private, vepa or passthru", m.Mode)
	} else if m.Master != "" && !cni.ValidLinkName(m.Master) {
		return invalid("master", "%.80q %s", m.Master, cni.LinkNameRule)
	}
	m.MAC, err = parseMAC(setting{"mac", m.MAC}, setting{"CNI_ARGS MAC", c.arg("MAC")}, setting{"runtimeConfig.mac", c.RuntimeConfig.MAC})
	if err := cmp.Or(err, validateMTU("mtu", m.MTU), c.refuseUnknownArgs(), m.addresses.prepare(c)); err != nil {
		return err
	}
	return m.addresses.requireFor(c.version)
}

// findMaster settles the master's name. ns is needed only if it is in the container.
func (m *macvlan) findMaster(ns *kernel.Namespace) error {
	return link.WhereMaster(m.LinkInContainer, ns, func() error {
		master, err := link.Master(m.Master)
		if err != nil {
			return err
		} else if m.Master = master.Name; m.MTU > master.MTU {
			return invalid("mtu", "%d is more than the %d of the master, %s", m.MTU, master.MTU, m.Master)
		}
		return nil
	})
}

func (m *macvlan) add(c *call, a *attach.Attachment) (cni.Result, error) {
	if err := m.findMaster(a.Namespace); err != nil {
		return cni.Result{}, err
	}
	// Other machines share the link, so a duplicate address is looked for.
	sub := ledger.Sublink{
		Kind: "macvlan", Mark: link.NewSublink(a.Tag()), Master: m.Master, InContainer: m.LinkInContainer, Mode: m.Mode, MTU: m.MTU, BroadcastQueue: m.BCQueueLen,
		Inside: ledger.Inside{MAC: m.MAC, DAD: true},
	}
	// A third party, such as dhcp, may need the interface to get the addresses.
	if bare := sub; m.addresses.source.Delegate != nil {
		bare.Down = true
		if err := a.Make(ledger.Parts{Sublink: &bare}); err != nil {
			return cni.Result{}, err
		}
	}
	result, err := m.addresses.add(c, a)
	if err != nil {
		return result, err
	}
	sub.Addresses, sub.Routes = onInterface(&result, 0), withGateways(result)
	if err := validateMTUFor("mtu", m.MTU, sub.Addresses); err != nil {
		return result, err
	} else if err := a.Make(ledger.Parts{Sublink: &sub}); err != nil {
		return result, err
	}
	mac, err := link.MACOf(a.Namespace, c.key.IfName)
	result.Interfaces = []cni.Interface{{Name: c.key.IfName, MAC: mac, Sandbox: c.netns}}
	return withDNS(result, m.DNS), err
}

func (m *macvlan) check(c *call, ns *kernel.Namespace, recorded bool) error {
	return errors.Join(c.checkInterface(ns, "macvlan", true), m.findMaster(ns), link.CheckSublink(ns, c.key.IfName, m.Mode), m.addresses.check(c, ns, recorded))
}

func (m *macvlan) status(c *call, engine *attach.Engine) (err error) {
	if !m.LinkInContainer {
		err = m.findMaster(nil)
	}
	return cmp.Or(err, m.addresses.status(c, engine))
}

func (m *macvlan) source() *addresser { return &m.addresses }
