package conflist

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/containernetworking/cni/pkg/invoke"
	"github.com/containernetworking/cni/pkg/types"
)

// Runner runs lists. It keeps no state, and starts each plugin in the
// namespaces of the calling thread.
type Runner struct {
	// BinDirs is CNI_PATH.
	BinDirs []string
	// Stderr, if set, gets what successful plugins log.
	Stderr io.Writer
	// Intercept, if set, is given each call in place of the program at path.
	Intercept func(path string, stdin []byte) ([]byte, error)
}

// Attachment is what a runtime knows of one interface of one container.
type Attachment struct {
	ContainerID, Netns, IfName string
	// Args is CNI_ARGS.
	Args [][2]string
	// Capabilities holds values for runtimeConfig. Each plugin gets those that it declares.
	Capabilities map[string]any
	// Previous, if set, is the prevResult of the first plugin's ADD.
	Previous types.Result
}

// Validate checks the names that plugins and caches use in paths.
func (a Attachment) Validate() error {
	if !validName(a.ContainerID) {
		return fmt.Errorf("container ID %.80q: %s", a.ContainerID, nameRule)
	}
	if !validIfName(a.IfName) {
		return fmt.Errorf(`interface name %.80q: use 1 to 15 bytes, with no "/", ":" or space`, a.IfName)
	}
	return nil
}

// Progress is how far an ADD got.
type Progress struct {
	// Started counts the plugins that were run, the failed one included.
	Started int
	// Result is the answer of the last plugin that succeeded, or nil.
	Result types.Result
}

const rollbackTimeout = time.Minute

// Add attaches the container. If that fails, it undoes what was done.
func (r Runner) Add(ctx context.Context, list *List, a Attachment) (types.Result, error) {
	progress, err := r.Apply(ctx, list, a)
	if err != nil {
		return nil, errors.Join(err, r.Rollback(ctx, list, a, progress))
	}
	return progress.Result, nil
}

// Apply is Add for a caller that decides for itself when to roll back.
func (r Runner) Apply(ctx context.Context, list *List, a Attachment) (progress Progress, err error) {
	if err := cmp.Or(a.Validate(), r.Find(list)); err != nil {
		return progress, err
	}
	progress.Result = a.Previous
	for _, plugin := range list.Plugins {
		if err := ctx.Err(); err != nil {
			return progress, plugin.failed("add", err)
		}
		path, stdin, err := r.prepare(list, plugin, a.keys(plugin, progress.Result))
		if err != nil {
			return progress, plugin.failed("add", err)
		}
		progress.Started++
		result, err := invoke.ExecPluginWithResult(ctx, path, stdin, r.args("ADD", a), r.executor())
		if err != nil {
			return progress, plugin.failed("add", err)
		}
		progress.Result = result
	}
	return progress, nil
}

// Rollback undoes an ADD, even one that ended because ctx did.
func (r Runner) Rollback(ctx context.Context, list *List, a Attachment, progress Progress) error {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), rollbackTimeout)
	defer cancel()
	started := *list
	started.Plugins = list.Plugins[:progress.Started]
	if err := r.Del(ctx, &started, a, progress.Result); err != nil {
		return fmt.Errorf("roll back: %w", err)
	}
	return nil
}

// Del runs DEL from the last plugin to the first, and goes on past errors.
// added is the result of ADD, or nil.
//
// It skips a chained plugin that has been uninstalled, since no retry could do better and an
// error would keep the pod for ever. The first plugin holds the addresses, so that is an error.
func (r Runner) Del(ctx context.Context, list *List, a Attachment, added types.Result) error {
	if !list.Since("0.4.0") {
		added = nil
	}
	var errs []error
	for i, plugin := range slices.Backward(list.Plugins) {
		if _, err := invoke.FindInPath(plugin.Type, r.BinDirs); err != nil && i > 0 {
			if r.Stderr != nil {
				fmt.Fprintf(r.Stderr,
					"cleat: warning: network %q: skipped a DEL of container %q: %v\n", list.Name, a.ContainerID, err)
			}
			continue
		}
		errs = append(errs, plugin.failed("delete", r.call(ctx, "DEL", list, plugin, a, a.keys(plugin, added))))
	}
	return errors.Join(errs...)
}

