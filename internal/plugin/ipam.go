package plugin

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"

	"github.com/cleatnet/cleat/internal/attach"
	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/delegate"
	"github.com/cleatnet/cleat/internal/kernel"
	"github.com/cleatnet/cleat/internal/ledger"
)

// addresser is where a link plugin gets addresses: from Cleat's host-local, in
// this process, or from a third party, or from nowhere.
type addresser struct {
	local  *hostLocal
	source attach.Source
}

// findIPAM returns no source if the configuration names no IPAM.
func findIPAM(c *call) (attach.Source, error) {
	var keys struct {
		IPAM map[string]json.RawMessage `json:"ipam"`
	}
	var named struct {
		IPAM struct {
			Type string `json:"type"`
		} `json:"ipam"`
	}
	if err := cmp.Or(c.decode(&named), c.decode(&keys)); err != nil {
		return attach.Source{}, err
	}
	name := named.IPAM.Type
	if name == "" {
		for _, key := range slices.Sorted(maps.Keys(keys.IPAM)) {
			if !strings.EqualFold(key, "type") {
				return attach.Source{}, invalid("ipam.type", "it is missing, while ipam has %.80q; name a plugin, such as host-local", key)
			}
		}
		return attach.Source{}, nil
	} else if strings.ContainsAny(name, `/\`) {
		return attach.Source{}, invalid("ipam.type", "%.80q is a path; name a plugin in CNI_PATH", name)
	}
	path, err := delegate.Find(name, c.cniPath)
	switch {
	case err == nil && !delegate.IsCleat(path):
		return attach.Source{Delegate: &ledger.Delegate{Type: name, Path: c.cniPath, Args: c.args, Config: c.stdin}}, nil
	case name != "host-local":
		return attach.Source{}, invalid("ipam.type", "%w", cmp.Or(err, errors.New(name+" is not an IPAM plugin")))
	case err != nil:
		err = invalid("ipam.type", "%w", err)
	}
	return storeSource(c), err
}

func ipamSource(c *call) attach.Source {
	source, _ := findIPAM(c)
	return source
}

func (r *addresser) prepare(c *call) (err error) {
	if r.source, err = findIPAM(c); err != nil || r.source.Store.Dir == "" {
		return err
	}
	r.local = new(hostLocal)
	if err := c.decode(r.local); err != nil {
		return err
	}
	return r.local.prepare(c)
}

func (r *addresser) configured() bool { return r.local != nil || r.source.Delegate != nil }

// gateways returns the gateway of every range. A third party's are not known.
func (r *addresser) gateways() (all []netip.Prefix) {
	if r.local == nil {
		return nil
	}
	for _, one := range slices.Concat(r.local.request.Sets...) {
		all = append(all, netip.PrefixFrom(one.Gateway, one.Subnet.Bits()))
	}
	return all
}

func (r *addresser) add(c *call, a *attach.Attachment) (cni.Result, error) {
	if r.local != nil {
		return r.local.add(c, a)
	} else if r.source.Delegate == nil {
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

func (r *addresser) check(c *call, ns *kernel.Namespace, recorded bool) error {
	if r.local != nil {
		return r.local.check(c, ns, recorded)
	}
	return r.source.Forward("CHECK", c.key, c.netns)
}

func (r *addresser) status(c *call, engine *attach.Engine) error {
	if r.local != nil {
		return r.local.status(c, engine)
	}
	return r.source.Forward("STATUS", ledger.Key{}, "")
}
