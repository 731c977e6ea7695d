package etcd

import (
	"context"
	"fmt"
	"log/slog"
	"net/netip"
	"slices"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"

	"github.com/cleatnet/cleat/internal/cluster"
)

// An etcd that was restored or emptied accepts a watch from a revision that it has yet to reach, and stays silent. The client
// library resumes a broken watch in just that way, so this file ends the watch and lists again instead.

// checkEvery is how soon a restored etcd is noticed behind a proxy, which keeps the watch open.
const checkEvery = 30 * time.Second

func (r *Registry) relist() {
	if endWatch := r.endWatch.Load(); endWatch != nil {
		(*endWatch)()
	}
}

// watchStream calls broken when the server has gone.
type watchStream struct {
	grpc.ClientStream
	ctx    context.Context
	broken func()
}

func (s watchStream) RecvMsg(message any) error {
	err := s.ClientStream.RecvMsg(message)
	if err != nil && s.ctx.Err() == nil {
		s.broken()
	}
	return err
}

func (r *Registry) noteBreaks(ctx context.Context, desc *grpc.StreamDesc, conn *grpc.ClientConn,
	method string, open grpc.Streamer, options ...grpc.CallOption) (grpc.ClientStream, error) {
	stream, err := open(ctx, desc, conn, method, options...)
	if err != nil || method != "/etcdserverpb.Watch/Watch" {
		return stream, err
	}
	return watchStream{stream, ctx, r.relist}, nil
}

// check reports whether etcd has gone back to before the revision that is known, and notes whether it has the configuration.
func (r *Registry) check(ctx context.Context) (wentBack bool) {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	r.mu.Lock()
	known := r.revision
	r.mu.Unlock()
	answer, err := r.client.Get(ctx, r.key("config"), clientv3.WithCountOnly())
	if err != nil {
		return false
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if answer.Count == 0 && !r.unconfigured {
		slog.Warn("etcd has lost the network's configuration, which no agent can start without; put it back", "key", r.key("config"))
	}
	r.unconfigured = answer.Count == 0
	return answer.Header.Revision < known
}

// historyDiffers reports whether a key that the new list lacks was never in this etcd, as after a restore, rather than
// deleted from it.
func (r *Registry) historyDiffers(ctx context.Context, entries map[string]entry) bool {
	var newest entry
	r.mu.Lock()
	for key, e := range r.entries {
		if entries[key].key == "" && e.revision > newest.revision {
			newest = e
		}
	}
	known := max(r.revision, newest.revision)
	r.mu.Unlock()
	if newest.key == "" {
		return false
	}
	// After a compaction the read fails, and the two cases cannot be told apart.
	answer, err := r.client.Get(ctx, newest.key, clientv3.WithRev(known), clientv3.WithCountOnly())
	return err == nil && answer.Count == 0
}

// lacksOwn reports whether a list has lost the node's key, or has an older one. The caller holds the lock.
func (r *Registry) lacksOwn(entries map[string]entry) bool {
	if r.own.key != "" {
		return entries[r.own.key].revision < r.own.revision
	}
	for _, e := range entries {
		if slices.Contains(r.formerSubnets, e.Ends.V4.Subnet) {
			return false
		}
	}
	return len(r.formerSubnets) > 0
}

// Damage implements cluster.Registry.
func (r *Registry) Damage() cluster.Damage {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.unconfigured || r.own.key != "" && r.entries[r.own.key].key == "" {
		r.damage.Note(time.Now())
	}
	return r.damage
}

// outdated reports whether a key is older than the node's own was, and so comes from a backup. An administrator's reservation
// is never outdated.
func (r *Registry) outdated(e entry) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return e.lease != clientv3.NoLease && e.revision < r.own.revision
}

// deleteBackupKeys deletes the keys that a backup has brought back, and that give this node's subnets to a node which left
// before this one joined.
func (r *Registry) deleteBackupKeys(ctx context.Context, self cluster.Node) error {
	var competing []entry
	r.mu.Lock()
	for _, e := range r.entries {
		if addr := e.Ends.V4.Address; addr != r.address && addr != self.Ends.V4.Address &&
			slices.ContainsFunc(r.own.Subnets(),
				func(own netip.Prefix) bool { return own.Overlaps(e.Ends.V4.Subnet) || own.Overlaps(e.Ends.V6.Subnet) }) {
			competing = append(competing, e)
		}
	}
	r.mu.Unlock()
	if competing = slices.DeleteFunc(competing, func(e entry) bool { return !r.outdated(e) }); len(competing) == 0 {
		r.contestedSince = time.Time{}
	} else if r.contestedSince.IsZero() {
		r.contestedSince = time.Now()
	}
	for _, e := range competing {
		present, err := r.otherAt(ctx, e.Ends.V4.Address)
		if err == nil && !present {
			err = r.withdraw(ctx, e)
		} else if err == nil && time.Since(r.contestedSince) < 2*presenceSeconds*time.Second {
			// The backup may have that key too, which then expires.
			err = fmt.Errorf("etcd has gone back to when %s had this node's subnet; waiting to see whether that node is running",
				e.Name)
		}
		if err != nil {
			return err
		}
	}
	return nil
}
