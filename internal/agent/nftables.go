package agent

import (
	"context"
	"slices"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/base/kernel"
)

// sharedWatch is a netlink socket that is open for as long as any feature listens to it.
type sharedWatch struct {
	mu       sync.Mutex
	handlers []*func(kernel.Event)
	close    context.CancelFunc
}

// WatchNFTables calls handle, which must not block, for each of nftables' events until ctx ends.
// Features share one socket, because the kernel copies each of kube-proxy's many writes to every socket that listens.
func (a *Agent) WatchNFTables(ctx context.Context, handle func(kernel.Event)) error {
	w := &a.nftables
	w.mu.Lock()
	defer w.mu.Unlock()
	if len(w.handlers) == 0 {
		open, cancel := context.WithCancel(context.Background())
		if err := kernel.Watch(open, unix.NETLINK_NETFILTER, []int{unix.NFNLGRP_NFTABLES}, w.dispatch); err != nil {
			cancel()
			return err
		}
		w.close = cancel
	}
	w.handlers = append(w.handlers, &handle)
	context.AfterFunc(ctx, func() { w.remove(&handle) })
	return nil
}

func (w *sharedWatch) dispatch(event kernel.Event) {
	w.mu.Lock()
	defer w.mu.Unlock()
	for _, handle := range w.handlers {
		(*handle)(event)
	}
}

func (w *sharedWatch) remove(handle *func(kernel.Event)) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.handlers = slices.DeleteFunc(w.handlers, func(other *func(kernel.Event)) bool { return other == handle })
	if len(w.handlers) == 0 {
		w.close()
	}
}
