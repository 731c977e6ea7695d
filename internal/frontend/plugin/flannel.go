package plugin

import (
	"cmp"
	"encoding/json"
	"os"
	"path/filepath"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/cni/subnetenv"
	"github.com/cleatnet/cleat/internal/engine/attach"
	"github.com/cleatnet/cleat/internal/engine/migrate"
	"github.com/cleatnet/cleat/internal/ledger"
)

// flannel completes another plugin's configuration from subnet.env, and runs that.
type flannel struct {
	SubnetFile string     `json:"subnetFile"`
	DataDir    string     `json:"dataDir"`
	Delegate   cni.Object `json:"delegate"`
	IPAM       cni.Object `json:"ipam"`
	exemptKeys

	env   subnetenv.File
	inner *delegated
}

func (f *flannel) subnetFile() string { return cmp.Or(f.SubnetFile, subnetenv.DefaultPath) }

// savedPath is where Flannel's own plugin keeps the delegate's configuration for its DEL.
func (f *flannel) savedPath(c *call) string {
	path, _ := filepath.Abs(filepath.Join(cmp.Or(f.DataDir, migrate.FlannelDataDir), c.key.ContainerID))
	return path
}

func (f *flannel) prepare(c *call) (err error) {
	for _, key := range []string{"name", "ipam"} {
		if f.Delegate.Get(key) != nil {
			return invalid("delegate."+key, "flannel sets it; move it out of delegate")
		}
	}
	// A damaged one is no fault of the configuration, for which STATUS would take the node down.
	if f.env, err = subnetenv.Read(f.subnetFile()); err != nil {
		return cni.TryAgainLater.Errorf("subnetFile: %w; cleatd or flanneld writes it once the node has a subnet", err)
	}
	if f.IPMasqExempt != nil && f.Delegate.Get("ipMasqExempt") != nil {
		return invalid("ipMasqExempt", "it is in delegate too; keep one")
	}
	config, err := f.complete(c)
	if err != nil {
		return err
	}
	if f.inner, err = c.delegateTo("delegate", config); err != nil {
		return err
	}
	if _, exempts := f.inner.plugin.(interface{ prepareExempt(bool) error }); !exempts &&
		(f.IPMasqExempt != nil || f.Delegate.Get("ipMasqExempt") != nil) {
		return invalid("ipMasqExempt", "the delegate %s would ignore it; use Cleat's bridge or ptp", f.inner.call.plugin)
	}
	// The gateway of an earlier subnet stays beside the new one until its last pod has gone.
	if onBridge, ok := f.inner.plugin.(*bridge); ok && !onBridge.ForceAddress {
		onBridge.onConflict = ""
	}
	if local := f.source().local(); local != nil {
		local.request.NodeWide = true
	}
	return nil
}

// complete returns the delegate's configuration.
func (f *flannel) complete(c *call) ([]byte, error) {
	var outer cni.Object
	_ = c.decode(&outer) // It has been decoded before.
	config, ipam := f.Delegate.Clone(), f.IPAM.Clone()
	config.Set("name", c.key.Network)
	config.Set("cniVersion", c.version)
	for _, key := range []string{"runtimeConfig", "args"} {
		if value := outer.Get(key); value != nil {
			config.Set(key, value)
		}
	}
	if config.SetDefault("type", "bridge"); string(config.Get("type")) == `"bridge"` {
		config.SetDefault("isGateway", true)
	}
	config.SetDefault("mtu", f.env.MTU)
	config.SetDefault("ipMasq", !f.env.Masquerade)
	if f.IPMasqExempt != nil {
		config.Set("ipMasqExempt", f.IPMasqExempt)
	}

	var ranges [][]map[string]string
	for _, subnet := range f.env.Subnets {
		ranges = append(ranges, []map[string]string{{"subnet": subnet.String()}})
	}
	var routes []json.RawMessage
	if given := ipam.Get("routes"); given != nil && json.Unmarshal(given, &routes) != nil {
		return nil, invalid("ipam.routes", "it is not a list")
	}
	for _, network := range f.env.Networks {
		routes = append(routes, cni.JSON(cni.Route{Dst: network}))
	}
	ipam.SetDefault("type", "host-local")
	ipam.Set("ranges", ranges)
	ipam.Set("routes", routes)
	config.Set("ipam", ipam)
	return cni.JSON(config), nil
}

func (f *flannel) add(c *call, a *attach.Attachment) (cni.Result, error) {
	a.Primary = true
	if _, sublink := f.inner.plugin.(*macvlan); a.Ledger.Policed() && (f.inner.plugin == nil || sublink) {
		return cni.Result{}, cni.UnsupportedField.Errorf("delegate.type: NetworkPolicy cannot be enforced on this %s; use Cleat's bridge or ptp, or run cleatd without --network-policy",
			f.inner.call.plugin)
	}
	if err := a.RetireGateways(f.env.Networks, f.env.Subnets); err != nil {
		a.Warn("%v", err)
	}
	// With this, Flannel's own plugin can delete the pod after a switch back.
	if err := a.SaveFile(ledger.File{Path: f.savedPath(c), Content: f.inner.call.stdin}); err != nil {
		return cni.Result{}, err
	}
	return f.inner.add(a)
}

func (f *flannel) check(_ *call, ns *kernel.Namespace, recorded bool) error {
	return f.inner.check(ns, recorded)
}

func (f *flannel) status(_ *call, engine *attach.Engine) error {
	return cmp.Or(f.inner.status(engine), engine.PolicyAvailable())
}

func (f *flannel) source() *addressSource { return f.inner.source() }

// saved returns the configuration that was saved at ADD, if it is whole. other says that the file is another
// network's.
func (f *flannel) saved(c *call) (config []byte, other bool) {
	text, err := readTextFile(f.savedPath(c))
	var keys struct{ Name string }
	if err != nil || json.Unmarshal([]byte(text), &keys) != nil {
		return nil, false
	} else if keys.Name != c.key.Network {
		return nil, true
	}
	return []byte(text), false
}

// flannelSource needs neither subnet.env nor the saved file, but uses them if they are there.
func flannelSource(c *call) attach.Source {
	f := new(flannel)
	_ = c.decode(f) // A key of the wrong type is left out.
	config, _ := f.saved(c)
	if config == nil {
		f.env, _ = subnetenv.Read(f.subnetFile())
		config, _ = f.complete(c)
	}
	return c.sourceOf(config)
}

// delFlannel also removes what no record names: the gateway of a subnet that the node has lost, and the file that
// Flannel's own plugin saved.
func delFlannel(c *call, engine *attach.Engine) error {
	if err := engine.Del(c.key, attach.Link, c.hints(flannelSource(c))); err != nil {
		return err
	}
	f := new(flannel)
	_ = c.decode(f) // A key of the wrong type is left out.
	if env, err := subnetenv.Read(f.subnetFile()); err == nil {
		if err := engine.RetireGateways(env.Networks, env.Subnets); err != nil {
			engine.Report(ledger.Warned, nil, err.Error())
		}
	}
	if _, other := f.saved(c); !other {
		_ = os.Remove(f.savedPath(c)) // Nothing reads it again.
	}
	return nil
}
