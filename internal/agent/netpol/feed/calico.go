package feed

import (
	"context"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/cleatnet/cleat/internal/cluster/calico"
	"github.com/cleatnet/cleat/internal/cluster/kube"
	"github.com/cleatnet/cleat/internal/policy"
	"github.com/cleatnet/cleat/internal/policy/source"
)

// The names in paths of the kinds that Calico's policies refer to.
const tiers, networkSets, globalNetworkSets = "tiers", "networksets", "globalnetworksets"

func calicoKind(resource string) kindInfo {
	return kindInfo{CustomKind: kube.CustomKind{Group: calico.Group, Resource: resource, Versions: []string{"v1"}}}
}

// AddCalico makes the feed follow Calico's kinds too, and read all objects as Calico does. It must come before Follow.
func (f *Feed) AddCalico() {
	info := func(resource string, namespaced, staged bool) kindInfo {
		k := calicoKind(resource)
		k.namespaced, k.staged = namespaced, staged
		return k
	}
	f.calico = true
	f.kinds = append(f.kinds,
		newKind[source.CalicoNetworkPolicy](f, info("networkpolicies", true, false)),
		newKind[source.GlobalNetworkPolicy](f, info("globalnetworkpolicies", false, false)),
		newKind[source.StagedNetworkPolicy](f, info("stagednetworkpolicies", true, true)),
		newKind[source.StagedGlobalNetworkPolicy](f, info("stagedglobalnetworkpolicies", false, true)),
		newKind[source.StagedKubernetesNetworkPolicy](f, info("stagedkubernetesnetworkpolicies", true, true)),
	)
	slices := kindInfo{CustomKind: kube.CustomKind{Resource: "endpointslices"}, builtIn: "discovery.k8s.io/v1"}
	f.dependencies = []dependency{
		newDependency(f, calicoKind(tiers), f.replaceTiers, f.changeTier),
		newDependency(f, calicoKind("clusterinformations"), f.replaceInformation, f.changeInformation),
		newAddressSets(f, calicoKind(networkSets), source.NetworkSetKind, f.networkSet),
		newAddressSets(f, calicoKind(globalNetworkSets), source.GlobalNetworkSetKind, f.networkSet),
		newAddressSets(f, slices, source.EndpointSliceKind, endpointSlice.model),
		{&f.accounts, func(ctx context.Context) { f.accountFeed(ctx).Follow(ctx, f.Client) }},
	}
}

// dependency is the watch of a kind that policies refer to.
type dependency struct {
	*progress
	// follow runs until ctx ends.
	follow func(ctx context.Context)
}

func newDependency[T kube.Object](f *Feed, info kindInfo,
	replace func(*policy.Cluster, []T), change func(*policy.Cluster, T, bool)) dependency {
	k := &kindState{kindInfo: info, apiVersion: info.builtIn}
	watch := func(ctx context.Context, apiVersion string) {
		tracked(ctx, f, k.path(apiVersion, "", ""), &k.progress, podKey, replace, change).Follow(ctx, f.Client)
	}
	return dependency{&k.progress, func(ctx context.Context) {
		k.followVersions(ctx, f, watch, func(c *policy.Cluster) { replace(c, nil) })
	}}
}

func newAddressSets[T kube.Object](f *Feed, info kindInfo, kind policy.Kind, model func(T) *policy.AddressSet) dependency {
	return newDependency(f, info,
		func(c *policy.Cluster, objects []T) {
			c.SetAddressSets(kind, convert(objects, model))
		},
		func(c *policy.Cluster, object T, deleted bool) {
			if set := model(object); deleted {
				c.RemoveAddressSet(set.ID)
			} else {
				c.SetAddressSet(set)
			}
		})
}

// networkSet translates one, and has any fault reported.
func (f *Feed) networkSet(object calico.Object[source.NetworkSet]) *policy.AddressSet {
	set := object.Spec.Translate(object.Meta.Namespace, object.Meta.Name, object.Meta.Labels)
	if set.UID = object.Meta.UID; set.Faults != nil {
		f.policiesChanged()
	}
	return set
}

type endpointSlice struct {
	Metadata struct {
		kube.Meta
		Labels struct {
			Service string `json:"kubernetes.io/service-name"`
		}
	}
	source.EndpointSlice
}

