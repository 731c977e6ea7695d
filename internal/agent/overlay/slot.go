package overlay

import (
	"context"
	"errors"
	"path/filepath"
	"slices"
	"strings"

	"github.com/cleatnet/cleat/internal/agent"
	"github.com/cleatnet/cleat/internal/agent/instance"
	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/cni/subnetenv"
	"github.com/cleatnet/cleat/internal/ledger"
)

// identity returns what tells this overlay from the host's others.
func (o *options) identity(shared *agent.Options) (overlay ledger.Overlay) {
	overlay.SubnetFile, _ = filepath.Abs(o.subnetFile)
	overlay.Store = "etcd " + strings.Join(slices.Sorted(slices.Values(o.etcd.Endpoints)), ",") + " " + o.etcd.Prefix
	if shared.Kubernetes {
		overlay.Store = strings.Join([]string{"kubernetes", shared.Access.Server, shared.Access.Kubeconfig, shared.AnnotationPrefix}, " ")
	}
	return overlay
}

// precedence ranks the overlay among the host's, for the native plugin to choose one.
func (o *options) precedence(snapshot *agent.Snapshot) int {
	switch {
	case snapshot.AnswersPlugins:
		return instance.AnswersPlugins
	case o.writeConflist:
		return instance.WritesConflist
	case snapshot.Overlay.SubnetFile == subnetenv.DefaultPath:
		return instance.HasDefaultFile
	}
	return 0
}

// takeSlot makes this agent the only one of its overlay.
func (n *network) takeSlot() (err error) {
	snapshot := n.agent.Snapshot()
	own := *snapshot.Overlay
	own.Precedence = n.precedence(snapshot)
	if own.Slot, err = n.locks.TakeSlot(own, n.agent.Options.Kubernetes); err != nil {
		return err
	}
	n.own, n.socket = own, n.agent.NewSocket(agentapi.OverlaySocket(n.ledger.RunDir, own.Slot))
	n.agent.Publish(func(s *agent.Snapshot) { s.Overlay = &own })
	return nil
}

// keepSlot is a round of the job overlay-socket. It puts back the overlay's locks, its record and its socket.
func (n *network) keepSlot(ctx context.Context) error {
	if err := n.locks.Renew(); errors.Is(err, instance.ErrAnotherAgent) {
		n.agent.Stop(err)
		return err
	} else if err != nil {
		return err
	}
	if n.agent.Snapshot().InForce != nil {
		instance.Record(n.ledger, n.own)
	}
	_, err := n.socket.Keep(ctx)
	return err
}

func (n *network) releaseSlot() {
	if n.socket != nil {
		n.socket.Close()
	}
	n.locks.ReleaseAll()
}
