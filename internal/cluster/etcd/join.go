package etcd

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"slices"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cluster"
)

// joinState is what Join knows of the local node's key.
type joinState struct {
	// address is the one that it published last.
	address netip.Addr
	lease   clientv3.LeaseID
	renewAt time.Time
	// contestedSince is when a key from a backup was first found to have the node's subnet.
	contestedSince time.Time
	presence
}

var errRaced = errors.New("another node changed the subnet's key first")

// Join implements cluster.Registry. Every write is conditional, so it never takes a subnet that another node has.
func (r *Registry) Join(ctx context.Context, advert cluster.Advert) (self cluster.Node, again time.Duration, err error) {
	ctx, cancel := context.WithTimeout(ctx, 2*requestTimeout)
	defer cancel()
	if err := r.announcePresence(ctx, advert.Ends.V4.Address); err != nil {
		return self, 0, err
	}
	if err := r.deleteBackupKeys(ctx, advert.Node); err != nil {
		return self, 0, err
	}
	for range 10 {
		if self, err = r.ensureKey(ctx, advert.Node); !errors.Is(err, errRaced) {
			break
		}
		time.Sleep(rand.N(20 * time.Millisecond)) // The watch brings the winner's key.
	}
	if err != nil {
		return self, 0, err
	}
	r.address = self.Ends.V4.Address
	r.mu.Lock()
	if own := r.entries[r.subnetsKey()+keyName(self.Subnets()...)]; own.key != "" {
		r.own = own
	}
	r.mu.Unlock()
	if r.lease == clientv3.NoLease {
		return self, 0, nil
	}
	return self, max(time.Until(r.renewAt), time.Millisecond), nil
}

// ensureKey makes sure that the node has a key with the right subnets and value.
func (r *Registry) ensureKey(ctx context.Context, self cluster.Node) (_ cluster.Node, err error) {
	r.mu.Lock()
	seen := r.revision
	r.mu.Unlock()
	own, found := r.entryAt(self.Ends.V4.Address)
	if !found {
		own, found = r.entryAt(r.address) // The node's address has changed.
	}
	switch former, left, err := r.formerKey(ctx, self); {
	case err != nil:
		return self, err
	case left && !found:
		own, found = former, true
	case left && former.key != own.key && former.lease != clientv3.NoLease:
		// Peers would refuse one of two keys that have the same MAC address or public key.
		if err := r.withdraw(ctx, former); err != nil {
			return self, err
		}
	}
	self.Name = self.Ends.V4.Address.String()
	for _, pool := range r.pools {
		family := kernel.FamilyOf(pool.First.Addr())
		if self.Ends.Of(family).Subnet, err = r.choose(pool, own); err != nil {
			return self, err
		}
	}
	// If the answer to a write is lost, the next try finds the key by asking for the same.
	r.options.Former = self.Subnets()
	// A key with no lease is the administrator's reservation, and stays one.
	if reserved := found && own.lease == clientv3.NoLease && own.Ends.V4.Subnet == self.Ends.V4.Subnet; reserved {
		r.lease = clientv3.NoLease
	} else if err := r.renew(ctx, cmp.Or(own.lease, r.lease)); err != nil {
		return self, err
	}
	if found && own.Node == self && own.lease == r.lease {
		return self, nil
	}
	return self, r.write(ctx, self, own, seen)
}

// formerKey returns the key that the node wrote at another address, before the agent's start.
func (r *Registry) formerKey(ctx context.Context, self cluster.Node) (former entry, found bool, err error) {
	if r.address.IsValid() {
		return former, false, nil
	}
	r.mu.Lock()
	for _, e := range r.entries {
		// Where the back end publishes nothing, only the address tells the node from one that has got its subnet since.
		if end := e.Ends.V4; slices.Contains(r.options.Former, end.Subnet) && e.Fault == "" &&
			e.Backend == self.Backend && end.Address != self.Ends.V4.Address &&
			end.Data == self.Ends.V4.Data && (end.Data != "" || end.Address == r.options.FormerAddress) {
			former, found = e, true
		}
	}
	r.mu.Unlock()
	if !found {
		return former, false, nil
	}
	// A clone has the original's files and devices.
	usedByOther, err := r.otherAt(ctx, former.Ends.V4.Address)
	return former, !usedByOther, err
}

// withdraw deletes a key, unless it has changed.
func (r *Registry) withdraw(ctx context.Context, e entry) error {
	answer, err := r.client.Txn(ctx).If(clientv3.Compare(clientv3.ModRevision(e.key),
		"=", e.revision)).Then(clientv3.OpDelete(e.key)).Commit()
	if err != nil {
		return fmt.Errorf("delete etcd's key %s: %w", e.key, err)
	} else if answer.Succeeded {
		r.note(&mvccpb.KeyValue{Key: []byte(e.key), ModRevision: answer.Header.Revision}, true)
	}
	return nil
}

