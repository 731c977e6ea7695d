package plugin

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/engine/attach"
	"github.com/cleatnet/cleat/internal/engine/delegate"
	"github.com/cleatnet/cleat/internal/ledger"
)

// addressSource is where a link plugin gets addresses: from one of Cleat's IPAM types, in this process, or from a
// third party, or from nowhere.
type addressSource struct {
	own plugin
	// call is the call that own was prepared with.
	call   *call
	source attach.Source
	// untyped says that ipam has keys, and no type to read them.
	untyped bool
}

// findIPAM returns the IPAM's type if it is one of Cleat's, and otherwise the third party. It returns neither if the
// configuration names no IPAM.
func findIPAM(c *call) (*pluginType, attach.Source, error) {
	var named struct {
		IPAM struct {
			Type string `json:"type"`
		} `json:"ipam"`
	}
	if err := c.decode(&named); err != nil {
		return nil, attach.Source{}, err
	}
	name := named.IPAM.Type
	if name == "" {
		return nil, attach.Source{}, nil
	} else if strings.ContainsAny(name, `/\`) {
		return nil, attach.Source{}, invalid("ipam.type", "%.80q is a path; name a plugin in CNI_PATH", name)
	}
	path, err := delegate.Find(name, c.cniPath)
	kind, known := typeNamed(name)
	switch {
	case err == nil && !delegate.IsCleat(path):
		return nil, attach.Source{Delegate: &ledger.Delegate{Type: name, Path: c.cniPath, Args: c.args, Config: c.stdin}}, nil
	case !known || kind.role != attach.IPAM:
		return nil, attach.Source{}, invalid("ipam.type", "%w", cmp.Or(err, errors.New(name+" is not an IPAM plugin")))
	case err != nil:
		err = invalid("ipam.type", "%w", err)
	}
	return &kind, attach.Source{}, err
}

const untypedIPAM = "ipam has no type, so its keys are ignored and the interface gets no address; set ipam.type, or remove them"

// hasUntypedIPAM reports whether ipam has keys and no type. That is no error, since the reference plugins take such a
// file for a layer 2 network.
func hasUntypedIPAM(c *call) bool {
	var keys struct{ IPAM cni.Object }
	var name string
	_ = c.decode(&keys) // findIPAM reports what is wrong with it.
	_ = json.Unmarshal(keys.IPAM.Get("type"), &name)
	keys.IPAM.Delete("type")
	return name == "" && len(keys.IPAM) > 0
}

func ipamSource(c *call) attach.Source {
	kind, source, _ := findIPAM(c)
	if kind != nil {
		return kind.source(c)
	}
	return source
}

func (r *addressSource) prepare(c *call) error {
	kind, source, err := findIPAM(c)
	if r.source = source; err != nil || kind == nil {
		r.untyped = source.Delegate == nil && hasUntypedIPAM(c)
		return err
	}
	r.own, r.call = kind.new().(plugin), c
	if err := c.decode(r.own); err != nil {
		return err
	}
	return r.own.prepare(c)
}

func (r *addressSource) configured() bool { return r.own != nil || r.source.Delegate != nil }

// require fails if no IPAM is configured. It is for a plugin that cannot go without addresses.
func (r *addressSource) require(c *call) error {
	if r.untyped {
		return invalid("ipam.type", "it is missing, and %s needs addresses; name a plugin, such as host-local", c.plugin)
	} else if !r.configured() {
		return invalid("ipam", "it is missing; %s needs addresses", c.plugin)
	}
	return nil
}

// needsLink reports whether the interface must exist before the addresses are asked for, as it must for dhcp and may for a third party.
func (r *addressSource) needsLink() bool {
	_, isDHCP := r.own.(*dhcpClient)
	return isDHCP || r.source.Delegate != nil
}

// requireFor fails if no IPAM is configured and the CNI version has no result without an address.
func (r *addressSource) requireFor(version cni.Version) error {
	if version.Before("0.3.0") && !r.configured() {
		return cni.IncompatibleVersion.Errorf("cniVersion %s has no result without an address; set ipam, or use 0.3.0 or later", version)
	}
	return nil
}

// local returns the host-local that gives the addresses, or nil if they come from elsewhere.
func (r *addressSource) local() *hostLocal {
	own := r.own
	if p, ok := own.(*calicoIPAM); ok {
		own = p.addresses
	}
	local, _ := own.(*hostLocal)
	return local
}

// gateways returns the gateway of every range, where those are known beforehand.
func (r *addressSource) gateways() (all []netip.Prefix) {
	if r.local() == nil {
		return nil
	}
	for _, one := range slices.Concat(r.local().request.Sets...) {
		all = append(all, netip.PrefixFrom(one.Gateway, one.Subnet.Bits()))
	}
	return all
}

func (r *addressSource) add(c *call, a *attach.Attachment) (cni.Result, error) {
	if r.own != nil {
		result, err := r.own.add(r.call, a)
		if err == nil && len(result.IPs) == 0 {
			err = invalid("ipam", "it gives no address; list one under addresses, or have the runtime name one")
		}
		return result, err
	} else if r.source.Delegate == nil {
		if r.untyped {
			a.Warn("%s", untypedIPAM)
		}
		return cni.Result{}, nil
	}
	out, err := a.Delegate(*r.source.Delegate)
	if err != nil {
		return cni.Result{}, err
	}
	result, err := cni.DecodeResult(out, c.version)
	if err == nil && len(result.IPs) == 0 {
		err = errors.New("it has no address")
	}
	for _, ip := range result.IPs {
		if ip.Gateway.IsValid() && ip.Gateway.Is4() != ip.Address.Addr().Is4() {
			err = fmt.Errorf("the gateway %s is not of the same family as %s", ip.Gateway, ip.Address)
		}
	}
	if err != nil {
		return cni.Result{}, cni.DecodingFailure.Errorf("the result of IPAM plugin %s: %w", r.source.Delegate.Type, err)
	}
	return result, nil
}

func (r *addressSource) check(c *call, ns *kernel.Namespace, recorded bool) error {
	if r.own != nil {
		return r.own.check(r.call, ns, recorded)
	}
	return c.unlessIntact(ns, c.key.IfName, nil, r.source.Forward("CHECK", c.key, c.netns))
}

func (r *addressSource) status(_ *call, engine *attach.Engine) error {
	if r.own != nil {
		return r.own.status(r.call, engine)
	}
	return r.source.Forward("STATUS", ledger.Key{}, "")
}
