package heal

import (
	"context"
	"errors"
	"log/slog"
	"strings"

	"github.com/fsnotify/fsnotify"

	"github.com/cleatnet/cleat/internal/agent"
	"github.com/cleatnet/cleat/internal/host/install"
)

// repairPlugins puts back the plugins that another installer has overwritten, as Calico's does each time that it starts.
func (h *healer) repairPlugins(context.Context) error {
	if h.options.Uninstall {
		return nil
	}
	repaired, err := h.installation.Repair()
	if errors.Is(err, install.ErrBeingWritten) {
		return agent.Waiting("another program to finish writing Cleat's program in " + h.options.BinDir)
	}
	if len(repaired) > 0 {
		h.pluginRepairs.Report(len(repaired),
			"put back the plugins that another installer had overwritten in "+h.options.BinDir+": "+strings.Join(repaired, ", "))
	}
	return err
}

// watchPlugins wakes that job at each change to the plugin directory, until ctx ends. If it cannot, the job's timer remains.
func (h *healer) watchPlugins(ctx context.Context) error {
	watcher, err := fsnotify.NewWatcher()
	if err == nil {
		defer watcher.Close()
		err = watcher.Add(h.options.BinDir)
	}
	if err != nil {
		slog.Debug("cannot watch the plugin directory", "error", err)
		<-ctx.Done()
		return nil
	}
	for {
		select {
		case <-ctx.Done():
			return nil
		case <-watcher.Events:
		case err := <-watcher.Errors:
			slog.Debug("lost events of the plugin directory", "error", err)
		}
		h.plugins.Wake()
	}
}
