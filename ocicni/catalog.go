package ocicni

import (
	"context"
	"fmt"
	"log/slog"
	"slices"
	"sync/atomic"

	"github.com/cleatnet/cleat/internal/cni/conflist"
)

// catalog holds the usable networks of a configuration directory.
type catalog struct {
	dir string
	// fixedDefault is empty if the first network is the default.
	fixedDefault string
	networks     atomic.Pointer[[]conflist.Network]

	// reloading is a lock that a caller can stop waiting for. It guards the fields below.
	reloading chan struct{}
	versions  *versions
	// reported holds the last reload's problems, so that each is logged once.
	reported map[string]bool
}

func newCatalog(dir, fixedDefault string, runner conflist.Runner) *catalog {
	c := &catalog{dir: dir, fixedDefault: fixedDefault, reloading: make(chan struct{}, 1), versions: newVersions(runner)}
	c.networks.Store(new([]conflist.Network))
	return c
}

func (c *catalog) all() []conflist.Network { return *c.networks.Load() }

// find returns nil for an unknown network.
func (c *catalog) find(name string) *conflist.List {
	for _, network := range c.all() {
		if network.Name == name {
			return network.List
		}
	}
	return nil
}

func (c *catalog) findDefault() *conflist.List {
	if networks := c.all(); c.fixedDefault == "" && len(networks) > 0 {
		return networks[0].List
	}
	return c.find(c.fixedDefault)
}

func (c *catalog) defaultName() string {
	if list := c.findDefault(); list != nil {
		return list.Name
	}
	return c.fixedDefault
}

// missingError reports a missing network. Its texts are those of cri-o/ocicni, which runtimes and searches of their
// logs rely on.
type missingError string

func (e missingError) Error() string { return string(e) }

func (c *catalog) require(ctx context.Context, name string) (*conflist.List, error) {
	return c.findOrReload(ctx, func() *conflist.List { return c.find(name) },
		missingError("failed to find requested network name "+name))
}

func (c *catalog) requireDefault(ctx context.Context) (*conflist.List, error) {
	return c.findOrReload(ctx, c.findDefault,
		missingError("no CNI configuration file in "+c.dir+". Has your network provider started?"))
}

// findOrReload calls find, and calls it again after a reload if it finds nothing, because the file may be newer than
// the last reload.
func (c *catalog) findOrReload(ctx context.Context, find func() *conflist.List, missing missingError) (*conflist.List, error) {
	if list := find(); list != nil {
		return list, nil
	}
	if err := c.reload(ctx); err != nil {
		return nil, err
	}
	if list := find(); list != nil {
		return list, nil
	}
	return nil, missing
}

// reload reads the directory again. It fails only if ctx ends, and then changes nothing.
func (c *catalog) reload(ctx context.Context) error {
	select {
	case c.reloading <- struct{}{}:
		defer func() { <-c.reloading }()
	case <-ctx.Done():
		return fmt.Errorf("load %s: %w", c.dir, ctx.Err())
	}
	networks, problems := c.load(ctx)
	if err := ctx.Err(); err != nil {
		return fmt.Errorf("load %s: %w", c.dir, err)
	}
	before := c.defaultName()
	c.networks.Store(&networks)
	c.report(problems)
	if now := c.defaultName(); now != before {
		slog.Info("the default CNI network changed", "from", before, "to", now)
	}
	return nil
}

func (c *catalog) load(ctx context.Context) (networks []conflist.Network, problems []*conflist.Problem) {
	previous := c.all()
	files, problems := conflist.Files(c.dir)
	if len(problems) > 0 && problems[0].File == c.dir {
		return previous, problems
	}
	for _, file := range files {
		network, problem := conflist.LoadFile(file)
		if problem == nil {
			if err := c.versions.check(ctx, network.List); err != nil {
				problem = &conflist.Problem{File: file, Err: err}
			}
		}
		if problem != nil {
			problems = append(problems, problem)
			// The last good version is kept, because the file or its plugin may be half-way through an upgrade. Without
			// it, new pods would land on whichever network sorts next.
			last := slices.IndexFunc(previous, func(n conflist.Network) bool { return n.File == file })
			if last < 0 {
				continue
			}
			network = previous[last]
			problem.Err = fmt.Errorf("%w; its last good version stays in use", problem.Err)
		}
		if problem := network.ShadowedBy(networks); problem != nil {
			problems = append(problems, problem)
			continue
		}
		networks = append(networks, network)
	}
	return networks, problems
}

func (c *catalog) report(problems []*conflist.Problem) {
	reported := map[string]bool{}
	for _, problem := range problems {
		text := problem.Error()
		if reported[text] = true; !c.reported[text] {
			slog.Warn("skipped CNI configuration " + text)
		}
	}
	c.reported = reported
}
