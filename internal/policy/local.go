package policy

import (
	"net/netip"
	"slices"
	"time"

	"github.com/cleatnet/cleat/internal/kernel"
	"github.com/cleatnet/cleat/internal/ledger"
)

// Local is an attachment on this node. It knows its addresses before the API does.
type Local struct {
	// Pod is zero for a container that is none.
	Pod       ledger.Pod
	Link      string
	Bridged   bool
	Addresses []netip.Addr
	Created   time.Time
}

type local struct {
	Local
	// pod outlasts its object, since a pod that was deleted by force runs on for a while.
	pod *Pod
}

// Attach adds an attachment, or replaces that of its tag.
func (c *Cluster) Attach(tag ledger.Tag, attachment Local) {
	l := &local{Local: attachment}
	if pod := c.pods[nameOf(l.Pod)]; pod.runs(l.Pod) {
		l.pod = pod
	} else if l.Pod.Namespace != "" {
		l.pod = &Pod{Pod: l.Pod, Node: c.node, Unknown: true}
	}
	c.Detach(tag)
	c.locals[tag] = l
	c.touch(l.Addresses)
	c.settle()
}

// Detach removes one.
func (c *Cluster) Detach(tag ledger.Tag) {
	if old := c.locals[tag]; old != nil {
		delete(c.locals, tag)
		c.touch(old.Addresses)
		c.settle()
	}
}

// Attached returns the attachments' addresses, by their tags.
func (c *Cluster) Attached() map[ledger.Tag][]netip.Addr {
	all := make(map[ledger.Tag][]netip.Addr, len(c.locals))
	for tag, l := range c.locals {
		all[tag] = l.Addresses
	}
	return all
}

func (c *Cluster) settle() {
	clear(c.attached)
	for _, l := range c.locals {
		for _, addr := range l.Addresses {
			if rival := c.attached[addr]; rival == nil || rival.Created.Before(l.Created) {
				c.attached[addr] = l
			}
		}
	}
}

// AddressesOf returns a pod's, which an attachment here may know before its status does.
func (c *Cluster) AddressesOf(pod *Pod) []netip.Addr {
	var newest *local
	for _, l := range c.locals {
		if l.pod == pod && (newest == nil || newest.Created.Before(l.Created)) {
			newest = l
		}
	}
	if newest != nil {
		return newest.Addresses
	}
	return pod.Addresses
}

// Sender names the pod behind a link of the host's, if there is one.
func (c *Cluster) Sender(link string) string {
	if l := c.byLink()[link]; l != nil && l.pod != nil {
		return l.pod.String()
	}
	return ""
}

// byLink has the newest for each. Calico's names are a pod's, so a dead sandbox's record may have a living one's link.
func (c *Cluster) byLink() map[string]*local {
	newest := make(map[string]*local, len(c.locals))
	for _, l := range c.locals {
		if rival := newest[l.Link]; rival == nil || rival.Created.Before(l.Created) {
			newest[l.Link] = l
		}
	}
	return newest
}

// Families returns those of the cluster's networks, and any other that a pod here has from a pool of its own.
func (c *Cluster) Families(networks []netip.Prefix) []kernel.Family {
	return slices.DeleteFunc(slices.Clone(kernel.Families), func(family kernel.Family) bool {
		for addr := range c.attached {
			if kernel.FamilyOf(addr) == family {
				return false
			}
		}
		return len(kernel.OfFamily(networks, family)) == 0
	})
}
