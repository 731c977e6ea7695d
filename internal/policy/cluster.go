package policy

import (
	"cmp"
	"maps"
	"net/netip"
	"reflect"
	"slices"
	"time"

	"github.com/cleatnet/cleat/internal/ledger"
)

// Pod is what policies depend on. It is never changed once a Cluster has it.
type Pod struct {
	ledger.Pod
	Labels Labels
	Node   string
	// Addresses is empty for one that has not started or has finished. NodeAddresses are its node's.
	Addresses, NodeAddresses []netip.Addr
	Ports                    []NamedPort
	// HostNetwork makes it count as its node.
	HostNetwork bool
	// Static says that its sandbox has another UID.
	Static      bool
	Terminating bool
	Created     time.Time
	// Unknown marks a sandbox whose pod the API does not have.
	Unknown bool
}

// NamedPort is a container's.
type NamedPort struct {
	Name     string
	Protocol ledger.Protocol
	Number   uint16
}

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

type podName struct{ namespace, name string }

func nameOf(pod ledger.Pod) podName { return podName{pod.Namespace, pod.Name} }

// holder is who has an address.
type holder struct {
	// pod is nil outside the cluster, and namespace while its labels are not known.
	pod       *Pod
	namespace Labels
	// here says that this node enforces its policies.
	here bool
}

// Cluster is all that the rules follow from. It is not safe for concurrent use.
type Cluster struct {
	node       string
	namespaces map[string]Labels
	pods       map[podName]*Pod
	// claims has the pods whose status names an address. There are several while one's end has not been heard of.
	claims map[netip.Addr][]*Pod
	// policies has each namespace's, in the order of their names.
	policies map[string][]*Policy
	locals   map[ledger.Tag]*local
	// attached has the newest local for each address.
	attached map[netip.Addr]*local

	// touched has the addresses whose holder may have changed since the last compilation.
	touched         map[netip.Addr]bool
	policiesTouched bool
}

// NewCluster returns an empty one, as a node sees it.
func NewCluster(node string) *Cluster {
	return &Cluster{
		node: node, namespaces: map[string]Labels{}, pods: map[podName]*Pod{}, claims: map[netip.Addr][]*Pod{}, policies: map[string][]*Policy{},
		locals: map[ledger.Tag]*local{}, attached: map[netip.Addr]*local{}, touched: map[netip.Addr]bool{},
	}
}

func (c *Cluster) touch(addresses []netip.Addr) {
	for _, addr := range addresses {
		c.touched[addr] = true
	}
}

// Changed reports whether there is anything to compile.
func (c *Cluster) Changed() bool { return len(c.touched) > 0 || c.policiesTouched }

// SetNamespace gives one its labels, or with nil removes it.
func (c *Cluster) SetNamespace(name string, labels Labels) {
	if old := c.namespaces[name]; maps.Equal(old, labels) && (old == nil) == (labels == nil) {
		return
	}
	if c.namespaces[name] = labels; labels == nil {
		delete(c.namespaces, name)
	}
	for key, pod := range c.pods {
		if key.namespace == name {
			c.touch(pod.Addresses)
		}
	}
	for _, l := range c.locals {
		if l.Pod.Namespace == name {
			c.touch(l.Addresses)
		}
	}
}

// SetNamespaces replaces them all.
func (c *Cluster) SetNamespaces(all map[string]Labels) {
	for name := range c.namespaces {
		c.SetNamespace(name, all[name])
	}
	for name, labels := range all {
		c.SetNamespace(name, labels)
	}
}

// SetPod adds one, or replaces that of its name.
func (c *Cluster) SetPod(pod *Pod) {
	if reflect.DeepEqual(c.pods[nameOf(pod.Pod)], pod) {
		return
	}
	c.RemovePod(pod.Pod)
	c.pods[nameOf(pod.Pod)] = pod
	for _, addr := range pod.Addresses {
		if !pod.HostNetwork {
			c.claims[addr], c.touched[addr] = append(c.claims[addr], pod), true
		}
	}
	if pod.Node != c.node {
		return
	}
	for _, l := range c.locals {
		if pod.runs(l.Pod) {
			l.pod = pod
			c.touch(l.Addresses)
		}
	}
}

