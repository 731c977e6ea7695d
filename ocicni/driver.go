package ocicni

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"github.com/cleatnet/cleat/internal/cni/conflist"
)

const defaultCacheDir = "/var/lib/cni"

// driver is the only implementation of CNIPlugin.
type driver struct {
	runner   conflist.Runner
	catalog  *catalog
	cache    cache
	podLocks podLocks
	// stopWatching waits for the watcher to end.
	stopWatching func()
}

// InitCNI loads the networks in confDir, of which there may be none yet, and
// follows changes to it and to binDirs until Shutdown. It makes those
// directories if they are missing.
//
// An empty defaultNetName makes the first usable file the default network. An
// empty confDir means [DefaultConfDir], and no binDirs [DefaultBinDir].
func InitCNI(defaultNetName, confDir string, binDirs ...string) (CNIPlugin, error) {
	return InitCNIWithCache(defaultNetName, confDir, "", binDirs...)
}

// InitCNIWithCache is [InitCNI] with the cache under cacheDir. Empty means /var/lib/cni.
func InitCNIWithCache(defaultNetName, confDir, cacheDir string, binDirs ...string) (CNIPlugin, error) {
	d, err := newDriver(defaultNetName, confDir, cacheDir, binDirs)
	if err != nil {
		return nil, err
	}
	if d.stopWatching, err = watch(d.catalog); err != nil {
		return nil, err
	}
	return d, nil
}

// InitCNINoInotify is [InitCNIWithCache] with no watching. It reads confDir
// again only when a call needs a network that it does not know.
func InitCNINoInotify(defaultNetName, confDir, cacheDir string, binDirs ...string) (CNIPlugin, error) {
	d, err := newDriver(defaultNetName, confDir, cacheDir, binDirs)
	if err != nil {
		return nil, err
	}
	if err := d.catalog.reload(context.Background()); err != nil {
		return nil, err
	}
	return d, nil
}

func newDriver(defaultName, confDir, cacheDir string, binDirs []string) (*driver, error) {
	binDirs = slices.DeleteFunc(slices.Clone(binDirs), func(dir string) bool { return dir == "" })
	if len(binDirs) == 0 {
		binDirs = []string{DefaultBinDir}
	}
	dirs := append([]string{cmp.Or(confDir, DefaultConfDir), cmp.Or(cacheDir, defaultCacheDir)}, binDirs...)
	for i, dir := range dirs {
		// A runtime may change its working directory, and so may a plugin.
		absolute, err := filepath.Abs(dir)
		if err != nil {
			return nil, fmt.Errorf("locate %s: %w", dir, err)
		}
		dirs[i] = absolute
	}
	runner := conflist.Runner{BinDirs: dirs[2:], Stderr: os.Stderr}
	return &driver{
		runner:       runner,
		catalog:      newCatalog(dirs[0], defaultName, runner),
		cache:        cache{filepath.Join(dirs[1], "results")},
		stopWatching: func() {},
	}, nil
}

func (*driver) Name() string { return CNIPluginName }

func (d *driver) GetDefaultNetworkName() string { return d.catalog.defaultName() }

func (d *driver) Shutdown() error {
	d.stopWatching()
	return nil
}

func (d *driver) Status() error { return d.StatusWithContext(context.Background()) }

func (d *driver) StatusWithContext(ctx context.Context) error {
	list, err := d.catalog.requireDefault(ctx)
	if err != nil {
		return err
	}
	// The catalog keeps a network whose plugin went missing.
	if err := d.runner.Find(list); err != nil {
		return fmt.Errorf("network %q: %w", list.Name, err)
	}
	return d.runner.Status(ctx, list)
}
