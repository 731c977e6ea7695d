package doctor

import (
	"context"
	"encoding/json"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/vishvananda/netlink"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/base/program"
	"github.com/cleatnet/cleat/internal/engine/attach"
	"github.com/cleatnet/cleat/internal/engine/cniconf"
	"github.com/cleatnet/cleat/internal/frontend/sandbox"
	"github.com/cleatnet/cleat/internal/host/install"
	"github.com/cleatnet/cleat/internal/ledger"
)

// To probe a network that has no container, the doctor attaches a temporary one. It does so only if that takes nothing
// from anybody else, and if DEL removes everything that ADD makes.

// probeSafePlugins are the plugins that move no device into the container, and contact nothing outside the host.
var probeSafePlugins = []string{"cleat", "bridge", "ptp", "portmap", "firewall", "bandwidth", "tuning", "loopback"}

const probePort = 80

func (d *doctor) probeIdle(ctx context.Context, name string, outside []netip.AddrPort) {
	network := d.setup.Networks[slices.IndexFunc(d.setup.Networks, func(one cniconf.Network) bool { return one.Name == name })]
	if why := d.whyNotProbe(network); why != "" {
		d.skipNetwork(name, "start a container on it, and probe again", "it has no container, and "+why)
		return
	}
	port, release, err := d.freePort()
	if d.failed(probeTopic, err) {
		return
	}
	defer release()
	job := sandbox.Job{Network: network.List, BinDirs: network.BinDirs,
		Ports: []sandbox.Port{{Protocol: ledger.TCP, HostPort: port, ContainerPort: probePort}}}
	// ADD is not cancelled with ctx, because an ADD that finishes leaves less to undo than one that is killed.
	adding, cancel := context.WithTimeout(context.WithoutCancel(ctx), 2*time.Minute)
	defer cancel()
	err = job.Attach(adding, "probe", func(ns *kernel.Namespace, id string) error {
		var listener net.Listener
		if err := ns.Do(func() (err error) {
			listener, err = net.Listen("tcp", fmt.Sprint(":", probePort))
			return err
		}); err != nil {
			return err
		}
		defer listener.Close()
		items, err := d.listLiving()
		if err != nil {
			return err
		}
		if items = slices.DeleteFunc(items, func(item attach.Item) bool { return item.Record.ContainerID != id }); len(items) == 0 {
			return fmt.Errorf("container %s has no record", id)
		}
		d.probeOneOf(ctx, items, outside)
		return nil
	})
	if err != nil {
		d.findings = append(d.findings, Finding{
			Level: Problem, Topic: probeTopic,
			Message: fmt.Sprintf("network %s fails for the doctor's temporary container: %v", name, err),
			Fix:     "correct what the error names; `cleat events` has more",
			Probe:   &Probe{Network: name, Step: StepAttach, Result: stopped, StoppedAt: InHost},
		})
	}
}

// whyNotProbe returns why the doctor must not attach a container to a network, or "".
func (d *doctor) whyNotProbe(network cniconf.Network) string {
	for i, step := range network.Plugins {
		var keys struct {
			MAC          string
			ForceAddress bool
		}
		_ = json.Unmarshal(step.Raw, &keys) // The review has already found any invalid key.
		switch path, found := program.Find(step.Type, network.BinDirs...); {
		case !found || network.Reviews[i].Err != nil:
			return "its ADD would fail"
		case !install.IsCleat(path):
			return "its plugin " + step.Type + " is not Cleat's"
		case !slices.Contains(probeSafePlugins, step.Type) || keys.MAC != "" || keys.ForceAddress:
			return "its plugin " + step.Type + " may take what something else uses"
		}
	}
	review := network.Reviews[0]
	if len(review.Sets) == 0 || review.NodeWide || len(review.Required) > 0 || !review.Routes {
		return "its addresses or its gateway are not managed by this host alone"
	}
	for _, set := range review.Sets {
		if used, size, err := d.engine.Usage(review.Request, set); err != nil || size-used <= tinyRangeSize {
			return "it has too few free addresses"
		}
	}
	if !d.alreadySetUp(review) {
		return "a first ADD would leave its bridge and settings on the host"
	}
	return ""
}

// alreadySetUp reports whether the host already has everything that the network's containers share: the lease
// directory, forwarding and the bridge's gateways.
func (d *doctor) alreadySetUp(review cniconf.Review) bool {
	if _, err := os.Stat(review.Store.Dir); err != nil {
		return false
	}
	for _, set := range review.Sets {
		for _, one := range set {
			if on, _ := kernel.Forwarding(kernel.FamilyOf(one.Start)).Get(); on != "1" {
				return false
			} else if review.Store.Bridge != "" && !slices.ContainsFunc(d.host.addresses, func(own netlink.Addr) bool {
				return kernel.Addr(own.IP) == one.Gateway &&
					strings.HasPrefix(d.host.name(own.LinkIndex)+".", review.Store.Bridge+".")
			}) {
				return false
			}
		}
	}
	return true
}

// freePort returns a host port that no program or container uses. It keeps the port bound until release is called, so
// that no program takes it.
func (d *doctor) freePort() (port uint16, release func(), _ error) {
	for range 100 {
		holder, err := net.ListenTCP("tcp", nil)
		if err != nil {
			return 0, nil, fmt.Errorf("find a free port: %w", err)
		}
		port = netip.MustParseAddrPort(holder.Addr().String()).Port()
		if !slices.ContainsFunc(d.living, func(item attach.Item) bool {
			return slices.ContainsFunc(item.Ports,
				func(m ledger.Mapping) bool { return m.HostPort <= port && port <= m.Span().Last })
		}) {
			return port, func() { _ = holder.Close() }, nil
		}
		_ = holder.Close()
	}
	return 0, nil, fmt.Errorf("find a free port: containers publish those around %d", port)
}
