// Package feed reads from the Kubernetes API the policies and all that they depend on, and turns that into the policy model.
package feed

import (
	"cmp"
	"context"
	"slices"
	"sync"
	"time"

	"github.com/cleatnet/cleat/internal/cluster/kube"
	"github.com/cleatnet/cleat/internal/ledger"
	"github.com/cleatnet/cleat/internal/policy"
	"github.com/cleatnet/cleat/internal/policy/source"
)

// Feed keeps a policy.Cluster in line with the API.
type Feed struct {
	Client *kube.Client
	// Update must run a change under the lock that guards the cluster. That lock guards the fields below too.
	Update func(change func(*policy.Cluster))

	// PoliciesChanged, if set, is called under that lock when Report may have something to write.
	PoliciesChanged func()

	pods, namespaces progress
	kinds            []kind
	clusterWide      clusterWide
	// calico says that AddCalico has been called. Only then are there dependencies, of which the service accounts are one.
	calico       bool
	dependencies []dependency
	accounts     progress
	release      source.CalicoRelease
	// reported belongs to Report.
	reported map[string]bool
}

// New returns a feed that has read nothing yet.
func New(client *kube.Client, update func(change func(*policy.Cluster))) *Feed {
	f := &Feed{Client: client, Update: update}
	f.kinds = newKinds(f)
	return f
}

// Listed reports whether pods, namespaces, every kind of policy and all that those refer to have been listed. The caller holds the lock.
func (f *Feed) Listed() bool {
	return f.pods.listed && f.namespaces.listed && !slices.ContainsFunc(f.kinds, func(k kind) bool { return !k.state().listed }) &&
		!slices.ContainsFunc(f.dependencies, func(d dependency) bool { return !d.listed })
}

func (f *Feed) policiesChanged() {
	if f.PoliciesChanged != nil {
		f.PoliciesChanged()
	}
}

func podKey(meta kube.Meta) string       { return meta.Namespace + "/" + meta.Name }
func namespaceKey(meta kube.Meta) string { return meta.Name }
func policyKey(meta kube.Meta) string    { return meta.Namespace }

// tracked returns the watch of one kind of object. It calls replace and change under the lock, until ctx ends.
func tracked[T kube.Object](
	ctx context.Context, f *Feed, path string, p *progress, key func(kube.Meta) string,
	replace func(*policy.Cluster, []T), change func(c *policy.Cluster, object T, deleted bool),
) kube.Feed[T] {
	// A watch that has been stopped can still deliver, and must not undo what its successor has brought.
	update := func(apply func(*policy.Cluster)) {
		f.Update(func(c *policy.Cluster) {
			if ctx.Err() == nil {
				apply(c)
			}
		})
	}
	return kube.Feed[T]{
		Path:    path,
		Listing: func() { update(func(*policy.Cluster) { p.beginList() }) },
		Reached: func(version string) { update(func(*policy.Cluster) { p.advance(versionOf(version)) }) },
		Replace: func(objects []T, version string) {
			update(func(c *policy.Cluster) {
				replace(c, objects)
				p.endList(c, versionOf(version))
			})
		},
		Change: func(object T, deleted bool) {
			update(func(c *policy.Cluster) {
				if meta := object.Identity(); p.acceptsEvent(key(meta), versionOf(meta.ResourceVersion)) {
					change(c, object, deleted)
				}
			})
		},
	}
}

func models[T interface{ model() M }, M any](objects []T) []M { return convert(objects, T.model) }

func convert[T, M any](objects []T, model func(T) M) []M {
	all := make([]M, len(objects))
	for i, object := range objects {
		all[i] = model(object)
	}
	return all
}

// Follow runs the watches until ctx ends.
func (f *Feed) Follow(ctx context.Context) {
	var feeds sync.WaitGroup
	defer feeds.Wait()
	feeds.Go(func() { f.podFeed(ctx).Follow(ctx, f.Client) })
	feeds.Go(func() { f.namespaceFeed(ctx).Follow(ctx, f.Client) })
	for _, k := range f.kinds {
		feeds.Go(func() { k.follow(ctx) })
	}
	for _, d := range f.dependencies {
		feeds.Go(func() { d.follow(ctx) })
	}
}

