package ocicni

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/fsnotify/fsnotify"
)

const (
	// reloadDelay lets a burst of changes cause one reload.
	reloadDelay = 100 * time.Millisecond
	// rescanInterval catches what inotify cannot see: a mount, or a change behind a symbolic link.
	rescanInterval = time.Minute
	// watchRetryDelay is the pause after a failure to watch.
	watchRetryDelay = time.Second
)

// watch loads the catalog, and reloads it on every change until stop is called.
func watch(c *catalog) (stop func(), err error) {
	dirs := watched(append([]string{c.dir}, c.versions.runner.BinDirs...))
	for _, dir := range dirs {
		// The directories are created because installers expect them. Watching works without them.
		if err := os.MkdirAll(dir, 0o755); err != nil {
			slog.Warn("cannot make a CNI directory", "error", err)
		}
	}
	watcher, err := dirs.newWatcher()
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithCancel(context.Background())
	_ = c.reload(ctx) // It fails only when ctx ends.
	done := make(chan struct{})
	go func() {
		defer close(done)
		// Each round starts a new watcher before it reloads. So an error, an overflow or a replaced directory affects
		// only the round in which it happened.
		for {
			pause := watchRetryDelay
			if watcher != nil {
				dirs.await(ctx, watcher)
				_ = watcher.Close()
				pause = reloadDelay
			}
			select {
			case <-ctx.Done():
				return
			case <-time.After(pause):
			}
			next, err := dirs.newWatcher()
			if err != nil && watcher != nil {
				slog.Warn("polling for CNI configuration until it can be watched again", "error", err)
			}
			watcher = next
			_ = c.reload(ctx)
		}
	}()
	return func() { cancel(); <-done }, nil
}

// watched is the configuration directory, and then the plugin directories.
type watched []string

func (w watched) newWatcher() (*fsnotify.Watcher, error) {
	watcher, err := fsnotify.NewWatcher()
	if err != nil {
		return nil, fmt.Errorf("watch %s (see fs.inotify.max_user_instances): %w", w[0], err)
	}
	var errs []error
	add := func(dir string) {
		// A directory that is missing or unreadable is covered by the watch on its parent.
		if err := watcher.Add(dir); err != nil && !errors.Is(err, fs.ErrNotExist) && !errors.Is(err, fs.ErrPermission) {
			errs = append(errs, fmt.Errorf("watch %s: %w", dir, err))
		}
	}
	for _, dir := range w {
		// The watches are added from the root down, so that no directory can appear unseen meanwhile.
		path := "/"
		for part := range strings.SplitSeq(dir, "/") {
			path = filepath.Join(path, part)
			add(path)
		}
	}
	entries, _ := os.ReadDir(w[0]) // The reload reports it.
	for _, entry := range entries {
		// Any directory may hold drop-ins.
		if entry.IsDir() || entry.Type() == fs.ModeSymlink {
			add(filepath.Join(w[0], entry.Name()))
		}
	}
	if len(errs) > 0 {
		_ = watcher.Close()
		return nil, errors.Join(errs...)
	}
	return watcher, nil
}

// await returns when something may have changed.
func (w watched) await(ctx context.Context, watcher *fsnotify.Watcher) {
	timeout := time.After(rescanInterval)
	for {
		select {
		case event, open := <-watcher.Events:
			if !open || w.affectedBy(filepath.Clean(event.Name)) {
				return
			}
		case err := <-watcher.Errors:
			slog.Warn("the watch on CNI configuration failed and starts again", "error", err)
			return
		case <-timeout:
			return
		case <-ctx.Done():
			return
		}
	}
}

func (w watched) affectedBy(path string) bool {
	return slices.ContainsFunc(w, func(dir string) bool {
		return strings.HasPrefix(path, dir+"/") || strings.HasPrefix(dir+"/", path+"/")
	})
}
