package ocicni

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/containernetworking/cni/pkg/invoke"
	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/cni/conflist"
)

const (
	versionTimeout = 10 * time.Second
	// hungRetryDelay is how long a plugin that hung is not asked again. Otherwise it would delay every reload.
	hungRetryDelay = 30 * time.Second
)

// versions asks plugins which CNI versions they support, and caches each answer until the plugin's file changes.
type versions struct {
	runner  conflist.Runner
	timeout time.Duration
	answers map[string]answer
}

type answer struct {
	fileVersion fileVersion
	supported   []string
	hung        time.Time
}

// fileVersion changes whenever a file is replaced, written to or given another mode.
type fileVersion struct {
	inode   uint64
	size    int64
	changed unix.Timespec
}

func newVersions(runner conflist.Runner) *versions {
	return &versions{runner, versionTimeout, map[string]answer{}}
}

// check returns an error if one of a list's plugins is missing, or does not support the list's CNI version.
func (v *versions) check(ctx context.Context, list *conflist.List) error {
	if err := v.runner.Find(list); err != nil {
		return err
	}
	want := versionOf(list)
	for _, plugin := range list.Plugins {
		supported, err := v.of(ctx, plugin.Type)
		if err != nil {
			return err
		}
		if !slices.Contains(supported, want) {
			return fmt.Errorf("plugin %s does not support config version %q; set cniVersion to one of %s",
				plugin.Type, want, strings.Join(supported, ", "))
		}
	}
	return nil
}

func versionOf(list *conflist.List) string { return cmp.Or(list.Version, "0.1.0") }

func (v *versions) of(ctx context.Context, plugin string) ([]string, error) {
	path, err := invoke.FindInPath(plugin, v.runner.BinDirs)
	if err != nil {
		return nil, err
	}
	var stat unix.Stat_t
	if err := unix.Stat(path, &stat); err != nil {
		return nil, fmt.Errorf("stat %s: %w", path, err)
	}
	known := v.answers[path]
	if now := (fileVersion{stat.Ino, stat.Size, stat.Ctim}); known.fileVersion != now ||
		known.supported == nil && time.Since(known.hung) > hungRetryDelay {
		bounded, cancel := context.WithTimeout(ctx, v.timeout)
		defer cancel()
		known = answer{fileVersion: now}
		known.supported, err = v.runner.Versions(bounded, plugin)
		if errors.Is(err, context.DeadlineExceeded) && ctx.Err() == nil {
			known.hung = time.Now()
		} else if err != nil {
			return nil, err
		}
		v.answers[path] = known
	}
	if known.supported == nil {
		return nil, fmt.Errorf("%s did not answer VERSION within %v", path, v.timeout)
	}
	return known.supported, nil
}
