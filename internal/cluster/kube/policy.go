package kube

import (
	"context"
	"net/netip"
	"slices"
	"sync"
	"time"
	"unique"

	"github.com/cleatnet/cleat/internal/ledger"
	"github.com/cleatnet/cleat/internal/policy"
)

const networking = "apis/networking.k8s.io/v1"

type containerObject struct {
	RestartPolicy string
	Ports         []struct {
		Name, Protocol string
		ContainerPort  uint16
	}
}

type policyPod struct {
	Metadata struct {
		Meta
		Labels      policy.Labels
		Annotations struct {
			Mirror string `json:"kubernetes.io/config.mirror"`
		}
		CreationTimestamp time.Time
		DeletionTimestamp string
	}
	Spec struct {
		NodeName                   string
		HostNetwork                bool
		Containers, InitContainers []containerObject
	}
	Status struct {
		Phase, PodIP, HostIP string
		PodIPs, HostIPs      []struct{ IP string }
	}
}

func (p policyPod) Identity() Meta { return p.Metadata.Meta }

func addresses(first string, all []struct{ IP string }) (parsed []netip.Addr) {
	for _, one := range append([]struct{ IP string }{{first}}, all...) {
		if addr, err := netip.ParseAddr(one.IP); err == nil && !slices.Contains(parsed, addr.Unmap()) {
			parsed = append(parsed, addr.Unmap())
		}
	}
	return parsed
}

// shared returns one copy of a text that thousands of pods have.
func shared(text string) string { return unique.Make(text).Value() }

func (p policyPod) model() *policy.Pod {
	meta := p.Metadata
	pod := &policy.Pod{
		Pod: ledger.Pod{Namespace: shared(meta.Namespace), Name: meta.Name, UID: meta.UID}, Labels: meta.Labels, Node: shared(p.Spec.NodeName),
		NodeAddresses: addresses(p.Status.HostIP, p.Status.HostIPs), HostNetwork: p.Spec.HostNetwork,
		Static: meta.Annotations.Mirror != "", Terminating: meta.DeletionTimestamp != "", Created: meta.CreationTimestamp,
	}
	// A pod that has finished keeps its address in its status, although another may have it by now.
	if p.Status.Phase != "Succeeded" && p.Status.Phase != "Failed" {
		pod.Addresses = addresses(p.Status.PodIP, p.Status.PodIPs)
	}
	sidecars := slices.DeleteFunc(p.Spec.InitContainers, func(c containerObject) bool { return c.RestartPolicy != "Always" })
	for _, container := range append(p.Spec.Containers, sidecars...) {
		for _, port := range container.Ports {
			if port.Name != "" {
				pod.Ports = append(pod.Ports, policy.NamedPort{Name: port.Name, Protocol: policy.ProtocolNamed(port.Protocol), Number: port.ContainerPort})
			}
		}
	}
	return pod
}

type namespaceObject struct {
	Metadata struct {
		Meta
		Labels policy.Labels
	}
}

func (n namespaceObject) Identity() Meta { return n.Metadata.Meta }

func (n namespaceObject) model() policy.Labels {
	if n.Metadata.Labels == nil {
		return policy.Labels{}
	}
	return n.Metadata.Labels
}

type policyObject struct {
	Metadata struct {
		Meta
		Generation int64
	}
	Spec policy.Spec
}

func (p policyObject) Identity() Meta { return p.Metadata.Meta }

func (p policyObject) model() *policy.Policy {
	return &policy.Policy{Namespace: p.Metadata.Namespace, Name: p.Metadata.Name, Spec: p.Spec}
}

// PolicyFeed keeps a policy.Cluster in line with the API.
type PolicyFeed struct {
	Client *Client
	// Update must run a change to the cluster under the lock that guards that. It guards the fields below too.
	Update func(change func(*policy.Cluster))

	listed map[string]bool
	// generations has each policy's, by UID, and deletions counts those that have gone.
	generations map[string]int64
	deletions   int
}

// Listed reports, under that lock, whether the cluster has all three kinds.
func (f *PolicyFeed) Listed() bool { return len(f.listed) == 3 }

func (f *PolicyFeed) replace(kind string, change func(*policy.Cluster)) {
	f.Update(func(c *policy.Cluster) {
		if change(c); f.listed == nil {
			f.listed = map[string]bool{}
		}
		f.listed[kind] = true
	})
}

