package plugin

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/engine/attach"
	"github.com/cleatnet/cleat/internal/host/link"
	"github.com/cleatnet/cleat/internal/ledger"
)

// CRI-O runs CHECK for every pod when it restarts, and one that fails is recreated. So CHECK
// repairs the host's side first, and then fails only if the container's own network is broken.

func (c *call) check(engine *attach.Engine, role attach.Role, p plugin) error {
	unprepared := c.prepare(p)
	if unprepared != nil && c.prev == nil {
		return unprepared
	}
	ns, err := kernel.OpenNamespace(c.netns)
	if err == nil {
		defer ns.Close()
	} else if role != attach.IPAM {
		return cni.InvalidNetns.Errorf("CNI_NETNS: %w", err)
	}
	recorded, err := engine.Check(c.key)
	if err != nil {
		return err
	} else if unprepared != nil {
		// ADD accepted this configuration, so what has changed is on the host, such as node.json or subnet.env.
		return c.unlessIntact(ns, c.key.IfName, c.prev, unprepared)
	}
	return p.check(c, ns, recorded || engine.Adopted(c.key, c.hints(attach.Source{})))
}

// warn logs drift, if any, that leaves the container's network working.
func (c *call) warn(drift error) {
	if drift != nil {
		detail := "CHECK: " + strings.ReplaceAll(drift.Error(), "\n", "; ")
		ledger.FromEnvironment().Log(ledger.Event{Kind: ledger.Warned, Plugin: c.plugin, Key: c.key, Pod: c.pod(), Detail: detail})
	}
}

// unlessIntact returns a trouble that may or may not harm the container, such as a third party's failed CHECK, only if
// the container's interface is broken too. Otherwise it logs it. ns, added and trouble may each be nil.
func (c *call) unlessIntact(ns *kernel.Namespace, ifName string, added *cni.Result, trouble error) error {
	if trouble == nil || ns == nil {
		return trouble
	}
	added = cmp.Or(added, new(cni.Result))
	if err := checkIntact(ns, ifName, *added, len(added.Addresses(ifName)) > 0); err != nil {
		return errors.Join(trouble, err)
	}
	c.warn(trouble)
	return nil
}

// checkIntact reports an interface that is gone or down, or has lost an address or a route of its result.
func checkIntact(ns *kernel.Namespace, ifName string, added cni.Result, up bool) error {
	err := link.CheckInterface(ns, cni.Interface{Name: ifName}, "", up, added.Addresses(ifName), added.Routes)
	if err != nil && link.BridgedInside(ns, ifName) {
		return nil
	}
	return errors.Join(err, link.CheckCarrier(ns, ifName))
}

// prevInterface returns the container's interface as prevResult describes it.
func (c *call) prevInterface() (cni.Interface, error) {
	if err := c.needPrev(); err != nil {
		return cni.Interface{}, err
	}
	i := slices.IndexFunc(c.prev.Interfaces, func(in cni.Interface) bool { return in.Name == c.key.IfName && in.Sandbox != "" })
	if i < 0 {
		return cni.Interface{}, fmt.Errorf("prevResult has no interface %s in the container", c.key.IfName)
	}
	return c.prev.Interfaces[i], nil
}

// checkInterface compares an interface that one of Cleat's plugins has made with prevResult.
func (c *call) checkInterface(ns *kernel.Namespace, kind string, up bool) error {
	own, err := c.prevInterface()
	if err != nil {
		return err
	} else if err := checkIntact(ns, own.Name, *c.prev, up); err != nil {
		return err
	}
	c.warn(link.CheckInterface(ns, own, kind, false, nil, nil))
	return link.CheckHostEnd(ns, own.Name, c.prev.Addresses(own.Name))
}

// checkRecorded fails if the plugin has no record and the container lacks the interface too. If it has the interface,
// the record was lost.
func (c *call) checkRecorded(ns *kernel.Namespace, recorded bool) error {
	if recorded {
		return nil
	}
	return c.unlessIntact(ns, c.key.IfName, nil, c.unrecorded())
}

func (c *call) unrecorded() error {
	return cni.UnknownContainer.Errorf("%s has no record of %s", c.plugin, c.key)
}
