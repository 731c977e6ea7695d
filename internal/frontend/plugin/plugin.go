// Package plugin speaks CNI. Each plugin type only turns its keys into parts for the engine, and those parts into a
// result. Main is the entry, and types has the table of plugin types.
package plugin

import (
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/cleatnet/cleat/internal/base/filelock"
	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/base/release"
	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/engine/attach"
	"github.com/cleatnet/cleat/internal/engine/delegate"
	"github.com/cleatnet/cleat/internal/ledger"
)

// configured is the keys of one plugin type.
type configured interface {
	// prepare validates the decoded keys, and touches nothing.
	prepare(*call) error
}

// plugin is a plugin type that makes one step of a record.
type plugin interface {
	configured
	add(*call, *attach.Attachment) (cni.Result, error)
	// check fails if the container's network is broken. recorded says that the engine has found the host's side, and
	// repaired it where it could.
	check(c *call, ns *kernel.Namespace, recorded bool) error
	// status reports why no container could be attached yet. It is not asked once the node has been ready.
	status(*call, *attach.Engine) error
}

// usesIPAM is a plugin that gives its interface addresses.
type usesIPAM interface{ source() *addressSource }

type pluginType struct {
	role attach.Role
	new  func() configured
	// serve, if set, answers every verb but DEL in place of serveStep. It is for the types that may run other networks.
	serve func(*call, *attach.Engine) ([]byte, error)
	// source returns where the configuration gets its addresses. It reads as little as it can, since DEL must work
	// whatever else is wrong.
	source func(*call) attach.Source
	// del, if set, answers DEL for a type that has more to remove than the engine knows of.
	del func(*call, *attach.Engine) error
}

// types returns every plugin type. It is a function because some types run others, and Go refuses a variable that
// refers to itself.
func types() map[string]pluginType {
	return map[string]pluginType{
		"bandwidth":   {role: attach.Meta, new: fresh[bandwidth], source: noSource},
		"bridge":      {role: attach.Link, new: fresh[bridge], source: ipamSource},
		"cleat":       {role: attach.Link, new: fresh[native], source: nativeSource, serve: serveNative},
		"calico":      {role: attach.Link, new: fresh[calico], source: calicoSource, del: delCalico},
		"calico-ipam": {role: attach.IPAM, new: fresh[calicoIPAM], source: calicoIPAMSource},
		"dummy":       {role: attach.Link, new: fresh[dummy], source: ipamSource},
		"dhcp":        {role: attach.IPAM, new: fresh[dhcpClient], source: dhcpSource},
		"firewall":    {role: attach.Meta, new: fresh[forwarding], source: noSource},
		"flannel":     {role: attach.Link, new: fresh[flannel], source: flannelSource, del: delFlannel},
		"host-device": {role: attach.Link, new: fresh[hostDevice], source: deviceSource},
		"host-local":  {role: attach.IPAM, new: fresh[hostLocal], source: storeSource},
		"ipvlan":      {role: attach.Link, new: fresh[ipvlan], source: ipamSource},
		"loopback":    {role: attach.Meta, new: fresh[loopback], source: noSource},
		"macvlan":     {role: attach.Link, new: fresh[macvlan], source: ipamSource},
		"multus":      {role: attach.Link, new: fresh[multus], source: noSource, serve: serveMultus, del: delMultus},
		"multus-shim": {role: attach.Link, new: fresh[multus], source: noSource, serve: serveMultus, del: delMultus},
		"portmap":     {role: attach.Meta, new: fresh[portmap], source: noSource},
		"ptp":         {role: attach.Link, new: fresh[ptp], source: ipamSource},
		"sbr":         {role: attach.Meta, new: fresh[sbr], source: noSource},
		"static":      {role: attach.IPAM, new: fresh[static], source: noSource},
		"tap":         {role: attach.Link, new: fresh[tap], source: ipamSource},
		"tuning":      {role: attach.Meta, new: fresh[tuning], source: noSource},
		"vlan":        {role: attach.Link, new: fresh[vlan], source: ipamSource},
		"vrf":         {role: attach.Meta, new: fresh[vrf], source: noSource},
		"whereabouts": {role: attach.IPAM, new: fresh[whereabouts], source: whereaboutsSource},
	}
}

func typeNamed(name string) (pluginType, bool) {
	kind, known := types()[name]
	return kind, known
}

func fresh[T any, P interface {
	*T
	configured
}]() configured {
	return P(new(T))
}

func noSource(*call) attach.Source { return attach.Source{} }

// Names lists the plugin types, in order.
func Names() []string { return slices.Sorted(maps.Keys(types())) }

