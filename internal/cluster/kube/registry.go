package kube

import (
	"context"
	"fmt"
	"maps"
	"net/netip"
	"reflect"
	"sync"
	"time"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cluster"
)

const nodesPath = "/api/v1/nodes"

// Registry is the cluster.Registry that Node objects make.
type Registry struct {
	// Deleted, if set, is called when a node may have been deleted.
	Deleted func()
	// Noted, if set, is given the annotations of each node that is listed, changed or deleted.
	Noted func(name string, annotations map[string]string, deleted bool)

	client      *Client
	name        string
	config      cluster.Config
	annotations annotations
	redescribed []func()

	mu sync.Mutex
	// members is nil until the nodes are listed. own is nil while the local node has no object.
	members map[string]member
	own     *nodeObject
	damage  cluster.Damage
	// descriptions is kept only after OnRedescribed, since a large cluster's labels take megabytes.
	descriptions map[string]*Description
}

// NewRegistry returns the registry for the node of this name. It sends nothing.
func NewRegistry(client *Client, name, annotationPrefix string, config cluster.Config) (*Registry, error) {
	prefix, err := parsePrefix(annotationPrefix)
	return &Registry{client: client, name: name, config: config, annotations: prefix}, err
}

// NodeOf returns the name of the node that a pod runs on.
func (c *Client) NodeOf(ctx context.Context, namespace, name string) (string, error) {
	var pod struct{ Spec struct{ NodeName string } }
	if err := c.Get(ctx, Path("api/v1", namespace, "pods", name), &pod); err != nil {
		return "", fmt.Errorf("find the node of pod %s/%s (NODE_NAME would say it): %w", namespace, name, err)
	}
	return pod.Spec.NodeName, nil
}

// Config implements cluster.Registry.
func (r *Registry) Config(context.Context) (cluster.Config, error) { return r.config, nil }

// Close implements cluster.Registry.
func (*Registry) Close() {}

// Follow implements cluster.Registry.
func (r *Registry) Follow(ctx context.Context, changed func()) {
	Feed[nodeObject]{
		Path: nodesPath,
		Replace: func(nodes []nodeObject, _ string) {
			r.mu.Lock()
			defer r.mu.Unlock()
			before := r.members
			r.members, r.own = make(map[string]member, len(nodes)), nil
			r.descriptions = map[string]*Description{}
			for _, node := range nodes {
				r.note(node, false)
				r.describe(node, false)
			}
			// A list cannot tell a node that was deleted from one that a restored server never had.
			for name, m := range before {
				if m.joined && !r.members[name].joined {
					r.damage.Note(time.Now())
				}
			}
			r.noteDeletion()
			r.notifyRedescribed()
			changed()
		},
		Change: func(node nodeObject, deleted bool) {
			r.mu.Lock()
			defer r.mu.Unlock()
			if r.note(node, deleted) {
				changed()
			}
			if r.describe(node, deleted) {
				r.notifyRedescribed()
			}
			if deleted {
				r.noteDeletion()
			}
		},
	}.Follow(ctx, r.client)
}

func (r *Registry) noteDeletion() {
	if r.Deleted != nil {
		r.Deleted()
	}
}

// OnRedescribed registers a function that is called when Descriptions may have changed, first when the nodes are listed.
// It must be registered before Follow, and must neither block nor call the registry.
func (r *Registry) OnRedescribed(notify func()) { r.redescribed = append(r.redescribed, notify) }

func (r *Registry) notifyRedescribed() {
	for _, notify := range r.redescribed {
		notify()
	}
}

// describe records a node's description, and reports whether that has changed.
func (r *Registry) describe(node nodeObject, deleted bool) bool {
	if len(r.redescribed) == 0 {
		return false
	} else if deleted {
		delete(r.descriptions, node.Metadata.Name)
		return true
	}
	now := node.description()
	if reflect.DeepEqual(now, r.descriptions[node.Metadata.Name]) {
		return false
	}
	r.descriptions[node.Metadata.Name] = now
	return true
}

// Descriptions returns those of all nodes, by name, or nil until they are listed. It needs OnRedescribed.
func (r *Registry) Descriptions() map[string]*Description {
	r.mu.Lock()
	defer r.mu.Unlock()
	return maps.Clone(r.descriptions)
}

// PodCIDRs returns the subnets of every node, also of one that has not joined.
func (r *Registry) PodCIDRs() map[string]kernel.PerFamily[netip.Prefix] {
	r.mu.Lock()
	defer r.mu.Unlock()
	all := make(map[string]kernel.PerFamily[netip.Prefix], len(r.members))
	for name, m := range r.members {
		all[name] = m.podCIDRs
	}
	return all
}

// AmongFirst reports whether the local node is among the first count living nodes, in the order of their names.
// It leaves out those that show less sign of running an agent than the local node does.
func (r *Registry) AmongFirst(count int) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	self := r.members[r.name]
	for name, m := range r.members {
		if name < r.name && !m.unresponsive && !m.windows && (m.joined || !self.joined) && (m.hasAgent || !self.hasAgent) {
			count--
		}
	}
	return r.own != nil && count > 0
}

// note records a changed or deleted node, and reports whether the change may matter.
func (r *Registry) note(node nodeObject, deleted bool) bool {
	name, now := node.Metadata.Name, r.annotations.member(node)
	if r.Noted != nil {
		r.Noted(name, node.Metadata.Annotations, deleted)
	}
	before := r.members[name]
	if r.members[name] = now; deleted {
		delete(r.members, name)
	}
	if name == r.name {
		if r.own = new(node); deleted {
			r.own = nil
			r.damage.Note(time.Now())
		}
	}
	return name == r.name || (now.joined || before.joined) && (deleted || now != before)
}

