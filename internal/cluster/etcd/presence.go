package etcd

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"strings"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
)

// presence is a key that lives only while the agent does. Flannel's keys know a
// node by its address alone, so without it a second node with that address would take the first one's subnet.
type presence struct {
	at netip.Addr
	id clientv3.LeaseID
	// ended is done once the key's lease is no longer kept alive.
	ended context.Context
	end   context.CancelFunc
}

const presenceSeconds = 20

func (r *Registry) presenceAt(addr netip.Addr) (key, name string) {
	return r.key("cleat", "present", addr.String()), r.options.Identity + " " + r.options.Hostname
}

// usedByOther reports whether another living node has the address. It asks etcd once at most, and never after
// announcePresence.
func (r *Registry) usedByOther(addr netip.Addr) bool {
	if known, found := r.usedByOthers.Load(addr); found {
		return known.(bool)
	}
	ctx, cancel := context.WithTimeout(context.Background(), requestTimeout)
	defer cancel()
	usedByOther, _ := r.otherAt(ctx, addr)
	r.usedByOthers.Store(addr, usedByOther)
	return usedByOther
}

// otherAt reports whether another host's agent is present at the address.
func (r *Registry) otherAt(ctx context.Context, addr netip.Addr) (bool, error) {
	key, name := r.presenceAt(addr)
	answer, err := r.client.Get(ctx, key)
	if errors.Is(err, rpctypes.ErrPermissionDenied) {
		return false, nil
	} else if err != nil {
		return false, fmt.Errorf("read etcd's key %s: %w", key, err)
	}
	return len(answer.Kvs) > 0 && string(answer.Kvs[0].Value) != name, nil
}

// announcePresence claims an address for this node, unless another living one has it.
func (r *Registry) announcePresence(ctx context.Context, addr netip.Addr) error {
	if r.at == addr && r.ended.Err() == nil {
		return nil
	}
	r.withdrawPresence()
	r.renewAt = time.Time{} // The subnet's lease may be gone too.
	lease, err := r.client.Grant(ctx, presenceSeconds)
	if err != nil {
		return fmt.Errorf("get a lease from etcd: %w", err)
	}
	key, name := r.presenceAt(addr)
	put := clientv3.OpPut(key, name, clientv3.WithLease(lease.ID))
	// An agent that was killed leaves its key, which the next agent on this host recognises by its value.
	own := clientv3.OpTxn([]clientv3.Cmp{clientv3.Compare(clientv3.Value(key), "=", name)}, []clientv3.Op{put}, nil)
	answer, err := r.client.Txn(ctx).If(clientv3.Compare(clientv3.CreateRevision(key),
		"=", 0)).Then(put).Else(clientv3.OpGet(key), own).Commit()
	switch {
	case errors.Is(err, rpctypes.ErrPermissionDenied):
		// A role that was made for Flannel may allow only Flannel's keys.
	case err != nil:
		return fmt.Errorf("write etcd's key %s: %w", key, err)
	case !answer.Succeeded && !answer.Responses[1].GetResponseTxn().Succeeded:
		_, other, _ := strings.Cut(string(answer.Responses[0].GetResponseRange().Kvs[0].Value), " ")
		return fmt.Errorf("the host %.80q is running with the address %s too; name the link between the nodes with --iface. "+
			"If that was this host before a crash, it passes within %d s", other, addr, presenceSeconds)
	}
	ended, end := context.WithCancel(context.Background())
	renewals, err := r.client.KeepAlive(ended, lease.ID)
	if err != nil {
		end()
		return fmt.Errorf("keep a lease alive in etcd: %w", err)
	}
	go func() {
		defer end()
		for open := true; open; {
			_, open = <-renewals
		}
		// etcd may have lost more than this lease, and a watch would not tell.
		if ended.Err() == nil {
			r.relist()
		}
	}()
	r.presence = presence{addr, lease.ID, ended, end}
	r.usedByOthers.Store(addr, false)
	return nil
}

func (r *Registry) withdrawPresence() {
	if r.end == nil {
		return
	}
	r.end()
	ctx, cancel := context.WithTimeout(context.Background(), 200*time.Millisecond)
	defer cancel()
	_, _ = r.client.Revoke(ctx, r.id) // Else it expires.
	r.presence = presence{}
}