// choose returns the subnet that own has, or else the former one if it is free, or else any that is.
// The former one comes first if own is from a backup, since the pods are in that.
func (r *Registry) choose(pool cluster.Pool, own entry) (netip.Prefix, error) {
	family := kernel.FamilyOf(pool.First.Addr())
	held := own.Ends.Of(family).Subnet
	if pool.Has(held) && !r.outdated(own) {
		return held, nil
	}
	var taken []netip.Prefix
	for _, node := range r.Nodes() {
		if subnet := node.Ends.Of(family).Subnet; subnet.IsValid() && node != own.Node {
			taken = append(taken, subnet)
		}
	}
	for _, former := range r.options.Former {
		if pool.Has(former) && !slices.ContainsFunc(taken, former.Overlaps) {
			return former, nil
		}
	}
	if pool.Has(held) {
		return held, nil
	}
	// Nodes that start together seldom pick the same one of a hundred.
	var free []netip.Prefix
	slices.SortFunc(taken, netip.Prefix.Compare)
	for subnet := range pool.Free(taken) {
		if free = append(free, subnet); len(free) == 100 {
			break
		}
	}
	if len(free) == 0 {
		return netip.Prefix{}, fmt.Errorf("%w: all from %s are taken; remove the keys of nodes that are gone, or widen the network", cluster.ErrNoSubnet, pool)
	}
	return free[rand.N(len(free))], nil
}

// renew keeps a lease alive, or gets a new one. That rewrites no key, so no other node is woken.
func (r *Registry) renew(ctx context.Context, lease clientv3.LeaseID) error {
	if lease != clientv3.NoLease && lease == r.lease && time.Now().Before(r.renewAt) {
		return nil
	}
	var seconds int64
	if lease != clientv3.NoLease {
		if answer, err := r.client.KeepAliveOnce(ctx, lease); err == nil {
			seconds = answer.TTL
		} else if !errors.Is(err, rpctypes.ErrLeaseNotFound) {
			return fmt.Errorf("renew the subnet's lease in etcd: %w", err)
		}
	}
	if seconds <= 0 {
		answer, err := r.client.Grant(ctx, int64(r.options.Duration.Seconds()))
		if err != nil {
			return fmt.Errorf("get a lease from etcd: %w", err)
		}
		lease, seconds = answer.ID, answer.TTL
	}
	// Renewing early lets the subnet outlast a long outage.
	life := time.Duration(seconds) * time.Second
	pause := life / 4
	if life > r.options.Margin {
		pause = min(pause, life-r.options.Margin)
	}
	r.lease, r.renewAt = lease, time.Now().Add(pause)
	return nil
}

// write replaces the key own with self. own may be the zero entry. seen is the revision that its subnets were chosen at.
func (r *Registry) write(ctx context.Context, self cluster.Node, own entry, seen int64) error {
	// With IPv6, several keys can have one IPv4 subnet, and all start alike.
	key, alike := r.subnetsKey()+keyName(self.Subnets()...), r.subnetsKey()+keyName(self.Ends.V4.Subnet)
	pair := &mvccpb.KeyValue{Key: []byte(key), Value: []byte(encode(self)), Lease: int64(r.lease)}
	var conditions []clientv3.Cmp
	writes := []clientv3.Op{clientv3.OpPut(key, string(pair.Value), clientv3.WithLease(r.lease))}
	reads := []clientv3.Op{clientv3.OpGet(alike, clientv3.WithPrefix())}
	if own.Ends.V4.Subnet != self.Ends.V4.Subnet {
		conditions = append(conditions, clientv3.Compare(clientv3.CreateRevision(alike), "=", 0).WithPrefix())
	}
	// No key starts with an IPv6 subnet, so an IPv6 subnet is known to be free only if no node has joined since it was
	// chosen.
	if self.Ends.V6.Subnet.IsValid() && own.Ends.V6.Subnet != self.Ends.V6.Subnet {
		conditions = append(conditions, clientv3.Compare(clientv3.CreateRevision(r.subnetsKey()), "<", seen+1).WithPrefix())
	}
	if own.key != "" {
		conditions = append(conditions, clientv3.Compare(clientv3.ModRevision(own.key), "=", own.revision))
		reads = append(reads, clientv3.OpGet(own.key))
	}
	if own.key != "" && own.key != key {
		writes = append(writes, clientv3.OpDelete(own.key))
	}
	answer, err := r.client.Txn(ctx).If(conditions...).Then(writes...).Else(reads...).Commit()
	if err != nil {
		r.renewAt = time.Time{} // The lease may be what is wrong.
		return fmt.Errorf("write etcd's key %s: %w", key, err)
	}
	// The watch may be far behind, so what the transaction has shown is noted at once.
	r.note(&mvccpb.KeyValue{Key: []byte(own.key), ModRevision: answer.Header.Revision}, true)
	if answer.Succeeded {
		pair.ModRevision = answer.Header.Revision
		r.note(pair, false)
		return nil
	}
	for _, read := range answer.Responses {
		for _, found := range read.GetResponseRange().Kvs {
			r.note(found, false)
		}
	}
	return errRaced
}
