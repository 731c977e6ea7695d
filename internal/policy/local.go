package policy

import (
	"cmp"
	"maps"
	"net"
	"net/netip"
	"reflect"
	"slices"
	"time"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/ledger"
)

// Local is an attachment on this node. It knows its addresses before the API does.
type Local struct {
	// Pod is zero for a container that is not a pod.
	Pod       ledger.Pod
	Link      string
	Bridged   bool
	Addresses []netip.Addr
	// MACs has the address that a bridged pod was given, and any that a later plugin gave it.
	MACs    []net.HardwareAddr
	Created time.Time
}

type local struct {
	Local
	// pod outlasts its object, since a pod that was deleted by force runs on for a while.
	pod *Pod
}

// Attach adds an attachment, or replaces the one with the same tag.
func (c *Cluster) Attach(tag ledger.Tag, attachment Local) {
	l := &local{Local: attachment}
	if pod := c.pods.get(l.Pod); pod.runs(l.Pod) {
		l.pod = pod
	} else if l.Pod.Namespace != "" {
		l.pod = &Pod{Pod: l.Pod, Node: c.node, Unknown: true}
	}
	c.Detach(tag)
	c.locals[tag] = l
	c.touch(l.Addresses)
	c.indexAttachments()
}

// Detach removes an attachment.
func (c *Cluster) Detach(tag ledger.Tag) {
	if old := c.locals[tag]; old != nil {
		delete(c.locals, tag)
		c.touch(old.Addresses)
		c.indexAttachments()
	}
}

// Attached returns the attachments by their tags.
func (c *Cluster) Attached() map[ledger.Tag]Local {
	all := make(map[ledger.Tag]Local, len(c.locals))
	for tag, l := range c.locals {
		all[tag] = l.Local
	}
	return all
}

func (c *Cluster) indexAttachments() {
	clear(c.attached)
	for _, l := range c.locals {
		for _, addr := range l.Addresses {
			if existing := c.attached[addr]; existing == nil || existing.Created.Before(l.Created) {
				c.attached[addr] = l
			}
		}
	}
}

// AddressesOf returns a pod's addresses. An attachment on this node may have them before the pod's status does.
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

// SetUnrecorded replaces the links of the pods that other plugins attached. Their sources
// are checked like any other pod's, and their addresses have the rights that the pods' statuses give them.
func (c *Cluster) SetUnrecorded(links []Local) {
	if slices.EqualFunc(c.unrecorded, links, func(old *local, now Local) bool { return reflect.DeepEqual(old.Local, now) }) {
		return
	}
	for _, old := range c.unrecorded {
		c.touch(old.Addresses)
	}
	c.unrecorded = nil
	for _, l := range links {
		c.unrecorded = append(c.unrecorded, &local{Local: l})
		c.touch(l.Addresses)
	}
}

// IsUnrecorded reports whether a link is one of those.
func (c *Cluster) IsUnrecorded(link string) bool {
	return slices.ContainsFunc(c.unrecorded, func(l *local) bool { return l.Link == link })
}

// PodsWithoutAddress returns this node's pods whose status has yet to list an address.
func (c *Cluster) PodsWithoutAddress() (all []*Pod) {
	for _, pod := range c.pods.here {
		if len(pod.Addresses) == 0 && !pod.Finished && !pod.HostNetwork {
			all = append(all, pod)
		}
	}
	return all
}

// Sender names the pod behind a link of the host's, if there is one.
func (c *Cluster) Sender(link string) string {
	l := c.links()[link]
	if l == nil {
		return ""
	} else if l.pod != nil {
		return l.pod.String()
	}
	for _, addr := range c.sourcesOf(l) {
		return c.End(addr).Pod
	}
	return ""
}

// links returns the newest attachment for each link name. Calico names a link after its pod, so the record of a dead sandbox
// may name the link of a living one.
func (c *Cluster) links() map[string]*local {
	newest := make(map[string]*local, len(c.locals))
	for _, l := range c.locals {
		if existing := newest[l.Link]; existing == nil || existing.Created.Before(l.Created) {
			newest[l.Link] = l
		}
	}
	for _, l := range c.unrecorded {
		newest[l.Link] = cmp.Or(newest[l.Link], l)
	}
	return newest
}

// sourcesOf returns those of a link's addresses that have not passed to another attachment.
func (c *Cluster) sourcesOf(l *local) []netip.Addr {
	return slices.DeleteFunc(slices.Clone(l.Addresses), func(addr netip.Addr) bool { return cmp.Or(c.attached[addr], l) != l })
}

// Link is a pod's link on this node, and what may pass it.
type Link struct {
	Name    string
	Bridged bool
	// Sources and MACs are the pod's addresses that no other pod has taken.
	Sources []netip.Addr
	MACs    []net.HardwareAddr
	// Restricted says that the pod's ingress policies can deny a connection.
	Restricted bool
}

// Links returns the links of this node's pods.
func (c *Cluster) Links() []Link {
	links := c.links()
	owners, all := macOwners(links), make([]Link, 0, len(links))
	for _, l := range links {
		link := Link{Name: l.Link, Bridged: l.Bridged, Sources: c.sourcesOf(l)}
		link.MACs = slices.DeleteFunc(slices.Clone(l.MACs), func(mac net.HardwareAddr) bool { return owners[string(mac)] != l })
		restricts := func(s Selection) bool { return s.Enforced().CanDeny(Ingress) }
		link.Restricted = l.pod != nil && restricts(c.selectionOf(c.candidate(l.pod), Ingress)) ||
			slices.ContainsFunc(link.Sources, func(addr netip.Addr) bool { return restricts(c.Selection(c.At(addr), Ingress)) })
		all = append(all, link)
	}
	return all
}

// LocalAddresses returns the addresses of this node's attachments.
func (c *Cluster) LocalAddresses() []netip.Addr { return slices.Collect(maps.Keys(c.attached)) }

// macOwners gives each MAC address to the first pod that had it, and there to the pod's newest sandbox.
func macOwners(links map[string]*local) map[string]*local {
	owners := make(map[string]*local, len(links))
	for _, l := range slices.SortedFunc(maps.Values(links),
		func(a, b *local) int { return cmp.Or(a.Created.Compare(b.Created), cmp.Compare(a.Link, b.Link)) }) {
		for _, mac := range l.MACs {
			if first := owners[string(mac)]; first == nil || first.samePod(l.Local) {
				owners[string(mac)] = l
			}
		}
	}
	return owners
}

func (l Local) samePod(other Local) bool {
	return l.Pod.Name != "" && nameOf(l.Pod) == nameOf(other.Pod)
}

// MACTaken returns another pod's link that has a MAC address which an attachment wants, if there is one.
func (c *Cluster) MACTaken(wanted Local) (link string, mac net.HardwareAddr) {
	owners := macOwners(c.links())
	for _, mac := range wanted.MACs {
		if owner := owners[string(mac)]; owner != nil && owner.Link != wanted.Link && !owner.samePod(wanted) {
			return owner.Link, mac
		}
	}
	return "", nil
}

// Families returns the address families of the cluster's networks, and any other family that a pod here has from a pool of
// its own. A host endpoint has both.
func (c *Cluster) Families(networks []netip.Prefix) []kernel.Family {
	return slices.DeleteFunc(slices.Clone(kernel.Families), func(family kernel.Family) bool {
		for addr := range c.attached {
			if kernel.FamilyOf(addr) == family {
				return false
			}
		}
		return len(kernel.OfFamily(networks, family)) == 0 && !c.HasHostEndpoints()
	})
}