func models[T interface{ model() M }, M any](objects []T) []M {
	all := make([]M, len(objects))
	for i, object := range objects {
		all[i] = object.model()
	}
	return all
}

// Follow feeds until ctx ends.
func (f *PolicyFeed) Follow(ctx context.Context) {
	var feeds sync.WaitGroup
	defer feeds.Wait()
	feeds.Go(func() { f.pods().Follow(ctx, f.Client) })
	feeds.Go(func() { f.namespaces().Follow(ctx, f.Client) })
	feeds.Go(func() { f.policies().Follow(ctx, f.Client) })
}

func (f *PolicyFeed) pods() Feed[policyPod] {
	return Feed[policyPod]{
		Path: "/api/v1/pods",
		Replace: func(objects []policyPod) {
			pods := models(objects)
			f.replace("pods", func(c *policy.Cluster) { c.SetPods(pods) })
		},
		Change: func(object policyPod, deleted bool) {
			pod := object.model()
			f.Update(func(c *policy.Cluster) {
				if deleted {
					c.RemovePod(pod.Pod)
				} else {
					c.SetPod(pod)
				}
			})
		},
	}
}

func (f *PolicyFeed) namespaces() Feed[namespaceObject] {
	return Feed[namespaceObject]{
		Path: "/api/v1/namespaces",
		Replace: func(objects []namespaceObject) {
			all := map[string]policy.Labels{}
			for _, object := range objects {
				all[object.Metadata.Name] = object.model()
			}
			f.replace("namespaces", func(c *policy.Cluster) { c.SetNamespaces(all) })
		},
		Change: func(object namespaceObject, deleted bool) {
			labels := object.model()
			if deleted {
				labels = nil
			}
			f.Update(func(c *policy.Cluster) { c.SetNamespace(object.Metadata.Name, labels) })
		},
	}
}

func (f *PolicyFeed) policies() Feed[policyObject] {
	return Feed[policyObject]{
		Path: Path(networking, "", "networkpolicies", ""),
		Replace: func(objects []policyObject) {
			f.replace("policies", func(c *policy.Cluster) {
				c.SetPolicies(models(objects))
				f.generations = map[string]int64{}
				for _, object := range objects {
					f.generations[object.Metadata.UID] = object.Metadata.Generation
				}
			})
		},
		Change: func(object policyObject, deleted bool) {
			f.Update(func(c *policy.Cluster) {
				if !deleted {
					f.setPolicy(c, object)
					return
				}
				c.RemovePolicy(object.Metadata.Namespace, object.Metadata.Name)
				delete(f.generations, object.Metadata.UID)
				f.deletions++
			})
		},
	}
}

// setPolicy never goes back to an older generation, whichever way that has come.
func (f *PolicyFeed) setPolicy(c *policy.Cluster, object policyObject) {
	if meta := object.Metadata; meta.Generation >= f.generations[meta.UID] {
		f.generations[meta.UID] = meta.Generation
		c.SetPolicy(object.model())
	}
}

// CatchUp reads what a sandbox's rules depend on, for when the watches have not brought its pod.
// They are behind then, and may not have brought the policy that was made for it either.
func (f *PolicyFeed) CatchUp(ctx context.Context, sandbox ledger.Pod) error {
	for again := true; again; {
		var pod policyPod
		var namespace namespaceObject
		var policies struct{ Items []policyObject }
		var deletions int
		f.Update(func(*policy.Cluster) { deletions = f.deletions })
		if err := f.Client.Get(ctx, Path("api/v1", sandbox.Namespace, "pods", sandbox.Name), &pod); err != nil {
			return err
		} else if err := f.Client.Get(ctx, Path("api/v1", "", "namespaces", sandbox.Namespace), &namespace); err != nil {
			return err
		} else if err := f.Client.Get(ctx, Path(networking, sandbox.Namespace, "networkpolicies", ""), &policies); err != nil {
			return err
		}
		f.Update(func(c *policy.Cluster) {
			// A policy whose deletion the watch has brought meanwhile would be back for good.
			if again = deletions != f.deletions; again {
				return
			}
			for _, object := range policies.Items {
				f.setPolicy(c, object)
			}
			c.Introduce(pod.model(), namespace.model())
		})
	}
	return nil
}
