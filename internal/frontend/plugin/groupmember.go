package plugin

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/containernetworking/cni/pkg/invoke"
	spec "github.com/containernetworking/cni/pkg/types"
	"github.com/containernetworking/cni/pkg/types/create"

	"github.com/cleatnet/cleat/internal/cluster/multinet"
	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/cni/conflist"
	"github.com/cleatnet/cleat/internal/engine/attach"
	"github.com/cleatnet/cleat/internal/engine/delegate"
	"github.com/cleatnet/cleat/internal/host/install"
	"github.com/cleatnet/cleat/internal/ledger"
)

// memberTimeout ends a network's plugins that hang. It leaves room for the longest wait of an ADD.
const memberTimeout = 5 * time.Minute

func (g *group) runner() conflist.Runner {
	return conflist.Runner{BinDirs: g.binDirs, Stderr: os.Stderr}
}

// prepareMember returns what a conflist.Runner needs. prev may be nil.
func prepareMember(member ledger.Member, prev *cni.Result, netns string) (list *conflist.List, a conflist.Attachment, converted spec.Result, err error) {
	if list, err = conflist.Parse(member.List); err != nil {
		return nil, a, nil, err
	}
	a = conflist.Attachment{
		ContainerID: member.ContainerID, Netns: netns, IfName: member.IfName, Args: member.Args, Capabilities: map[string]any{},
	}
	for name, value := range member.Capabilities {
		a.Capabilities[name] = value
	}
	if version := cni.Version(cmp.Or(list.Version, "0.1.0")); prev != nil && !version.Before("0.3.0") {
		text, err := prev.Encode(version)
		if err != nil {
			return nil, a, nil, err
		}
		converted, err = create.CreateFromBytes(text)
		return list, a, converted, err
	}
	return list, a, nil, nil
}

// replay runs one verb of a member's configuration list, with the result of its ADD if there is one.
func (g *group) replay(member ledger.Member, added *cni.Result, netns string, verb func(context.Context, *conflist.List, conflist.Attachment, spec.Result) error) error {
	list, a, prev, err := prepareMember(member, added, netns)
	if err == nil {
		ctx, cancel := context.WithTimeout(context.Background(), memberTimeout)
		defer cancel()
		err = verb(ctx, list, a, prev)
	}
	if refusal, ok := errors.AsType[*spec.Error](err); ok && refusal.Code != 0 {
		err = cni.Code(refusal.Code).Errorf("%w", err)
	}
	if err != nil {
		return fmt.Errorf("network %s on %s: %w", cmp.Or(member.Name, member.Network), member.IfName, err)
	}
	return nil
}

// delCorrupt runs DEL for the members whose own record is corrupt. Only their configuration still leads to their
// addresses.
func (g *group) delCorrupt(parent *ledger.Record) error {
	netns := ""
	if g.engine.AtItsPath(parent) {
		netns = parent.Sandbox.Path
	}
	return g.delUnrecorded(parent.Group().Members, netns)
}

// delConfigured is delCorrupt when no parent's record lists the members. It asks no cluster, so it finds only the
// networks that the configuration names.
func (g *group) delConfigured() error {
	networks, _ := g.resolver().Standard(g.pod().Namespace)
	sandbox := g.sandbox(nil, nil)
	for _, network := range networks {
		if sandbox.Add(network) != nil {
			break // The names of later interfaces would be wrong.
		}
	}
	return g.delUnrecorded(sandbox.Members, g.netns)
}

func (g *group) delUnrecorded(members []ledger.Member, netns string) (err error) {
	for _, member := range slices.Backward(members) {
		// A missing record may be a corrupt one that a reaper has taken. Most are missing because they were deleted, though,
		// and only Cleat's own plugins are sure to accept a second DEL.
		record, loadErr := g.engine.Ledger.Load(member.Tag())
		corrupt := errors.Is(loadErr, ledger.ErrCorrupt)
		if corrupt || record == nil && loadErr == nil && g.isBuiltIn(member) {
			// If DEL refuses its input, so did ADD, before it made anything.
			if delErr := g.replay(member, member.Result, netns, g.runner().Del); corrupt || !cni.CodeOf(delErr).BlamesInput() {
				err = errors.Join(err, delErr)
			}
		}
	}
	return err
}

