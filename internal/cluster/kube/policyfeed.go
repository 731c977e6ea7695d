package kube

import (
	"cmp"
	"context"
	"maps"
	"strconv"
	"sync"
	"time"

	"github.com/cleatnet/cleat/internal/ledger"
	"github.com/cleatnet/cleat/internal/policy"
)

// PolicyFeed keeps a policy.Cluster in line with the API.
type PolicyFeed struct {
	Client *Client
	// Update must run a change to the cluster under the lock that guards that. It guards the fields below too.
	Update func(change func(*policy.Cluster))

	pods, namespaces, policies progress
	// listingPolicies says that a list of them is on its way, which may be older than a direct read and would undo it.
	listingPolicies bool
}

// progress is how far one kind's watch has come, and where direct reads have overtaken it. Neither undoes what the other has brought.
type progress struct {
	// lists counts the times that the whole collection was read.
	lists int
	seen  uint64
	// ahead has the versions that were read directly: of a pod, of a namespace, or of all a namespace's policies.
	ahead map[string]uint64
}

// versionOf is zero where a server's versions are not numbers, and then only the watch counts.
func versionOf(meta Meta) uint64 {
	version, _ := strconv.ParseUint(meta.ResourceVersion, 10, 64)
	return version
}

// heeds reports whether an event is newer than what was read.
func (p *progress) heeds(key string, meta Meta) bool {
	p.seen = versionOf(meta)
	read, overtaken := p.ahead[key]
	maps.DeleteFunc(p.ahead, func(_ string, version uint64) bool { return version <= p.seen })
	return !overtaken || p.seen > read
}

// overtakes reports whether what was read is newer than the events and the other reads.
func (p *progress) overtakes(key string, meta Meta) bool {
	newer := versionOf(meta) > max(p.seen, p.ahead[key])
	if newer {
		p.ahead[key] = versionOf(meta)
	}
	return newer
}

// Listed reports, under that lock, whether the cluster has all three kinds.
func (f *PolicyFeed) Listed() bool {
	return min(f.pods.lists, f.namespaces.lists, f.policies.lists) > 0
}

func (f *PolicyFeed) lists() int { return f.pods.lists + f.namespaces.lists + f.policies.lists }

func podKey(meta Meta) string       { return meta.Namespace + "/" + meta.Name }
func namespaceKey(meta Meta) string { return meta.Name }
func policyKey(meta Meta) string    { return meta.Namespace }

// tracked makes a kind's feed, whose two functions run under the lock.
func tracked[T Object](f *PolicyFeed, path string, p *progress, key func(Meta) string, replace func(*policy.Cluster, []T), change func(c *policy.Cluster, object T, deleted bool)) Feed[T] {
	return Feed[T]{
		Path: path,
		Replace: func(objects []T) {
			f.Update(func(c *policy.Cluster) {
				*p = progress{lists: p.lists + 1, ahead: map[string]uint64{}}
				for _, object := range objects {
					p.seen = max(p.seen, versionOf(object.Identity()))
				}
				replace(c, objects)
			})
		},
		Change: func(object T, deleted bool) {
			f.Update(func(c *policy.Cluster) {
				if meta := object.Identity(); p.heeds(key(meta), meta) {
					change(c, object, deleted)
				}
			})
		},
	}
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
	feeds.Go(func() { f.podFeed().Follow(ctx, f.Client) })
	feeds.Go(func() { f.namespaceFeed().Follow(ctx, f.Client) })
	feeds.Go(func() { f.policyFeed().Follow(ctx, f.Client) })
}

func (f *PolicyFeed) podFeed() Feed[policyPod] {
	return tracked(f, "/api/v1/pods", &f.pods, podKey,
		func(c *policy.Cluster, objects []policyPod) { c.SetPods(models(objects)) },
		func(c *policy.Cluster, object policyPod, deleted bool) {
			if pod := object.model(); deleted {
				c.RemovePod(pod.Pod)
			} else {
				c.SetPod(pod)
			}
		})
}

func (f *PolicyFeed) namespaceFeed() Feed[namespaceObject] {
	return tracked(f, "/api/v1/namespaces", &f.namespaces, namespaceKey,
		func(c *policy.Cluster, objects []namespaceObject) {
			all := map[string]policy.Labels{}
			for _, object := range objects {
				all[object.Metadata.Name] = object.model()
			}
			c.SetNamespaces(all)
		},
		func(c *policy.Cluster, object namespaceObject, deleted bool) {
			labels := object.model()
			if deleted {
				labels = nil
			}
			c.SetNamespace(object.Metadata.Name, labels)
		})
}

func (f *PolicyFeed) policyFeed() Feed[policyObject] {
	feed := tracked(f, Path(networking, "", "networkpolicies", ""), &f.policies, policyKey,
		func(c *policy.Cluster, objects []policyObject) { c.SetPolicies(models(objects)) },
		func(c *policy.Cluster, object policyObject, deleted bool) {
			if deleted {
				c.RemovePolicy(object.Metadata.Namespace, object.Metadata.Name)
			} else {
				c.SetPolicy(object.model())
			}
		})
	feed.Listing = func(underWay bool) { f.Update(func(*policy.Cluster) { f.listingPolicies = underWay }) }
	return feed
}

// CatchUp reads the policies of a sandbox's namespace, since their watch may be behind the one that
// brought the pod. If none has, it reads the pod and the namespace too. The cluster must be Listed.
func (f *PolicyFeed) CatchUp(ctx context.Context, sandbox ledger.Pod) (err error) {
	for again := true; again; {
		var pod policyPod
		var namespace namespaceObject
		var policies struct {
			Metadata Meta
			Items    []policyObject
		}
		var lists int
		var known bool
		f.Update(func(c *policy.Cluster) { lists, known = f.lists(), c.Knows(sandbox) })
		if err = f.Client.Get(ctx, Path(networking, sandbox.Namespace, "networkpolicies", ""), &policies); err != nil {
			return err
		}
		// What is not read has no version, and overtakes nothing.
		if !known {
			err = cmp.Or(f.Client.Get(ctx, Path("api/v1", sandbox.Namespace, "pods", sandbox.Name), &pod),
				f.Client.Get(ctx, Path("api/v1", "", "namespaces", sandbox.Namespace), &namespace))
		}
		f.Update(func(c *policy.Cluster) {
			// A list does not tell when the objects that it lacks were deleted.
			if again = lists != f.lists() || f.listingPolicies; again {
				return
			}
			if f.policies.overtakes(sandbox.Namespace, policies.Metadata) {
				c.SetPoliciesOf(sandbox.Namespace, models(policies.Items))
			}
			if meta := namespace.Identity(); f.namespaces.overtakes(namespaceKey(meta), meta) {
				c.SetNamespace(meta.Name, namespace.model())
			}
			if meta := pod.Identity(); f.pods.overtakes(podKey(meta), meta) {
				c.SetPod(pod.model())
			}
		})
		if again {
			time.Sleep(100 * time.Millisecond)
		}
	}
	return err
}
