package plugin

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	spec "github.com/containernetworking/cni/pkg/types"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/engine/attach"
	"github.com/cleatnet/cleat/internal/host/firewall"
	"github.com/cleatnet/cleat/internal/host/link"
	"github.com/cleatnet/cleat/internal/ledger"
)

const defaultBridge = "cni0"

type bridge struct {
	Bridge                    string   `json:"bridge"`
	IsGateway                 bool     `json:"isGateway"`
	IsDefaultGateway          bool     `json:"isDefaultGateway"`
	ForceAddress              bool     `json:"forceAddress"`
	IPMasq                    bool     `json:"ipMasq"`
	IPMasqBackend             string   `json:"ipMasqBackend"`
	MTU                       int      `json:"mtu"`
	HairpinMode               bool     `json:"hairpinMode"`
	PromiscMode               bool     `json:"promiscMode"`
	EnableDAD                 bool     `json:"enabledad"`
	DisableContainerInterface bool     `json:"disableContainerInterface"`
	PortIsolation             bool     `json:"portIsolation"`
	DNS                       spec.DNS `json:"dns"`
	MACSpoofCheck             bool     `json:"macspoofchk"`
	vlanKeys
	exemptKeys

	addresses  addressSource
	mac        string
	vlans      *ledger.VLANs
	onConflict ledger.Conflict
	preference firewall.Preference
}

func (b *bridge) prepare(c *call) (err error) {
	b.Bridge, b.onConflict = cmp.Or(b.Bridge, defaultBridge), ledger.Refuse
	if b.ForceAddress {
		b.onConflict = ledger.Replace
	}
	if b.preference, err = parseBackend("ipMasqBackend", b.IPMasqBackend); err != nil && b.IPMasq {
		return err
	}
	if b.vlans, err = b.parseVLANs(); err != nil {
		return err
	}
	if err := cmp.Or(b.prepareExempt(b.IPMasq), b.addresses.prepare(c), b.prepareLink(c)); err != nil {
		return err
	}
	switch {
	case b.HairpinMode && b.PromiscMode:
		return invalid("hairpinMode", "it cannot go with promiscMode; keep one")
	case b.DisableContainerInterface && b.addresses.configured():
		return invalid("disableContainerInterface", "an interface that stays down cannot have ipam; keep one")
	case !cni.ValidLinkName(b.shared().GatewayLink()):
		return invalid("bridge", "the gateway of VLAN %d would be called %s, which is too long for a link; shorten the bridge's name",
			b.VLAN, b.shared().GatewayLink())
	}
	return b.addresses.requireFor(c.version)
}

// shared describes the bridge that the network's containers share, without its addresses.
func (b *bridge) shared() ledger.Bridge {
	shared := ledger.Bridge{Name: b.Bridge, Promisc: b.PromiscMode, OnConflict: b.onConflict, Filtering: b.vlans != nil}
	if (b.IsGateway || b.IsDefaultGateway) && b.addresses.configured() {
		shared.GatewayVLAN = b.VLAN
	}
	return shared
}

func (b *bridge) prepareLink(c *call) (err error) {
	b.mac, err = c.requestedMAC()
	return cmp.Or(err, validateBridgeName("bridge", b.Bridge), validateMTUFor("mtu", b.MTU, b.addresses.gateways()),
		c.refuseUnknownArgs())
}

func (b *bridge) add(c *call, a *attach.Attachment) (_ cni.Result, err error) {
	if b.MTU == 0 {
		if b.MTU, err = link.ForeignBridgeMTU(b.Bridge, a.Ledger); err != nil {
			return cni.Result{}, err
		}
	}
	var parts ledger.Parts
	if b.IPMasq && b.addresses.configured() {
		driver, err := a.Driver(b.preference)
		if err != nil {
			return cni.Result{}, err
		}
		parts.Firewall = &ledger.Firewall{Driver: driver, Exempt: b.exempt}
	}
	result, veth, err := b.plan(c, a)
	if err != nil {
		return result, err
	}
	// The reference plugin allows it, and a VRF or a routing rule can make it work.
	if err := link.ClaimSubnets(veth.Bridge); err != nil {
		a.Warn("%v", err)
	}
	if parts.Veth = veth; parts.Firewall != nil {
		parts.Firewall.Masquerade = veth.Addresses
	} else {
		a.RepairFirewall()
	}
	return b.make(c, a, parts, result)
}