// Main runs a plugin as a runtime has called it, and returns the exit code.
func Main(name string) int {
	started := time.Now()
	c := &call{plugin: name, verb: os.Getenv("CNI_COMMAND"), getenv: os.Getenv}
	if c.verb == "" {
		fmt.Fprint(os.Stderr, banner(name))
		return 0
	}
	kernel.AsyncLinkDeletion = true
	filelock.ShareTimeout()
	var stdin io.Reader = os.Stdin
	// A person who asks for the version at a terminal has nothing to type.
	if info, err := os.Stdin.Stat(); c.verb == "VERSION" && err == nil && info.Mode()&os.ModeCharDevice != 0 {
		stdin = strings.NewReader("")
	}
	out, err := c.run(stdin)
	c.count(started, err)
	if err != nil {
		// Runtimes ask for STATUS every few seconds.
		if c.verb != "STATUS" {
			ledger.FromEnvironment().Log(ledger.Event{
				Kind: ledger.Failed, Plugin: name, Key: c.key, Pod: c.pod(), Detail: c.verb + ": " + err.Error(),
			})
		}
		out, _ = json.Marshal(struct {
			Version cni.Version `json:"cniVersion"`
			Code    cni.Code    `json:"code"`
			Message string      `json:"msg"`
		}{c.answerVersion(), cni.CodeOf(err), strings.ReplaceAll(err.Error(), "\n", "; ")})
	}
	if len(out) > 0 {
		fmt.Printf("%s\n", out)
	}
	if err != nil {
		return 1
	}
	return 0
}

// banner is what a plugin prints when it is run by hand. Programs parse the rest of its first line as a semantic
// version, and compare that with the reference plugins' releases: nerdctl isolates containers only from 1.7.1 on.
func banner(name string) string {
	version := release.Reference + "+cleat." + release.Version
	if slices.Contains([]string{"calico", "calico-ipam", "cleat", "flannel", "multus", "multus-shim", "whereabouts"}, name) {
		version = release.Version + "+cleat"
	}
	return fmt.Sprintf("CNI %s plugin v%s\nCNI protocol versions supported: %s\nCleat %s\n", name, version, versionList(), release.Name())
}

func versionList() string {
	return strings.ReplaceAll(strings.Trim(fmt.Sprint(cni.Versions), "[]"), " ", ", ")
}

func (c *call) run(stdin io.Reader) ([]byte, error) {
	if c.verb == "ADD" {
		go attach.Prepare()
	}
	if err := c.read(stdin); err != nil {
		return nil, err
	}
	if c.verb == "VERSION" {
		return json.Marshal(struct {
			Version   cni.Version   `json:"cniVersion"`
			Supported []cni.Version `json:"supportedVersions"`
		}{c.answerVersion(), cni.Versions})
	}
	engine, err := attach.New(ledger.FromEnvironment(), c.plugin)
	if err != nil {
		return nil, err
	}
	defer engine.Close()
	// This comes first, since with no agent a pod's ADD may get no further.
	if c.verb == "ADD" {
		if err := engine.RepairPolicy(); err != nil {
			engine.Report(ledger.Warned, nil, err.Error())
		}
	}
	switch kind, _ := typeNamed(c.plugin); {
	case c.verb == "DEL" && kind.del != nil:
		return nil, kind.del(c, engine)
	case c.verb == "DEL":
		return nil, engine.Del(c.key, kind.role, c.hints(kind.source(c)))
	case kind.serve != nil:
		return kind.serve(c, engine)
	}
	return c.serveStep(engine)
}

// serveStep answers any verb but DEL for a plugin that makes one step of a record.
func (c *call) serveStep(engine *attach.Engine) ([]byte, error) {
	kind, _ := typeNamed(c.plugin)
	switch c.verb {
	case delegate.Replug:
		return nil, cni.InvalidEnvironment.Errorf("CNI_COMMAND %s is not for %s", c.verb, c.plugin)
	case "GC":
		keep, err := c.keepList()
		if err != nil {
			return nil, err
		}
		return nil, engine.GC(c.key.Network, keep, kind.source(c))
	}

	p := kind.new().(plugin)
	switch c.verb {
	case "CHECK":
		return nil, c.check(engine, kind.role, p)
	case "STATUS":
		return nil, engine.Status(c.key.Network, c.stdin, func() error { return c.prepare(p) },
			func() error { return p.status(c, engine) })
	}
	if err := c.prepare(p); err != nil {
		return nil, err
	}
	return c.add(engine, kind.role, p)
}

func (c *call) add(engine *attach.Engine, role attach.Role, p plugin) (out []byte, err error) {
	err = engine.Add(c.target(), role, func(a *attach.Attachment) error {
		result, err := p.add(c, a)
		if err == nil {
			out, err = result.Encode(c.version)
		}
		return err
	})
	return out, err
}
