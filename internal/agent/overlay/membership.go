package overlay

import (
	"context"
	"errors"
	"log/slog"
	"time"

	"github.com/cleatnet/cleat/internal/agent"
	"github.com/cleatnet/cleat/internal/cluster"
)

// join is a round of the job membership. It publishes the node once its devices exist.
func (n *network) join(ctx context.Context) error {
	advert := n.advert.Load()
	if advert == nil {
		return agent.Blocked("the tunnel's devices")
	}
	self, again, err := n.registry.Join(ctx, *advert)
	if !n.joinFailed.Swap(err != nil) && err != nil {
		n.routes.Wake()
	}
	if errors.Is(err, cluster.ErrNoSubnet) {
		n.self.Store(nil)
		n.noSubnet.Store(true)
		n.routes.Wake()
		n.files.Wake()
	}
	if err != nil {
		return err
	}
	n.noSubnet.Store(false)
	if before := n.self.Swap(&self); before == nil || *before != self {
		if before == nil || before.Change == self.Change { // The stages of a change of back end are no news.
			slog.Info("joined", "node", self.Name, "subnets", self.Subnets())
		}
		n.routes.Wake()
	}
	if again > 0 && again < n.membership.Every {
		time.AfterFunc(again, n.membership.Wake)
	}
	if n.shared.MarkReady && n.agent.Snapshot().Ready {
		return n.registry.MarkReady(ctx)
	}
	return nil
}
