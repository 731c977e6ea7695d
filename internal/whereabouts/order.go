package whereabouts

import (
	"context"
	"sync"

	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/ledger"
)

// order keeps an attachment's calls apart. A draw goes on when its plugin is
// killed, and the return that follows must see all that it has made.
type order struct {
	// busy maps a ledger.Key to a channel that is closed when its call ends.
	busy sync.Map
}

func (o *order) enter(ctx context.Context, key ledger.Key) (leave func(), _ error) {
	own := make(chan struct{})
	for {
		earlier, taken := o.busy.LoadOrStore(key, own)
		if !taken {
			return func() { o.busy.Delete(key); close(own) }, nil
		}
		select {
		case <-earlier.(chan struct{}):
		case <-ctx.Done():
			return nil, cni.TryAgainLater.Errorf("an earlier call for %s is still at work on the cluster's pools: %w", key, ctx.Err())
		}
	}
}
