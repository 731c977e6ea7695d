package policy

import (
	"iter"
	"maps"
	"net/netip"
	"reflect"
	"slices"

	"github.com/cleatnet/cleat/internal/ledger"
)

// Pod is what policies depend on. It is never changed once a Cluster has it.
type Pod struct {
	ledger.Pod
	Labels Labels
	Node   string
	// ServiceAccount is empty unless some policy could ask for it.
	ServiceAccount string
	// Addresses is empty for one that has not started or has finished. NodeAddresses are its node's.
	Addresses, NodeAddresses []netip.Addr
	Ports                    []NamedPort
	HostPorts                []HostPort
	// Secondary has the addresses that its node has published for it, by secondary network.
	Secondary map[string][]netip.Addr
	// Finished says that it has succeeded or failed.
	Finished bool
	// HostNetwork makes it count as its node.
	HostNetwork bool
	// Static says that its sandbox has another UID.
	Static bool
	// Unknown marks a sandbox whose pod the API does not have.
	Unknown bool
}

// NamedPort is a container's port that has a name.
type NamedPort struct {
	Name     string
	Protocol ledger.Protocol
	Number   uint16
}

// HostPort leads from a port of the pod's node to one of its own.
type HostPort struct {
	// Address is zero for all of the node's addresses.
	Address        netip.Addr
	Protocol       ledger.Protocol
	Number, Target uint16
}

type podName struct{ namespace, name string }

func nameOf(pod ledger.Pod) podName { return podName{pod.Namespace, pod.Name} }

// Cluster is all that the rules follow from. It is not safe for concurrent use.
type Cluster struct {
	node       string
	namespaces map[string]Labels
	// accounts has the labels of the service accounts.
	accounts map[podName]Labels
	pods     podIndex
	sets     addressSets
	tiers    map[string]Tier
	// listedBy has the pods whose status names an address. There are several until the deletion of the earlier pod has been
	// seen.
	listedBy map[netip.Addr][]*Pod
	// networks has the ranges of the pod network, and subnets those of them that are this node's.
	networks, subnets []netip.Prefix
	// nodesAt has the nodes by their addresses, and assigned has all their podCIDRs as sorted ranges.
	nodes    map[string]*Node
	nodesAt  map[netip.Addr][]*Node
	assigned []netip.Prefix
	// policiesIn has the policies in order, by the one namespace whose pods they can select. The others are under "".
	policies   map[ID]*Policy
	policiesIn map[string][]*Policy
	locals     map[ledger.Tag]*local
	// attached has the newest local for each address.
	attached map[netip.Addr]*local

	// unrecorded has the links of the pods that other plugins attached.
	unrecorded []*local
	// selections caches which policies select a pod, since a namespace may have hundreds.
	selections map[selectionKey]Selection

	lookups   Lookups
	resolvers []Resolver

	hosts hostEndpoints

	secondary *secondary
	view      view
	// allowance is nil unless the cluster has proposed policies.
	allowance *Allowance

	changes Changes
}

// Changes is what has changed in a cluster.
type Changes struct {
	// Addresses has those whose holder may have changed.
	Addresses          map[netip.Addr]bool
	Policies, Networks bool
	// Sets says that some result of Members may have changed.
	Sets bool
	// Interfaces says that the rules of this node's interfaces on secondary networks may have changed.
	Interfaces bool
	// HostEndpoints says that this node's have changed, or the links or the nodes that their rules name.
	HostEndpoints bool
}

// NewCluster returns an empty cluster, as the named node sees it.
func NewCluster(node string) *Cluster {
	return &Cluster{
		node: node, namespaces: map[string]Labels{}, pods: newPodIndex(node),
		accounts: map[podName]Labels{}, sets: newAddressSets(),
		listedBy: map[netip.Addr][]*Pod{}, policies: map[ID]*Policy{}, policiesIn: map[string][]*Policy{},
		locals: map[ledger.Tag]*local{}, attached: map[netip.Addr]*local{},
		selections: map[selectionKey]Selection{}, changes: Changes{Addresses: map[netip.Addr]bool{}},
		secondary: &secondary{published: map[podName]*Pod{}},
	}
}

func (c *Cluster) touch(addresses []netip.Addr) {
	for _, addr := range addresses {
		c.changes.Addresses[addr] = true
	}
}

// Changed reports whether there is anything to compile.
func (c *Cluster) Changed() bool {
	return len(c.changes.Addresses) > 0 || c.changes.Policies || c.changes.Networks || c.changes.Sets || c.changes.Interfaces ||
		c.changes.HostEndpoints
}

// TakeChanges returns what has changed since it was last called.
func (c *Cluster) TakeChanges() Changes {
	changes := c.changes
	c.changes = Changes{Addresses: map[netip.Addr]bool{}}
	return changes
}

// Addresses returns those of all pods, attachments and nodes. An address can come more than once.
func (c *Cluster) Addresses() iter.Seq[netip.Addr] {
	return func(yield func(netip.Addr) bool) {
		for _, some := range []iter.Seq[netip.Addr]{maps.Keys(c.listedBy), maps.Keys(c.attached), maps.Keys(c.nodesAt)} {
			for addr := range some {
				if !yield(addr) {
					return
				}
			}
		}
	}
}

