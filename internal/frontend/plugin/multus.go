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

// configure decodes the keys, and lays the agent's over them. It fills in f as far as it can, whatever fails.
func (m *multus) configure(f *group) error {
	c := f.call
	err := c.decode(m)
	// DEL is the same without the agent's keys, but for where it looks for Multus's own files.
	settings, settingsErr := askSettings(f.engine.Ledger.RunDir, c.verb == "ADD" && c.plugin == "multus-shim")
	// Nothing is attached without them if there may be any, since they can turn namespaceIsolation on.
	if settingsErr != nil && (!agentapi.Unconnected(settingsErr) || c.plugin == "multus-shim" && m.Kubeconfig == "" && c.pod().Namespace != "") {
		err = cmp.Or(err, fmt.Errorf("ask for Multus's settings for %s: %w", f.subject(), settingsErr))
	}
	if len(settings.Overrides) > 0 {
		err = cmp.Or(err, c.with(cni.JSON(settings.Overrides)).decode(m))
	}
	f.config, f.log, f.cluster = m.Config, m.logger(), c.cluster(m.Kubeconfig, "")
	f.binDirs = m.binDirs(c.cniPath)
	return cmp.Or(err, m.prepare(c))
}

// serveMultus answers every verb.
func serveMultus(c *call, engine *attach.Engine) (out []byte, err error) {
	m, f := new(multus), &group{call: c, engine: engine}
	defer func() {
		if err != nil {
			f.log.print(logErrors, "%s %s: %v", c.verb, f.subject(), err)
		}
	}()
	if c.verb == "STATUS" {
		return nil, engine.Status(c.key.Network, c.stdin, func() error { return m.configure(f) }, func() error { return m.status(f) })
	}
	switch err := m.configure(f); {
	case c.verb == "DEL":
		return nil, m.del(f)
	case c.verb == "GC":
		return nil, m.gc(f)
	case c.verb == "CHECK":
		return nil, m.check(f)
	case err != nil:
		return nil, err
	case c.verb == delegate.Replug:
		return nil, f.replug()
	}
	if err := m.awaitReadiness(readinessTimeout); err != nil {
		return nil, err
	}
	// Multus's thin plugin runs its delegates alone where it was given no way to the API.
	if err := f.findPod(); err != nil && (!agentapi.Unconnected(err) || !m.mayRunWithoutAPI(c)) {
		return nil, err
	}
	return f.add(nil)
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

func (m *multus) del(f *group) error {
	record, _ := f.engine.Ledger.Load(f.key.Tag())
	if record != nil && record.Group() != nil {
		f.log.print(logVerbose, "DEL %s", f.subject())
		return errors.Join(f.delCorrupt(record), f.engine.Del(f.key, attach.Link, attach.Hints{}))
	}
	var err error
	if record == nil && !m.cache().Has(f.key.ContainerID) {
		err = f.delConfigured()
	}
	return errors.Join(err, f.engine.Del(f.key, attach.Link, attach.Hints{}), m.delCached(f, f.key.ContainerID, f.key.IfName, f.netns))
}

func (m *multus) check(f *group) error {
	members, err := f.recordedMembers()
	if err != nil {
		return err
	} else if len(members) == 0 {
		members = m.cache().Members(f.key.ContainerID, f.key.IfName)
	}
	if len(members) > 0 {
		return f.checkMembers(members)
	}
	ns, err := kernel.OpenNamespace(f.netns)
	if err != nil {
		return cni.InvalidNetns.Errorf("CNI_NETNS: %w", err)
	}
	defer ns.Close()
	prev := f.hints(attach.Source{}).Prev
	return f.unlessIntact(ns, f.key.IfName, &prev, f.unrecorded())
}

func (m *multus) status(f *group) error {
	err := f.cluster.Tell(agentapi.Ping, nil, 3*time.Second)
	if f.connected = err == nil; err != nil && (!agentapi.Unconnected(err) || !m.mayRunWithoutAPI(f.call)) {
		return err
	} else if err := m.awaitReadiness(0); err != nil {
		return err
	}
	networks, err := f.resolver().Standard("kube-system")
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(context.Background(), memberTimeout)
	defer cancel()
	return cmp.Or(f.runner().Find(networks[0].List), f.runner().Status(ctx, networks[0].List))
}