func (g *group) isBuiltIn(member ledger.Member) bool {
	foreign := func(name string) bool {
		path, err := invoke.FindInPath(name, g.binDirs)
		return err != nil || !delegate.IsCleat(path)
	}
	list, err := conflist.Parse(member.List)
	return err == nil && !slices.ContainsFunc(list.Plugins, func(plugin conflist.Plugin) bool {
		var conf struct{ IPAM struct{ Type string } }
		return foreign(plugin.Type) || json.Unmarshal(plugin.Raw, &conf) != nil || conf.IPAM.Type != "" && foreign(conf.IPAM.Type)
	})
}

// attach runs the ADD of one member, and fills in its result.
func (g *group) attach(members []ledger.Member, i int) error {
	member := &members[i]
	if info, err := os.ReadFile(multinet.DeviceInfoOf(member.Resource, member.Device)); err == nil {
		if _, err := install.WriteFile(member.DeviceInfo, info, 0o644); err != nil {
			return err
		}
	}
	// The plugins that follow all networks go on from the default one.
	var prev *cni.Result
	if member.Name == "" {
		prev = members[0].Result
	}
	return g.replay(*member, prev, g.netns,
		func(ctx context.Context, list *conflist.List, a conflist.Attachment, prev spec.Result) error {
			runner, first := g.runner(), prev == nil
			a.Previous, runner.Intercept = prev, func(path string, stdin []byte) ([]byte, error) {
				defer func() { first = false }()
				return g.runPlugin(*member, path, stdin, first)
			}
			progress, err := runner.Apply(ctx, list, a)
			if err != nil {
				return err
			}
			result, err := cni.DecodeResult(cni.JSON(progress.Result), cni.Version(progress.Result.Version()))
			member.Result = &result
			return err
		})
}

// runPlugin runs one ADD as a step of the member's record: Cleat's own in this process, and a third party's once it is recorded.
func (g *group) runPlugin(member ledger.Member, path string, stdin []byte, first bool) (out []byte, err error) {
	pairs := make([]string, len(member.Args))
	for i, arg := range member.Args {
		pairs[i] = arg[0] + "=" + arg[1]
	}
	env := map[string]string{
		"CNI_COMMAND": "ADD", "CNI_CONTAINERID": member.ContainerID, "CNI_IFNAME": member.IfName, "CNI_NETNS": g.netns,
		"CNI_ARGS": strings.Join(pairs, ";"), "CNI_PATH": strings.Join(g.binDirs, ":"),
	}
	inner := &call{plugin: filepath.Base(path), verb: "ADD", parent: &g.key, getenv: func(name string) string { return env[name] }}
	if _, known := typeNamed(inner.plugin); known && delegate.IsCleat(path) {
		return inner.run(bytes.NewReader(stdin))
	}
	inner.key, inner.netns, inner.args, inner.cniPath, inner.stdin = member.Key, g.netns, env["CNI_ARGS"], env["CNI_PATH"], stdin
	engine, err := attach.New(g.engine.Ledger, inner.plugin)
	if err != nil {
		return nil, err
	}
	defer engine.Close()
	third, role := *inner.asThirdParty().Delegate, attach.Link
	if third.Chained = !first; third.Chained {
		role = attach.Meta
	}
	err = engine.Add(inner.target(), role, func(a *attach.Attachment) (err error) {
		if out, err = a.Delegate(third); err != nil {
			return err
		}
		var header struct{ CNIVersion cni.Version }
		_ = inner.decode(&header) // The runner has written it.
		if _, err := cni.DecodeResult(out, header.CNIVersion); err != nil {
			return cni.DecodingFailure.Errorf("the result of plugin %s: %w", inner.plugin, err)
		}
		return nil
	})
	return out, err
}
