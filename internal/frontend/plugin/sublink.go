package plugin

import (
	"cmp"
	"errors"
	"net/netip"
	"slices"
	"strings"

	spec "github.com/containernetworking/cni/pkg/types"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/engine/attach"
	"github.com/cleatnet/cleat/internal/host/link"
	"github.com/cleatnet/cleat/internal/ledger"
)

// sublink is the code that all plugins share whose interface has no end on the host. Each of them only fills in its
// fields.
type sublink struct {
	part      ledger.Sublink
	addresses addressSource
	dns       spec.DNS
	// inherited has the addresses of an interface that has no IPAM, if any.
	inherited cni.Result
	// resolveMaster, if set, completes the part from what is in the namespace of its master.
	resolveMaster func() error
}

// describe sets the part to make, and prepares the IPAM. Each such plugin's prepare calls it.
func (s *sublink) describe(c *call, part ledger.Sublink, dns spec.DNS) error {
	// Other machines share the link, so a duplicate address is looked for.
	s.part, s.dns = part, dns
	s.part.DAD = true
	return cmp.Or(s.addresses.prepare(c), validateMTUFor("mtu", part.MTU, s.addresses.gateways()))
}

func (s *sublink) findMaster(ns *kernel.Namespace) error {
	if s.resolveMaster == nil {
		return nil
	}
	return link.InMasterNamespace(s.part.InContainer, ns, s.resolveMaster)
}

func (s *sublink) add(c *call, a *attach.Attachment) (result cni.Result, err error) {
	if err := s.findMaster(a.Namespace); err != nil {
		return result, err
	}
	part := s.part
	part.Mark = link.NewSublink(a.Tag())
	if bare := part; s.addresses.needsLink() {
		bare.Down = true
		if err := a.Make(ledger.Parts{Sublink: &bare}); err != nil {
			return result, err
		}
	}
	if result = s.inherited; s.addresses.configured() || len(result.IPs) == 0 {
		if result, err = s.addresses.add(c, a); err != nil {
			return result, err
		}
	}
	part.Addresses, part.Routes = onInterface(&result, 0), withGateways(result)
	if err := validateMTUFor("mtu", part.MTU, part.Addresses); err != nil {
		return result, err
	} else if err := a.Make(ledger.Parts{Sublink: &part}); err != nil {
		return result, err
	}
	if part.Kind != ledger.Tap && part.Master != "" && link.LacksCarrier(a.Namespace, c.key.IfName) {
		a.Warn("the master, %s, has no carrier; %s will pass packets once it has", part.Master, c.key.IfName)
	}
	own := cni.Interface{Name: c.key.IfName, Sandbox: c.netns}
	own.MAC, err = link.MACOf(a.Namespace, own.Name)
	result.Interfaces = []cni.Interface{own}
	return withDNS(result, s.dns), err
}

func (s *sublink) check(c *call, ns *kernel.Namespace, recorded bool) error {
	return errors.Join(c.checkInterface(ns, link.TypeOf(s.part.Kind), true),
		link.CheckSublink(s.part, ns, c.key.IfName), s.addresses.check(c, ns, recorded))
}

func (s *sublink) status(c *call, engine *attach.Engine) (err error) {
	if !s.part.InContainer {
		err = s.findMaster(nil)
	}
	return cmp.Or(err, s.addresses.status(c, engine))
}

func (s *sublink) source() *addressSource { return &s.addresses }

// masterKeys are those of an interface that rests on another link.
type masterKeys struct {
	Master          string   `json:"master"`
	MasterSubnet    string   `json:"masterSubnet"`
	LinkInContainer bool     `json:"linkInContainer"`
	MTU             int      `json:"mtu"`
	DNS             spec.DNS `json:"dns"`
}

// describeOnMaster is describe for an interface that rests on another link.
func (s *sublink) describeOnMaster(c *call, keys masterKeys, part ledger.Sublink) (err error) {
	var subnet netip.Prefix
	switch {
	case keys.Master != "" && keys.MasterSubnet != "":
		return invalid("masterSubnet", "it cannot go with master; keep one")
	case keys.Master != "" && !cni.ValidAltName(keys.Master):
		return invalid("master", "%.80q %s", keys.Master, cni.AltNameRule)
	case keys.MasterSubnet != "":
		subnet, err = parsePrefix("masterSubnet", keys.MasterSubnet)
	}
	s.resolveMaster = func() (err error) {
		if subnet.IsValid() {
			if keys.Master, err = link.MasterIn(subnet); err != nil {
				return err
			}
		}
		master, err := link.Master(keys.Master)
		if err != nil {
			return err
		} else if s.part.Master = master.Name; keys.MTU > master.MTU {
			return invalid("mtu", "%d is more than the %d of the master, %s", keys.MTU, master.MTU, master.Name)
		}
		return nil
	}
	part.InContainer, part.MTU = keys.LinkInContainer, keys.MTU
	return cmp.Or(err, s.describe(c, part, keys.DNS))
}

// parseMode checks the key mode against the valid modes. The first of them is the default.
func parseMode(text string, modes ...string) (string, error) {
	mode := strings.ToLower(cmp.Or(text, modes[0]))
	if last := len(modes) - 1; !slices.Contains(modes, mode) {
		return "", invalid("mode", "%.40q is not %s or %s", text, strings.Join(modes[:last], ", "), modes[last])
	}
	return mode, nil
}

// ownMAC returns the MAC address for the types that have the key mac. The runtime's choice overrides that key.
func (c *call) ownMAC(configured string) (string, error) {
	mac, err := parseMAC(setting{"mac", configured}, setting{"CNI_ARGS MAC", c.arg("MAC")},
		setting{"runtimeConfig.mac", c.RuntimeConfig.MAC})
	return mac, cmp.Or(err, c.refuseUnknownArgs())
}
