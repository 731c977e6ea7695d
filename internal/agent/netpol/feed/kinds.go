package feed

import (
	"context"
	"encoding/json"
	"maps"
	"sync"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/cleatnet/cleat/internal/cluster/kube"
	"github.com/cleatnet/cleat/internal/policy"
	"github.com/cleatnet/cleat/internal/policy/source"
)

const policyGroup = "policy.networking.k8s.io"

// newKinds returns the kinds of policy. A kind needs a row here, a translation in the package source, and the chart's RBAC.
func newKinds(f *Feed) []kind {
	custom := func(resource string, versions ...string) kube.CustomKind {
		return kube.CustomKind{Group: policyGroup, Resource: resource, Versions: versions}
	}
	return []kind{
		newKind[source.NetworkPolicy](f, kindInfo{
			CustomKind: kube.CustomKind{Resource: "networkpolicies"}, builtIn: "networking.k8s.io/v1", namespaced: true,
		}),
		newKind[source.ClusterNetworkPolicy](f, kindInfo{CustomKind: custom("clusternetworkpolicies", "v1beta1", "v1alpha2"), hasStatus: true}),
		newKind[source.AdminNetworkPolicy](f, kindInfo{CustomKind: custom("adminnetworkpolicies", "v1alpha1"), hasStatus: true}),
		newKind[source.BaselineAdminNetworkPolicy](f, kindInfo{CustomKind: custom("baselineadminnetworkpolicies", "v1alpha1"), hasStatus: true}),
		newKind[source.MultiNetworkPolicy](f, kindInfo{
			CustomKind: kube.CustomKind{Group: "k8s.cni.cncf.io", Resource: "multi-networkpolicies", Versions: []string{"v1beta1"}}, namespaced: true,
		}),
	}
}

// kind is the watch of one kind of policy.
type kind interface {
	// follow runs until ctx ends.
	follow(ctx context.Context)
	// catchUp starts to read the policies of a namespace, or with "" all of them. take waits for them, and applies them.
	catchUp(ctx context.Context, namespace string) (take func() error)
	// check is a Check.
	check(object json.RawMessage) (differences []string, _ error)
	// translate reads a whole object that no API server has validated.
	translate(object json.RawMessage) (*policy.Policy, error)
	state() *kindState
	name() policy.Kind
}

type kindInfo struct {
	kube.CustomKind
	// builtIn is the group and version of a kind that every cluster has.
	builtIn               string
	namespaced, hasStatus bool
	// staged says that its policies are all on trial, so that no pod need wait for them.
	staged bool
}

// kindState is what is known of a kind. The feed's lock guards it.
type kindState struct {
	kindInfo
	progress
	// apiVersion is empty while the cluster lacks the kind.
	apiVersion string
	objects    map[policy.ID]policyState
}

// policyState is what the model leaves out of a policy's object.
type policyState struct {
	kube.Meta
	generation int64
	conditions []metav1.Condition
	// translated is the policy before Feed.placed.
	translated *policy.Policy
}

func (k *kindState) state() *kindState { return k }

func (k *kindInfo) path(apiVersion, namespace, name string) string {
	return kube.Path("apis/"+apiVersion, namespace, k.Resource, name)
}

type policyKind[S source.Spec] struct {
	*kindState
	feed *Feed
}

func newKind[S source.Spec](f *Feed, info kindInfo) policyKind[S] {
	return policyKind[S]{&kindState{kindInfo: info, apiVersion: info.builtIn, objects: map[policy.ID]policyState{}}, f}
}

// policyObject is a policy of any kind.
type policyObject[S source.Spec] struct {
	Metadata struct {
		kube.Meta
		Generation  int64
		Annotations map[string]string
	}
	Spec   decoded[S]
	Status decoded[struct{ Conditions []metav1.Condition }]
}

// decoded keeps its error to itself. A tenant's policy could otherwise stop the watch of its whole kind, on every node.
type decoded[T any] struct {
	value T
	err   error
}

func (d *decoded[T]) UnmarshalJSON(text []byte) error {
	d.err = json.Unmarshal(text, &d.value)
	return nil
}

func (p policyObject[S]) Identity() kube.Meta { return p.Metadata.Meta }

func (p policyObject[S]) meta() source.Meta {
	return source.Meta{Namespace: p.Metadata.Namespace, Name: p.Metadata.Name, Annotations: p.Metadata.Annotations}
}

func (p policyObject[S]) model() *policy.Policy {
	model := p.Spec.value.Translate(p.meta())
	if p.Spec.err != nil {
		source.FailClosed(model, p.Spec.err)
	}
	return model
}