func (f *Feed) podFeed(ctx context.Context) kube.Feed[policyPod] {
	return tracked(ctx, f, "/api/v1/pods", &f.pods, podKey,
		func(c *policy.Cluster, objects []policyPod) {
			c.SetPods(convert(objects, f.pod))
			f.clusterWide.scheduled = time.Now()
		},
		func(c *policy.Cluster, object policyPod, deleted bool) {
			pod := f.pod(object)
			if deleted {
				c.RemovePod(pod.Pod)
				return
			}
			known := c.Knows(pod.Pod)
			if c.SetPod(pod); !known && c.RunsHere(pod) {
				f.noteScheduled()
			}
		})
}

func (f *Feed) namespaceFeed(ctx context.Context) kube.Feed[labelledObject] {
	return tracked(ctx, f, "/api/v1/namespaces", &f.namespaces, namespaceKey,
		func(c *policy.Cluster, objects []labelledObject) {
			all := map[string]policy.Labels{}
			for _, object := range objects {
				all[object.Metadata.Name] = f.namespace(object)
			}
			c.SetNamespaces(all)
		},
		func(c *policy.Cluster, object labelledObject, deleted bool) {
			labels := f.namespace(object)
			if deleted {
				labels = nil
			}
			c.SetNamespace(object.Metadata.Name, labels)
		})
}

// CatchUp starts to read the policies, the namespace and the pod that a sandbox's rules depend on, since any watch may be
// behind. take waits for them, and applies them. Listed must be true.
//
// If the sandbox starts regardless, every read that succeeds is applied. Otherwise nothing is applied
// after a read that failed, or a refused pod would become a known one, and its next try would start regardless.
func (f *Feed) CatchUp(ctx context.Context, sandbox ledger.Pod, startsRegardless bool) (take func() error) {
	pod := kube.Meta{Namespace: sandbox.Namespace, Name: sandbox.Name}
	reads := append(f.startReads(ctx, sandbox.Namespace), f.catchUpClusterWide(ctx, sandbox))
	reads = append(reads,
		fetch(ctx, f, kube.Path("api/v1", "", "namespaces", sandbox.Namespace), &f.namespaces, sandbox.Namespace,
			func(c *policy.Cluster, object labelledObject) { c.SetNamespace(sandbox.Namespace, f.namespace(object)) }),
		fetch(ctx, f, kube.Path("api/v1", sandbox.Namespace, "pods", sandbox.Name), &f.pods, podKey(pod),
			func(c *policy.Cluster, object policyPod) { c.SetPod(f.pod(object)) }),
	)
	if f.calico {
		reads = append(reads, func() error { return f.catchUpAccount(ctx, pod) })
	}
	return func() (failure error) {
		for _, take := range reads {
			if failure = cmp.Or(failure, take()); failure != nil && !startsRegardless {
				break
			}
		}
		return failure
	}
}

// fetch starts to read a path. take waits for the answer, and applies it unless the cluster has something newer under that key.
func fetch[T kube.Object](
	ctx context.Context, f *Feed, path string, p *progress, key string, set func(*policy.Cluster, T),
) (take func() error) {
	var before versions
	f.Update(func(*policy.Cluster) { before = p.versions(key) })
	var object T
	done := make(chan error, 1)
	go func() { done <- f.Client.Get(ctx, path, &object) }()
	return func() error {
		if err := <-done; err != nil {
			return err
		}
		r := directRead{version: versionOf(object.Identity().ResourceVersion), apply: func(c *policy.Cluster) { set(c, object) }}
		f.Update(func(c *policy.Cluster) {
			if p.acceptsRead(key, r, before) {
				r.apply(c)
			}
		})
		return nil
	}
}