// plan gets the addresses, and describes the link that will have them.
func (b *bridge) plan(c *call, a *attach.Attachment) (cni.Result, *ledger.Veth, error) {
	veth := &ledger.Veth{
		Host: link.NewVeth(a.Tag()), Bridge: b.shared(),
		Hairpin: b.HairpinMode, Isolated: b.PortIsolation, MTU: b.MTU, VLANs: b.vlans, SpoofCheck: b.MACSpoofCheck,
		Inside: ledger.Inside{MAC: cmp.Or(b.mac, link.RandomMAC().String()), Down: b.DisableContainerInterface, DAD: b.EnableDAD},
	}
	if b.addresses.needsLink() {
		bare := *veth
		bare.Down, bare.Hairpin = true, false // Hairpin mode follows the announcement.
		if err := a.Make(ledger.Parts{Veth: &bare}); err != nil {
			return cni.Result{}, nil, err
		}
	}
	result, err := b.addresses.add(c, a)
	if err != nil {
		return result, nil, err
	}
	for i := range result.IPs {
		ip := &result.IPs[i]
		if b.IsGateway || b.IsDefaultGateway {
			ip.Gateway = cmp.Or(ip.Gateway, usualGateway(ip.Address))
			veth.Bridge.Gateways = append(veth.Bridge.Gateways, netip.PrefixFrom(ip.Gateway, ip.Address.Bits()))
		}
		everywhere := netip.PrefixFrom(kernel.FamilyOf(ip.Address.Addr()).Any(), 0)
		if b.IsDefaultGateway && !slices.ContainsFunc(result.Routes, func(r cni.Route) bool {
			return r.Dst == everywhere && r.Gateway.IsValid()
		}) {
			result.Routes = append(result.Routes, cni.Route{Dst: everywhere, Gateway: ip.Gateway})
		}
	}
	veth.Bridge.Siblings = slices.DeleteFunc(b.addresses.gateways(), func(p netip.Prefix) bool {
		return slices.Contains(veth.Bridge.Gateways, p)
	})
	veth.Addresses, veth.Routes = onInterface(&result, 2), withGateways(result)
	// Only now is it known what a third party gives.
	return withDNS(result, b.DNS), veth, validateMTUFor("mtu", b.MTU, veth.Addresses)
}

// make makes the parts, and adds their links to the result.
func (b *bridge) make(c *call, a *attach.Attachment, parts ledger.Parts, result cni.Result) (cni.Result, error) {
	if err := a.Make(parts); err != nil {
		return result, err
	}
	bridgeMAC, err := link.BridgeMAC(a.Bridge)
	if len(parts.Veth.Bridge.Gateways) > 0 {
		parts.Veth.Bridge.MAC = bridgeMAC
	}
	result.Interfaces = []cni.Interface{
		{Name: b.Bridge, MAC: bridgeMAC},
		{Name: parts.Veth.Host.Name, MAC: parts.Veth.Host.MAC},
		{Name: c.key.IfName, MAC: parts.Veth.MAC, Sandbox: c.netns},
	}
	if name := parts.Veth.Bridge.GatewayLink(); name != b.Bridge && err == nil {
		gateway := cni.Interface{Name: name}
		gateway.MAC, err = link.HostMAC(name)
		parts.Veth.Bridge.MAC, result.Interfaces = gateway.MAC, append(result.Interfaces, gateway)
	}
	return withIFB(result, parts.Limit), err
}

func (b *bridge) check(c *call, ns *kernel.Namespace, recorded bool) error {
	err := c.checkInterface(ns, "veth", !b.DisableContainerInterface)
	if err == nil && b.MACSpoofCheck && !link.BridgedInside(ns, c.key.IfName) {
		// The host drops the frames of any other MAC address. Behind a bridge in the container, a virtual machine has it.
		own, _ := c.prevInterface()
		err = link.CheckInterface(ns, own, "", false, nil, nil)
	}
	return errors.Join(err, b.addresses.check(c, ns, recorded))
}

func (b *bridge) source() *addressSource { return &b.addresses }

func (b *bridge) status(c *call, engine *attach.Engine) error {
	if b.IPMasq {
		if _, err := engine.Firewall.Choose(b.preference); err != nil {
			return err
		}
	}
	want := b.shared()
	if b.IsGateway || b.IsDefaultGateway {
		want.Gateways = b.addresses.gateways()
	}
	return cmp.Or(link.BridgeAvailable(want), b.addresses.status(c, engine))
}

// vlanKeys put a bridge's port in VLANs.
type vlanKeys struct {
	VLAN      int `json:"vlan"`
	VLANTrunk []struct {
		ID    *int `json:"id"`
		MinID *int `json:"minID"`
		MaxID *int `json:"maxID"`
	} `json:"vlanTrunk"`
	PreserveDefaultVLAN bool `json:"preserveDefaultVlan"`
}

// parseVLANs returns nil if the port is left as the bridge makes it.
func (k vlanKeys) parseVLANs() (*ledger.VLANs, error) {
	if err := validateRange("vlan", k.VLAN, 0, link.MaxVLAN); err != nil || k.VLAN == 0 && len(k.VLANTrunk) == 0 {
		return nil, err
	}
	var tagged [link.MaxVLAN + 1]bool
	for i, entry := range k.VLANTrunk {
		at := fmt.Sprintf("vlanTrunk[%d]", i)
		if (entry.MinID == nil) != (entry.MaxID == nil) || entry.ID == nil && entry.MinID == nil {
			return nil, invalid(at, "give id, or both minID and maxID")
		}
		if entry.ID != nil {
			if err := validateRange(at+".id", *entry.ID, 1, link.MaxVLAN); err != nil {
				return nil, err
			}
			tagged[*entry.ID] = true
		}
		if entry.MinID != nil {
			if err := cmp.Or(validateRange(at+".minID", *entry.MinID, 1, link.MaxVLAN),
				validateRange(at+".maxID", *entry.MaxID, *entry.MinID, link.MaxVLAN)); err != nil {
				return nil, err
			}
			for id := *entry.MinID; id <= *entry.MaxID; id++ {
				tagged[id] = true
			}
		}
	}
	vlans := &ledger.VLANs{Native: cmp.Or(k.VLAN, 1), KeepDefault: k.PreserveDefaultVLAN}
	for id, carried := range tagged {
		if carried && tagged[id-1] {
			vlans.Tagged[len(vlans.Tagged)-1].Last = id
		} else if carried {
			vlans.Tagged = append(vlans.Tagged, ledger.VLANRange{First: id, Last: id})
		}
	}
	return vlans, nil
}
