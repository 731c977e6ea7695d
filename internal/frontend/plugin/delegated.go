package plugin

import (
	"cmp"
	"encoding/json"
	"fmt"
	"strings"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/engine/attach"
	"github.com/cleatnet/cleat/internal/engine/delegate"
	"github.com/cleatnet/cleat/internal/ledger"
)

// delegated is a plugin that makes the interface on another's behalf: one of
// Cleat's, in this process and this step, or else a third party.
type delegated struct {
	call   *call
	plugin plugin
	third  attach.Source
}

// inner returns the call for a delegate's configuration, and its type if that is one of Cleat's.
func (c *call) inner(at string, config []byte) (*call, *pluginType, error) {
	inner := c.with(config)
	inner.requested = requested{}
	var keys struct{ Type string }
	if err := inner.decode(&keys); err != nil {
		return nil, nil, fmt.Errorf("%s.%w", at, err)
	} else if inner.plugin = keys.Type; keys.Type == "" || strings.ContainsAny(keys.Type, `/\`) {
		return nil, nil, invalid(at+".type", "%.80q is not the name of a plugin in CNI_PATH", keys.Type)
	}
	path, err := delegate.Find(keys.Type, c.cniPath)
	kind, known := typeNamed(keys.Type)
	if err != nil {
		return nil, nil, invalid(at+".type", "%w", err)
	} else if !known || !delegate.IsCleat(path) {
		return inner, nil, nil
	} else if _, alone := kind.new().(plugin); !alone || kind.role != attach.Link || keys.Type == c.plugin {
		return nil, nil, invalid(at+".type", "%s does not make an interface; name a plugin such as bridge", keys.Type)
	}
	return inner, &kind, nil
}

func (c *call) asThirdParty() attach.Source {
	return attach.Source{Delegate: &ledger.Delegate{Type: c.plugin, Path: c.cniPath, Args: c.args, Config: c.stdin}}
}

// delegateTo validates a delegate's configuration. at is its key.
func (c *call) delegateTo(at string, config []byte) (*delegated, error) {
	inner, kind, err := c.inner(at, config)
	if err != nil {
		return nil, err
	} else if kind == nil {
		return &delegated{call: inner, third: inner.asThirdParty()}, nil
	}
	d := &delegated{call: inner, plugin: kind.new().(plugin)}
	if err := inner.prepare(d.plugin); err != nil {
		return nil, fmt.Errorf("%s %s: %w", at, inner.plugin, err)
	}
	d.call.prev = c.prev
	return d, nil
}

// sourceOf returns where a delegate's configuration gets its addresses.
func (c *call) sourceOf(config []byte) attach.Source {
	switch inner, kind, err := c.inner("delegate", config); {
	case err != nil:
		return attach.Source{}
	case kind == nil:
		return inner.asThirdParty()
	default:
		return kind.source(inner)
	}
}

func (d *delegated) add(a *attach.Attachment) (cni.Result, error) {
	if d.plugin != nil {
		return d.plugin.add(d.call, a)
	}
	out, err := a.Delegate(*d.third.Delegate)
	if err != nil {
		return cni.Result{}, err
	}
	result, err := cni.DecodeResult(out, d.call.version)
	if err != nil {
		return result, cni.DecodingFailure.Errorf("the result of plugin %s: %w", d.call.plugin, err)
	}
	return result, nil
}

func (d *delegated) check(ns *kernel.Namespace, recorded bool) error {
	if d.plugin != nil {
		return d.plugin.check(d.call, ns, recorded)
	}
	var config cni.Object
	_ = d.call.decode(&config) // It has been decoded before.
	withPrev := *d.third.Delegate
	if d.call.prev != nil {
		// The reference plugins look for each route by its gateway, which they leave out of their own results.
		complete := *d.call.prev
		complete.Routes = withGateways(complete)
		prev, err := complete.Encode(d.call.version)
		if err != nil {
			return err
		}
		config.Set("prevResult", json.RawMessage(prev))
	}
	withPrev.Config = cni.JSON(config)
	err := attach.Source{Delegate: &withPrev}.Forward("CHECK", d.call.key, d.call.netns)
	return d.call.unlessIntact(ns, d.call.key.IfName, d.call.prev, err)
}

func (d *delegated) status(engine *attach.Engine) error {
	if d.plugin != nil {
		return d.plugin.status(d.call, engine)
	}
	return d.third.Forward("STATUS", ledger.Key{}, "")
}

func (d *delegated) source() *addressSource {
	var found *addressSource
	if d != nil {
		if p, ok := d.plugin.(usesIPAM); ok {
			found = p.source()
		}
	}
	return cmp.Or(found, new(addressSource))
}
