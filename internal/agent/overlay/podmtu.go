package overlay

import (
	"slices"
	"time"

	"github.com/cleatnet/cleat/internal/engine/attach"
	"github.com/cleatnet/cleat/internal/host/link"
	"github.com/cleatnet/cleat/internal/ledger"
)

// While the back end changes, pods' links have the largest MTU of the node's back ends, and pods send no more than the smallest.
// So every pod takes what a pod of any node sends, whichever back end it came by. When a node ends its change, all other nodes
// have limited their pods in this way, and so its own can get the new MTU.

// resizeLinger is how long pods are still looked at after a change, since an ADD may have read the former MTU just before it ended.
const resizeLinger = time.Minute

// sendMTU returns the largest packet that all of the node's tunnels take.
func (n *network) sendMTU() int {
	least := n.tunnel.MTU()
	for _, former := range n.tunnel.Former {
		least = min(least, former.MTU())
	}
	return least
}

// notePodMTUs adds to the values that tell the pods which follow the overlay from those which have an MTU of their own.
func (c *change) notePodMTUs(mtus ...int) {
	all := slices.DeleteFunc(slices.Concat(c.podMTUs, mtus), func(mtu int) bool { return mtu == 0 })
	slices.Sort(all)
	c.podMTUs = slices.Compact(all)
}

// requestResize gives the job pod-mtu what the node needs now, and reports whether the running pods have that.
func (n *network) requestResize(node *ledger.Node) (done bool) {
	c := &n.change
	if len(c.podMTUs) == 0 {
		return true
	}
	c.notePodMTUs(node.MTU, n.sendMTU())
	want, changing := &link.Resize{Link: node.MTU, Send: node.MTU, Known: c.podMTUs}, len(n.tunnel.Former) > 0
	if changing {
		want.Send = n.sendMTU()
	}
	due := n.resizeDue.Load()
	switch {
	case due == nil || due.Link != want.Link || due.Send != want.Send:
		n.resizeDue.Store(want)
		n.podMTUs.Wake()
		return false
	case n.resized.Load() != due:
		return false
	case changing:
	case c.endedAt.IsZero():
		c.endedAt = time.Now()
	case time.Since(c.endedAt) > resizeLinger && n.podMTUs.Err() == nil:
		c.podMTUs = nil
		n.resizeDue.Store(nil)
		n.recordBackends()
	}
	return true
}

// resizePods is a round of the job pod-mtu. A pod that cannot be changed is reported and tried again, but holds up no change:
// its owner could otherwise keep the whole cluster from being encrypted.
func (n *network) resizePods(engine *attach.Engine) error {
	due, node := n.resizeDue.Load(), n.agent.Snapshot().Wanted
	if due == nil || node == nil {
		return nil
	}
	busy, err := engine.ResizePods(slices.Concat(node.Subnets, node.Former), *due)
	if busy {
		time.AfterFunc(50*time.Millisecond, n.podMTUs.Wake)
	} else if n.resized.Swap(due) != due {
		n.routes.Wake()
	}
	return err
}
