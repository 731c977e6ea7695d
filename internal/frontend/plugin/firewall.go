package plugin

import (
	"cmp"
	"slices"
	"strings"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/engine/attach"
	"github.com/cleatnet/cleat/internal/host/firewall"
	"github.com/cleatnet/cleat/internal/host/firewall/firewalld"
	"github.com/cleatnet/cleat/internal/host/firewall/model"
	"github.com/cleatnet/cleat/internal/host/link"
	"github.com/cleatnet/cleat/internal/ledger"
)

// forwarding is the type "firewall".
type forwarding struct {
	Backend       string `json:"backend"`
	AdminChain    string `json:"iptablesAdminChainName"`
	Zone          string `json:"firewalldZone"`
	IngressPolicy string `json:"ingressPolicy"`

	preference firewall.Preference
}

func (f *forwarding) prepare(c *call) error {
	f.AdminChain, f.Zone = cmp.Or(f.AdminChain, model.AdminChain), cmp.Or(f.Zone, model.DefaultZone)
	if err := cmp.Or(validateChainName("iptablesAdminChainName", f.AdminChain), c.needPrev()); err != nil {
		return err
	}
	// Any other value has always meant "find out".
	switch f.Backend = strings.ToLower(f.Backend); f.Backend {
	case "iptables":
		f.Zone, f.preference = "", firewall.UseIPTables
	case "firewalld":
		f.AdminChain = ""
	}
	switch f.IngressPolicy = strings.ToLower(cmp.Or(f.IngressPolicy, "open")); f.IngressPolicy {
	case "open":
		return nil
	case "same-bridge", "isolated":
	default:
		return invalid("ingressPolicy", "%.40q is not open, same-bridge or isolated", f.IngressPolicy)
	}
	if !c.forContainer() {
		return nil
	} else if len(c.prev.Interfaces) == 0 || c.prev.Interfaces[0].Sandbox != "" {
		return invalid("ingressPolicy", "%s needs a bridge as the first interface of prevResult", f.IngressPolicy)
	}
	return validateBridgeName("prevResult.interfaces[0].name", c.prev.Interfaces[0].Name)
}

func (f *forwarding) usable() error {
	if f.Backend != "firewalld" {
		return nil
	}
	var service firewalld.Backend
	defer service.Close()
	if !service.Running() {
		return cni.TryAgainLater.Errorf("backend: firewalld is not on the system bus; start it, or leave backend out")
	}
	return nil
}

func (f *forwarding) add(c *call, a *attach.Attachment) (cni.Result, error) {
	if len(c.prev.IPs) == 0 {
		return *c.prev, nil
	}
	driver, err := a.Driver(f.preference)
	if err := cmp.Or(err, f.usable()); err != nil {
		return cni.Result{}, err
	}
	if err := a.Supersede(); err != nil {
		return cni.Result{}, err
	}
	forward := &ledger.Forward{AdminChain: f.AdminChain, Zone: f.Zone}
	var families []kernel.Family
	for _, ip := range c.prev.IPs {
		forward.Addresses = append(forward.Addresses, ip.Address)
		if family := kernel.FamilyOf(ip.Address.Addr()); !slices.Contains(families, family) {
			families = append(families, family)
		}
	}
	parts := ledger.Parts{Firewall: &ledger.Firewall{Driver: driver, Forward: forward}}
	if f.IngressPolicy != "open" {
		parts.Firewall.Isolation = &ledger.Isolation{
			Bridge: c.prev.Interfaces[0].Name, Within: f.IngressPolicy == "isolated", Families: families,
		}
	}
	if f.IngressPolicy == "isolated" {
		// Without br_netfilter, no rule sees what the bridge itself forwards.
		port, _, err := link.Peer(a.Namespace, c.key.IfName)
		if err != nil {
			return cni.Result{}, err
		}
		if port.Attrs().MasterIndex != 0 { // A routed veth is no port, and all its traffic meets the rules.
			parts.IsolatedPort = new(link.Identify(port))
		}
	}
	return *c.prev, a.Make(parts)
}

func (f *forwarding) check(c *call, ns *kernel.Namespace, recorded bool) error {
	c.warn(f.usable())
	return c.checkRecorded(ns, recorded || len(c.prev.IPs) == 0)
}

func (f *forwarding) status(_ *call, engine *attach.Engine) error {
	_, err := engine.Firewall.Choose(f.preference)
	return cmp.Or(err, f.usable())
}