func (s endpointSlice) Identity() kube.Meta { return s.Metadata.Meta }

func (s endpointSlice) model() *policy.AddressSet {
	return s.Translate(s.Metadata.Namespace, s.Metadata.Name, s.Metadata.Labels.Service)
}

type tierObject = calico.Object[source.CalicoTier]

// addTier leaves out a tier that cannot be read. Its policies then say that it is missing.
func addTier(all map[string]policy.Tier, object tierObject) {
	if object.Err == nil {
		all[object.Meta.Name] = object.Spec.Translate(object.Meta.Name)
	}
}

func (f *Feed) replaceTiers(c *policy.Cluster, objects []tierObject) {
	all := map[string]policy.Tier{}
	for _, object := range objects {
		addTier(all, object)
	}
	c.SetTiers(all)
	f.policiesChanged()
}

func (f *Feed) changeTier(c *policy.Cluster, object tierObject, deleted bool) {
	all := c.Tiers()
	if delete(all, object.Meta.Name); !deleted {
		addTier(all, object)
	}
	c.SetTiers(all)
	f.policiesChanged()
}

// placed returns a policy as the cluster is to have it.
func (f *Feed) placed(state policyState) *policy.Policy {
	if !f.calico {
		return state.translated
	}
	return f.release.Place(state.translated)
}

// informationObject is a ClusterInformation. Calico has only one, and its programs write their version there as they start.
type informationObject = calico.Object[struct{ CalicoVersion string }]

const informationName = "default"

func (f *Feed) replaceInformation(c *policy.Cluster, objects []informationObject) {
	version := ""
	for _, object := range objects {
		if object.Meta.Name == informationName {
			version = object.Spec.CalicoVersion
		}
	}
	f.setRelease(c, source.ParseCalicoRelease(version))
}

func (f *Feed) changeInformation(c *policy.Cluster, object informationObject, deleted bool) {
	switch {
	case object.Meta.Name != informationName:
	case deleted:
		f.replaceInformation(c, nil)
	default:
		f.replaceInformation(c, []informationObject{object})
	}
}

func (f *Feed) setRelease(c *policy.Cluster, release source.CalicoRelease) {
	if f.release == release {
		return
	}
	f.release = release
	for _, k := range f.kinds {
		for _, state := range k.state().objects {
			c.SetPolicy(f.placed(state))
		}
	}
	f.policiesChanged()
}

func setAccount(c *policy.Cluster, object labelledObject) {
	meta := object.Metadata
	c.SetServiceAccount(meta.Namespace, meta.Name, source.CalicoLabels(meta.Name, meta.Labels))
}

func (f *Feed) accountFeed(ctx context.Context) kube.Feed[labelledObject] {
	return tracked(ctx, f, "/api/v1/serviceaccounts", &f.accounts, podKey,
		func(c *policy.Cluster, objects []labelledObject) {
			all := make(map[policy.ID]policy.Labels, len(objects))
			for _, object := range objects {
				meta := object.Metadata
				all[policy.ID{Namespace: meta.Namespace, Name: meta.Name}] = source.CalicoLabels(meta.Name, meta.Labels)
			}
			c.SetServiceAccounts(all)
		},
		func(c *policy.Cluster, object labelledObject, deleted bool) {
			if deleted {
				c.SetServiceAccount(object.Metadata.Namespace, object.Metadata.Name, nil)
			} else {
				setAccount(c, object)
			}
		})
}

// catchUpAccount reads the service account of a pod, if the watch has yet to bring it.
func (f *Feed) catchUpAccount(ctx context.Context, pod kube.Meta) error {
	account := kube.Meta{Namespace: pod.Namespace}
	f.Update(func(c *policy.Cluster) {
		if known := c.Pod(pod.Namespace, pod.Name); known != nil && !c.HasServiceAccount(pod.Namespace, known.ServiceAccount) {
			account.Name = known.ServiceAccount
		}
	})
	if account.Name == "" {
		return nil
	}
	err := fetch(ctx, f, kube.Path("api/v1", account.Namespace, "serviceaccounts", account.Name), &f.accounts, podKey(account), setAccount)()
	if apierrors.IsNotFound(err) {
		return nil // A pod can outlive its account, and then inherits no labels.
	}
	return err
}