// Namespace returns a namespace's labels, or nil if they are not known.
func (c *Cluster) Namespace(name string) Labels { return c.namespaces[name] }

// SetNamespace sets a namespace's labels. With nil labels it removes the namespace.
func (c *Cluster) SetNamespace(name string, labels Labels) {
	if old := c.namespaces[name]; maps.Equal(old, labels) && (old == nil) == (labels == nil) {
		return
	}
	if c.namespaces[name] = labels; labels == nil {
		delete(c.namespaces, name)
	}
	c.touchSecondary()
	c.touchPods(name, func(*Pod) bool { return true })
	for id := range c.sets.ofService[""] {
		if id.Namespace == name {
			c.touchSets("")
		}
	}
}

// touchPods notes a change to what some pods of a namespace inherit.
func (c *Cluster) touchPods(namespace string, affected func(*Pod) bool) {
	clear(c.selections)
	for _, pod := range c.pods.inNamespace[namespace] {
		if affected(pod) {
			c.touch(pod.Addresses)
		}
	}
	for _, l := range c.locals {
		if l.pod != nil && l.Pod.Namespace == namespace && affected(l.pod) {
			c.touch(l.Addresses)
		}
	}
}

// SetServiceAccount sets a service account's labels. With nil labels it removes the account.
func (c *Cluster) SetServiceAccount(namespace, name string, labels Labels) {
	key := podName{namespace, name}
	if old := c.accounts[key]; maps.Equal(old, labels) && (old == nil) == (labels == nil) {
		return
	}
	if c.accounts[key] = labels; labels == nil {
		delete(c.accounts, key)
	}
	c.touchPods(namespace, func(pod *Pod) bool { return pod.ServiceAccount == name })
}

// HasServiceAccount reports whether the cluster has one.
func (c *Cluster) HasServiceAccount(namespace, name string) bool {
	return c.accounts[podName{namespace, name}] != nil
}

// SetServiceAccounts replaces all service accounts. Their IDs have no Kind.
func (c *Cluster) SetServiceAccounts(all map[ID]Labels) {
	for key := range c.accounts {
		c.SetServiceAccount(key.namespace, key.name, all[ID{Namespace: key.namespace, Name: key.name}])
	}
	for id, labels := range all {
		c.SetServiceAccount(id.Namespace, id.Name, labels)
	}
}

// SetNamespaces replaces all namespaces.
func (c *Cluster) SetNamespaces(all map[string]Labels) {
	for name := range c.namespaces {
		c.SetNamespace(name, all[name])
	}
	for name, labels := range all {
		c.SetNamespace(name, labels)
	}
}

// SetPod adds a pod, or replaces the pod of the same name.
func (c *Cluster) SetPod(pod *Pod) {
	if reflect.DeepEqual(c.pods.get(pod.Pod), pod) {
		return
	}
	c.RemovePod(pod.Pod)
	c.pods.add(pod)
	c.addSecondary(pod)
	for _, addr := range pod.Addresses {
		if !pod.HostNetwork {
			c.listedBy[addr], c.changes.Addresses[addr] = append(c.listedBy[addr], pod), true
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

// RemovePod removes the named pod.
func (c *Cluster) RemovePod(name ledger.Pod) {
	old := c.pods.get(name)
	if old == nil {
		return
	}
	c.pods.remove(old)
	c.removeSecondary(old)
	c.touch(old.Addresses)
	for _, addr := range old.Addresses {
		if c.listedBy[addr] = slices.DeleteFunc(c.listedBy[addr], func(p *Pod) bool { return p == old }); len(c.listedBy[addr]) == 0 {
			delete(c.listedBy, addr)
		}
	}
}

// SetPods replaces all pods.
func (c *Cluster) SetPods(all []*Pod) {
	kept := make(map[podName]bool, len(all))
	for _, pod := range all {
		kept[nameOf(pod.Pod)] = true
		c.SetPod(pod)
	}
	for pod := range c.pods.all {
		if !kept[nameOf(pod.Pod)] {
			c.RemovePod(pod.Pod)
		}
	}
}

// Pod returns the named pod, or nil.
func (c *Cluster) Pod(namespace, name string) *Pod { return c.pods.inNamespace[namespace][name] }

// RunsHere reports whether a pod is scheduled on this node, and has a network of its own.
func (c *Cluster) RunsHere(pod *Pod) bool { return pod.Node == c.node && !pod.HostNetwork }

// Knows reports whether a sandbox's pod and namespace are known.
func (c *Cluster) Knows(sandbox ledger.Pod) bool {
	pod := c.pods.get(sandbox)
	return pod.runs(sandbox) && pod.Node == c.node && c.namespaces[sandbox.Namespace] != nil
}

// Holds reports whether an attachment here has an address.
func (c *Cluster) Holds(addr netip.Addr) bool { return c.attached[addr] != nil }

// Claimed reports whether some pod's status lists an address.
func (c *Cluster) Claimed(addr netip.Addr) bool { return c.byStatus(addr).IsPod() }
