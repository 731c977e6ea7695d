package agent

import (
	"context"
	"errors"
	"log/slog"
	"time"

	"github.com/cleatnet/cleat/internal/cluster"
)

// join is a round of the job membership. It publishes the node once its devices exist.
func (n *network) join(ctx context.Context) error {
	advert := n.advert.Load()
	if advert == nil {
		return blocked("the tunnel's devices")
	}
	self, again, err := n.registry.Join(ctx, *advert)
	if !n.unjoined.Swap(err != nil) && err != nil {
		n.routes.wake()
	}
	if errors.Is(err, cluster.ErrNoSubnet) {
		n.self.Store(nil)
		n.bereft.Store(true)
		n.routes.wake()
		n.files.wake()
	}
	if err != nil {
		return err
	}
	n.bereft.Store(false)
	if before := n.self.Swap(&self); before == nil || *before != self {
		slog.Info("joined", "node", self.Name, "subnets", self.Subnets())
		n.routes.wake()
	}
	if again > 0 && again < n.membership.every {
		time.AfterFunc(again, n.membership.wake)
	}
	if n.markReady && n.ready.Load() {
		return n.registry.MarkReady(ctx)
	}
	return nil
}