// Check runs CHECK, if the list has it.
func (r Runner) Check(ctx context.Context, list *List, a Attachment, added types.Result) error {
	if list.DisableCheck || !list.Since("0.4.0") {
		return nil
	}
	for _, plugin := range list.Plugins {
		if err := r.call(ctx, "CHECK", list, plugin, a, a.keys(plugin, added)); err != nil {
			return plugin.failed("check", err)
		}
	}
	return nil
}

// GC has the plugins free everything except the valid attachments, if the list supports GC. Cleat's plugins also keep
// every attachment of the listed containers. It continues after errors.
func (r Runner) GC(ctx context.Context, list *List, valid []types.GCAttachment, containers ...string) error {
	if list.DisableGC || !list.Since("1.1.0") {
		return nil
	}
	// Many plugins cannot tell null from no list at all.
	valid = append([]types.GCAttachment{}, valid...)
	keys := map[string]any{"cni.dev/valid-attachments": valid, "cni.dev/attachments": valid}
	if len(containers) > 0 {
		keys["cleat/valid-containers"] = containers
	}
	var errs []error
	for _, plugin := range list.Plugins {
		errs = append(errs, plugin.failed("gc", r.call(ctx, "GC", list, plugin, Attachment{}, keys)))
	}
	return errors.Join(errs...)
}

// Status runs STATUS, if the list has it. The first refusal comes back as a
// bare *types.Error, for callers that assert it to read the code.
func (r Runner) Status(ctx context.Context, list *List) error {
	if !list.Since("1.1.0") {
		return nil
	}
	for _, plugin := range list.Plugins {
		if err := r.call(ctx, "STATUS", list, plugin, Attachment{}, nil); err != nil {
			return err
		}
	}
	return nil
}

// Versions asks a plugin which versions of CNI it speaks.
func (r Runner) Versions(ctx context.Context, pluginType string) ([]string, error) {
	path, err := invoke.FindInPath(pluginType, r.BinDirs)
	if err != nil {
		return nil, err
	}
	info, err := invoke.GetVersionInfo(ctx, path, r.executor())
	if err != nil {
		return nil, Plugin{Type: pluginType}.failed("version", err)
	}
	return info.SupportedVersions(), nil
}

// failed wraps an error in the same words as libcni, since people search their logs for them.
func (p Plugin) failed(verb string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("plugin type=%q failed (%s): %w", p.Type, verb, err)
}

// keys returns what the runtime adds to a plugin's object for this attachment.
func (a Attachment) keys(plugin Plugin, previous types.Result) map[string]any {
	keys, granted := map[string]any{}, map[string]any{}
	for name, value := range a.Capabilities {
		if plugin.Capabilities[name] {
			granted[name] = value
		}
	}
	if len(granted) > 0 {
		keys["runtimeConfig"] = granted
	}
	if previous != nil {
		keys["prevResult"] = previous
	}
	return keys
}

// Find reports the first of a list's plugins that is not installed.
func (r Runner) Find(list *List) error {
	for _, plugin := range list.Plugins {
		if _, err := invoke.FindInPath(plugin.Type, r.BinDirs); err != nil {
			return fmt.Errorf("%w; install it there", err)
		}
	}
	return nil
}

func (r Runner) call(ctx context.Context, verb string, list *List, plugin Plugin, a Attachment, keys map[string]any) error {
	path, stdin, err := r.prepare(list, plugin, keys)
	if err != nil {
		return err
	}
	return invoke.ExecPluginWithoutResult(ctx, path, stdin, r.args(verb, a), r.executor())
}

func (r Runner) prepare(list *List, plugin Plugin, keys map[string]any) (path string, stdin []byte, err error) {
	if path, err = invoke.FindInPath(plugin.Type, r.BinDirs); err != nil {
		return "", nil, err
	}
	var written map[string]json.RawMessage
	if err := json.Unmarshal(plugin.Raw, &written); err != nil {
		return "", nil, err
	}
	conf := map[string]any{}
	for key, value := range written {
		conf[key] = value
	}
	maps.Copy(conf, keys)
	conf["name"], conf["cniVersion"] = list.Name, list.Version
	stdin, err = json.Marshal(conf)
	return path, stdin, err
}

func (r Runner) args(verb string, a Attachment) *invoke.Args {
	return &invoke.Args{
		Command: verb, ContainerID: a.ContainerID, NetNS: a.Netns, IfName: a.IfName,
		PluginArgs: a.Args, Path: strings.Join(r.BinDirs, ":"),
	}
}