func (r *Registry) ownNode() (nodeObject, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.members == nil {
		return nodeObject{}, cluster.ErrNotListed
	} else if r.own == nil {
		return nodeObject{}, fmt.Errorf("%w: the cluster has no node %q; check NODE_NAME, or wait for the kubelet to register it",
			cluster.ErrNoSubnet, r.name)
	}
	return *r.own, nil
}

// Profile implements cluster.Registry.
func (r *Registry) Profile(netip.Addr) (cluster.Profile, error) {
	own, err := r.ownNode()
	if err != nil {
		return cluster.Profile{}, err
	}
	profile, err := r.annotations.profile(own)
	if err != nil {
		return profile, err
	}
	const assign = "run kube-controller-manager with --allocate-node-cidrs and --cluster-cidr"
	if profile.Subnets == (kernel.PerFamily[netip.Prefix]{}) {
		return profile, fmt.Errorf("%w: node %s has no podCIDR; %s", cluster.ErrNoSubnet, r.name, assign)
	}
	for _, network := range r.config.Networks {
		family := kernel.FamilyOf(network.Addr())
		if key, subnet := kernel.Pick(family, "Network", "IPv6Network"), *profile.Subnets.Of(family); !subnet.IsValid() {
			return profile, cluster.Errorf(key, "node %s has no %s podCIDR; turn that family off, or %s", r.name, family, assign)
		} else if !kernel.Covers(r.config.Networks, subnet) {
			return profile, cluster.Errorf(key,
				"%s does not hold %s, the podCIDR of node %s; set it to the cluster's --cluster-cidr", network, subnet, r.name)
		}
	}
	return profile, nil
}

// Kubelet returns a Profile with only what the local node's kubelet has registered, for a network that needs no podCIDR.
func (r *Registry) Kubelet() (cluster.Profile, error) {
	own, err := r.ownNode()
	return own.kubelet(), err
}

// Nodes implements cluster.Registry.
func (r *Registry) Nodes() []cluster.Node {
	r.mu.Lock()
	defer r.mu.Unlock()
	nodes := make([]cluster.Node, 0, len(r.members))
	for _, m := range r.members {
		if m.joined {
			nodes = append(nodes, m.Node)
		}
	}
	return nodes
}

// Damage implements cluster.Registry.
func (r *Registry) Damage() cluster.Damage {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.members != nil && (r.own == nil || r.own.subnets() == kernel.PerFamily[netip.Prefix]{}) {
		r.damage.Note(time.Now())
	}
	return r.damage
}

// Join implements cluster.Registry.
func (r *Registry) Join(ctx context.Context, advert cluster.Advert) (cluster.Node, time.Duration, error) {
	own, err := r.ownNode()
	if err != nil {
		return cluster.Node{}, 0, err
	}
	self, subnets := advert.Node, own.subnets()
	self.Name = r.name
	for _, family := range kernel.Families {
		if end := self.Ends.Of(family); end.Address.IsValid() {
			if end.Subnet = *subnets.Of(family); !end.Subnet.IsValid() {
				return self, 0, fmt.Errorf("%w: node %s has no %s podCIDR", cluster.ErrNoSubnet, r.name, family)
			}
		}
	}
	if published := r.annotations.member(own); published.joined && published.Node == self {
		return self, 0, nil
	} else if err := r.refuseDuplicate(self); err != nil && advert.Guessed {
		return self, 0, err
	}
	return self, 0, r.Publish(ctx, r.annotations.of(self))
}

// Publish sets annotations of the local node, and removes those that are nil.
func (r *Registry) Publish(ctx context.Context, values map[string]*string) error {
	change := map[string]map[string]map[string]*string{"metadata": {"annotations": values}}
	if err := r.client.Patch(ctx, nodesPath+"/"+r.name+"/status", change, nil); err != nil {
		return fmt.Errorf("publish node %s: %w", r.name, err)
	}
	return nil
}

// refuseDuplicate fails if another node has published one of this node's addresses. It ignores unresponsive nodes, since one
// may be this machine under an earlier name.
func (r *Registry) refuseDuplicate(self cluster.Node) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, other := range r.members {
		for _, family := range kernel.Families {
			if addr := self.Ends.Of(family).Address; addr.IsValid() &&
				other.Ends.Of(family).Address == addr && other.Name != r.name && !other.unresponsive {
				return fmt.Errorf("node %s has published %s already; name the link between the nodes with --iface, or give the kubelet --node-ip", other.Name, addr)
			}
		}
	}
	return nil
}

// MarkReady implements cluster.Registry.
func (r *Registry) MarkReady(ctx context.Context) error {
	if own, err := r.ownNode(); err != nil || own.condition("NetworkUnavailable") == "False" {
		return err
	}
	return r.MarkReadyAs(ctx, "FlannelIsUp")
}

// MarkReadyAs is MarkReady with the reason that the replaced daemon gives, by which tools wait for the network.
// It also replaces a condition that the daemon has left behind, since AmongFirst may have no other sign of this agent.
func (r *Registry) MarkReadyAs(ctx context.Context, reason string) error {
	own, err := r.ownNode()
	if err != nil || own.hasAgent() {
		return err
	}
	now := time.Now().UTC().Format(time.RFC3339)
	change := map[string]map[string][]map[string]string{"status": {"conditions": {{
		"type": "NetworkUnavailable", "status": "False", "reason": reason, "message": agentMessage,
		"lastHeartbeatTime": now, "lastTransitionTime": now,
	}}}}
	if err := r.client.Patch(ctx, nodesPath+"/"+r.name+"/status", change, nil); err != nil {
		return fmt.Errorf("set the condition NetworkUnavailable of node %s: %w", r.name, err)
	}
	return nil
}
