package plugin

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cluster/multinet"
	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/engine/attach"
	"github.com/cleatnet/cleat/internal/engine/delegate"
)

// multus is the types multus and multus-shim. It makes nothing, and runs other networks.
type multus struct {
	multinet.Config
	multusLogKeys
	Kubeconfig    string `json:"kubeconfig"`
	CNIDir        string `json:"cniDir"`
	BinDir        string `json:"binDir"`
	ReadinessFile string `json:"readinessindicatorfile"`

	// These are accepted and unused: a failed DEL is always kept, the agent has a socket of its own, and Multus never read the last.
	RetryDeleteOnError bool            `json:"retryDeleteOnError"`
	DaemonSocketDir    string          `json:"daemonSocketDir"`
	CNIConf            json.RawMessage `json:"cniConf"`
}

const readinessTimeout = 45 * time.Second

func (m *multus) prepare(*call) error { return m.validate() }

// configure decodes the keys, and then the agent's overrides. It fills in f as far as it can, whatever fails.
func (m *multus) configure(g *group) error {
	c := g.call
	err := c.decode(m)
	// DEL is the same without the agent's keys, but for where it looks for Multus's own files.
	settings, settingsErr := askSettings(g.engine.Ledger.RunDir, c.verb == "ADD" && c.plugin == "multus-shim")
	// Nothing is attached without the agent's keys if there may be any, since they can turn namespaceIsolation on.
	if settingsErr != nil && (!agentapi.Unconnected(settingsErr) || c.plugin == "multus-shim" && m.Kubeconfig == "" && c.pod().Namespace != "") {
		err = cmp.Or(err, fmt.Errorf("ask for Multus's settings for %s: %w", g.subject(), settingsErr))
	}
	if len(settings.Overrides) > 0 {
		err = cmp.Or(err, c.with(cni.JSON(settings.Overrides)).decode(m))
	}
	g.config, g.log, g.cluster = m.Config, m.logger(), c.cluster(m.Kubeconfig, "")
	g.binDirs = m.binDirs(c.cniPath)
	return cmp.Or(err, m.prepare(c))
}

// serveMultus answers every verb but DEL.
func serveMultus(c *call, engine *attach.Engine) (out []byte, err error) {
	m, g := new(multus), &group{call: c, engine: engine}
	defer func() { g.logFailure(err) }()
	if c.verb == "STATUS" {
		return nil, engine.Status(c.key.Network, c.stdin, func() error { return m.configure(g) }, func() error { return m.status(g) })
	}
	switch err := m.configure(g); {
	case c.verb == "GC":
		return nil, m.gc(g)
	case c.verb == "CHECK":
		return nil, m.check(g)
	case err != nil:
		return nil, err
	case c.verb == delegate.Replug:
		return nil, g.replug()
	}
	if err := m.awaitReadiness(readinessTimeout); err != nil {
		return nil, err
	}
	// Multus's thin plugin runs its delegates alone where it was given no way to the API.
	if err := g.findPod(); err != nil && (!agentapi.Unconnected(err) || !m.mayRunWithoutAPI(c)) {
		return nil, err
	}
	return g.add(nil)
}

func (m *multus) binDirs(cniPath string) []string {
	return slices.Compact(append([]string{multinet.HostPath(cmp.Or(m.BinDir, multinet.DefaultBinDir))}, filepath.SplitList(cniPath)...))
}

func (m *multus) mayRunWithoutAPI(c *call) bool { return c.plugin == "multus" && m.Kubeconfig == "" }

func (m *multus) awaitReadiness(timeout time.Duration) error {
	for deadline := time.Now().Add(timeout); m.ReadinessFile != ""; time.Sleep(100 * time.Millisecond) {
		if _, err := os.Stat(multinet.HostPath(m.ReadinessFile)); err == nil {
			break
		} else if time.Now().After(deadline) {
			return cni.TryAgainLater.Errorf("readinessindicatorfile: the default network is not ready: %w", err)
		}
	}
	return nil
}

func (m *multus) cache() multinet.Cache {
	return multinet.Cache(multinet.HostPath(cmp.Or(m.CNIDir, string(multinet.DefaultCache))))
}

// delMultus leaves a pod's recorded networks to the engine. It runs the DEL of those whose record is corrupt or lost,
// and of those that Multus itself attached.
func delMultus(c *call, engine *attach.Engine) (err error) {
	m, g := new(multus), &group{call: c, engine: engine}
	defer func() { g.logFailure(err) }()
	_ = m.configure(g) // DEL must work whatever is wrong with the configuration.
	record, _ := g.engine.Ledger.Load(g.key.Tag())
	if record != nil && record.Group() != nil {
		g.log.print(logVerbose, "DEL %s", g.subject())
		return errors.Join(g.delCorrupt(record), g.engine.Del(g.key, attach.Link, attach.Hints{}))
	}
	if record == nil && !m.cache().Has(g.key.ContainerID) {
		err = g.delConfigured()
	}
	return errors.Join(err, g.engine.Del(g.key, attach.Link, attach.Hints{}), m.delCached(g, g.key.ContainerID, g.key.IfName, g.netns))
}

func (m *multus) check(g *group) error {
	members, err := g.recordedMembers()
	if err != nil {
		return err
	} else if len(members) == 0 {
		members = m.cache().Members(g.key.ContainerID, g.key.IfName)
	}
	if len(members) > 0 {
		return g.checkMembers(members)
	}
	ns, err := kernel.OpenNamespace(g.netns)
	if err != nil {
		return cni.InvalidNetns.Errorf("CNI_NETNS: %w", err)
	}
	defer ns.Close()
	prev := g.hints(attach.Source{}).Prev
	return g.unlessIntact(ns, g.key.IfName, &prev, g.unrecorded())
}

func (m *multus) status(g *group) error {
	err := g.cluster.Tell(agentapi.Ping, nil, 3*time.Second)
	if g.connected = err == nil; err != nil && (!agentapi.Unconnected(err) || !m.mayRunWithoutAPI(g.call)) {
		return err
	} else if err := m.awaitReadiness(0); err != nil {
		return err
	}
	networks, err := g.resolver().Standard("kube-system")
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(context.Background(), memberTimeout)
	defer cancel()
	return cmp.Or(g.runner().Find(networks[0].List), g.runner().Status(ctx, networks[0].List))
}