// runs reports whether a sandbox is the pod's.
func (p *Pod) runs(sandbox ledger.Pod) bool {
	return p != nil && nameOf(p.Pod) == nameOf(sandbox) && (p.Static || sandbox.UID == "" || sandbox.UID == p.UID)
}

// RemovePod removes that of a name.
func (c *Cluster) RemovePod(name ledger.Pod) {
	old := c.pods[nameOf(name)]
	if old == nil {
		return
	}
	delete(c.pods, nameOf(name))
	c.touch(old.Addresses)
	for _, addr := range old.Addresses {
		if c.claims[addr] = slices.DeleteFunc(c.claims[addr], func(p *Pod) bool { return p == old }); len(c.claims[addr]) == 0 {
			delete(c.claims, addr)
		}
	}
}

// SetPods replaces them all.
func (c *Cluster) SetPods(all []*Pod) {
	gone := maps.Clone(c.pods)
	for _, pod := range all {
		delete(gone, nameOf(pod.Pod))
		c.SetPod(pod)
	}
	for _, pod := range gone {
		c.RemovePod(pod.Pod)
	}
}

// Pod returns that of a name, or nil.
func (c *Cluster) Pod(namespace, name string) *Pod { return c.pods[podName{namespace, name}] }

// Knows reports whether a sandbox's pod and namespace have been heard of.
func (c *Cluster) Knows(sandbox ledger.Pod) bool {
	pod := c.pods[nameOf(sandbox)]
	return pod.runs(sandbox) && pod.Node == c.node && c.namespaces[sandbox.Namespace] != nil
}

// Introduce adds a pod and its namespace, unless they have been heard of. A watch that has brought one will bring what follows too.
func (c *Cluster) Introduce(pod *Pod, namespace Labels) {
	if c.namespaces[pod.Namespace] == nil {
		c.SetNamespace(pod.Namespace, namespace)
	}
	if known := c.pods[nameOf(pod.Pod)]; known == nil || known.UID != pod.UID || known.Node != pod.Node {
		c.SetPod(pod)
	}
}

// Holds reports whether an attachment here has an address.
func (c *Cluster) Holds(addr netip.Addr) bool { return c.attached[addr] != nil }

// Claimed reports whether some pod's status has it.
func (c *Cluster) Claimed(addr netip.Addr) bool { return len(c.claims[addr]) > 0 }

// SetPolicy adds one, or replaces that of its name.
func (c *Cluster) SetPolicy(policy *Policy) {
	list := c.policies[policy.Namespace]
	at, found := slices.BinarySearchFunc(list, policy, func(a, b *Policy) int { return cmp.Compare(a.Name, b.Name) })
	switch {
	case !found:
		c.policies[policy.Namespace], c.policiesTouched = slices.Insert(list, at, policy), true
	case !reflect.DeepEqual(list[at], policy):
		list[at], c.policiesTouched = policy, true
	}
}

// RemovePolicy removes that of a name.
func (c *Cluster) RemovePolicy(namespace, name string) {
	c.policiesTouched = true
	if c.policies[namespace] = slices.DeleteFunc(c.policies[namespace], func(p *Policy) bool { return p.Name == name }); len(c.policies[namespace]) == 0 {
		delete(c.policies, namespace)
	}
}

// SetPolicies replaces them all.
func (c *Cluster) SetPolicies(all []*Policy) {
	c.policies, c.policiesTouched = map[string][]*Policy{}, true
	for _, policy := range all {
		c.SetPolicy(policy)
	}
}

// Policies counts them.
func (c *Cluster) Policies() (count int) {
	for _, list := range c.policies {
		count += len(list)
	}
	return count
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

// at says who has an address. An attachment here knows best. Of pods, it is the newest of those that are not ending.
func (c *Cluster) at(addr netip.Addr) (h holder) {
	if l := c.attached[addr]; l != nil {
		h = holder{pod: l.pod, here: true}
	} else if claims := c.claims[addr]; len(claims) > 0 {
		h.pod = slices.MaxFunc(claims, func(a, b *Pod) int {
			if a.Terminating != b.Terminating {
				return map[bool]int{true: -1, false: 1}[a.Terminating]
			}
			return cmp.Or(a.Created.Compare(b.Created), cmp.Compare(a.UID, b.UID))
		})
		h.here = h.pod.Node == c.node
	}
	if h.pod != nil {
		h.namespace = c.namespaces[h.pod.Namespace]
	}
	return h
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
