package whereabouts

import (
	"context"
	"sync"

	"github.com/cleatnet/cleat/internal/cni"
)

// callOrder runs one container's calls one at a time. An allocation continues when its plugin is killed, and the release that
// follows must see everything that the allocation made.
type callOrder struct {
	// busy maps a container's ID to a channel that is closed when its call ends.
	busy sync.Map
}

func (o *callOrder) enter(ctx context.Context, containerID string) (leave func(), _ error) {
	own := make(chan struct{})
	for {
		earlier, taken := o.busy.LoadOrStore(containerID, own)
		if !taken {
			return func() { o.busy.Delete(containerID); close(own) }, nil
		}
		select {
		case <-earlier.(chan struct{}):
		case <-ctx.Done():
			return nil, cni.TryAgainLater.Errorf("an earlier call for container %s is still at work on the cluster's pools: %w", containerID, ctx.Err())
		}
	}
}