func (p policyObject[S]) state() policyState {
	return policyState{p.Metadata.Meta, p.Metadata.Generation, p.Status.value.Conditions, p.model()}
}

type policyList[S source.Spec] struct {
	Metadata kube.Meta
	Items    []policyObject[S]
}

func (l policyList[S]) Identity() kube.Meta { return l.Metadata }

// replace replaces the kind's policies: all of them, or those of one namespace.
func (k policyKind[S]) replace(c *policy.Cluster, namespace string, objects []policyObject[S]) {
	states := convert(objects, policyObject[S].state)
	c.SetPolicies(k.name(), namespace, convert(states, k.feed.placed))
	maps.DeleteFunc(k.objects, func(id policy.ID, _ policyState) bool { return namespace == "" || id.Namespace == namespace })
	for _, state := range states {
		k.objects[state.translated.ID] = state
	}
	k.feed.policiesChanged()
}

func (k policyKind[S]) change(c *policy.Cluster, object policyObject[S], deleted bool) {
	if state := object.state(); deleted {
		c.RemovePolicy(state.translated.ID)
		delete(k.objects, state.translated.ID)
	} else {
		c.SetPolicy(k.feed.placed(state))
		k.objects[state.translated.ID] = state
	}
	k.feed.policiesChanged()
}

func (k policyKind[S]) watch(ctx context.Context, apiVersion string) {
	tracked(ctx, k.feed, k.path(apiVersion, "", ""), &k.progress, policyKey,
		func(c *policy.Cluster, objects []policyObject[S]) { k.replace(c, "", objects) }, k.change).Follow(ctx, k.feed.Client)
}

func (k policyKind[S]) follow(ctx context.Context) {
	k.followVersions(ctx, k.feed, k.watch, func(c *policy.Cluster) { k.replace(c, "", nil) })
}

// followVersions runs a watch for each version in which the cluster serves the kind, until ctx ends. While it lacks the kind,
// empty must remove its objects.
func (k *kindState) followVersions(ctx context.Context, f *Feed, watch func(context.Context, string), empty func(*policy.Cluster)) {
	if k.builtIn != "" {
		watch(ctx, k.builtIn)
		return
	}
	var watches sync.WaitGroup
	stop := func() {}
	f.Client.FollowKind(ctx, k.CustomKind, func(apiVersion string) {
		f.Update(func(c *policy.Cluster) {
			if ctx.Err() != nil || apiVersion != "" && apiVersion == k.apiVersion {
				return
			}
			stop()
			// When the version changes, the policies stay in force until the new one has been listed.
			if k.apiVersion = apiVersion; apiVersion == "" {
				k.progress = progress{listed: true, ahead: map[string]directRead{}}
				empty(c)
				return
			}
			watching, cancel := context.WithCancel(ctx)
			stop = cancel
			watches.Go(func() { watch(watching, apiVersion) })
		})
	})
	// Once the lock has been free, no further watch can start.
	f.Update(func(*policy.Cluster) {})
	watches.Wait()
}

func (k policyKind[S]) catchUp(ctx context.Context, namespace string) (take func() error) {
	var apiVersion string
	k.feed.Update(func(*policy.Cluster) { apiVersion = k.apiVersion })
	if apiVersion == "" {
		return func() error { return nil }
	}
	read := func() (take func() error) {
		return fetch(ctx, k.feed, k.path(apiVersion, namespace, ""), &k.progress, namespace, func(c *policy.Cluster, list policyList[S]) {
			if k.apiVersion == apiVersion {
				k.replace(c, namespace, list.Items)
			}
		})
	}
	var wait func() error
	if k.namespaced {
		wait = read()
	} else {
		// A cluster can have hundreds of cluster-wide policies, and the watch nearly always has them all.
		done := make(chan error, 1)
		go func() {
			if current, err := k.isCurrent(ctx, apiVersion); current || err != nil {
				done <- err
			} else {
				done <- read()()
			}
		}()
		wait = func() error { return <-done }
	}
	return func() error {
		if err := wait(); k.builtIn != "" || !apierrors.IsNotFound(err) {
			return err
		}
		return nil // The kind's definition has just been deleted.
	}
}

// isCurrent reports whether the server's cluster-wide policies are known to be the ones that the cluster has.
func (k policyKind[S]) isCurrent(ctx context.Context, apiVersion string) (current bool, _ error) {
	versions, err := k.feed.Client.Versions(ctx, k.path(apiVersion, "", ""))
	k.feed.Update(func(*policy.Cluster) {
		current = err == nil && len(versions) == len(k.objects)
		for id, known := range k.objects {
			current = current && versions[id.Name] == known.ResourceVersion
		}
	})
	return current, err
}
