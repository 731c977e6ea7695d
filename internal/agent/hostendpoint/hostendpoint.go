// Package hostendpoint keeps this node's automatic HostEndpoints as the KubeControllersConfiguration asks, in place of
// calico-kube-controllers. The package netpol enforces them.
//
// Each agent writes only its own node's. The node owns them, so Kubernetes deletes them with it.
package hostendpoint

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"reflect"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/types"

	"github.com/cleatnet/cleat/internal/agent"
	"github.com/cleatnet/cleat/internal/cluster/calico"
	"github.com/cleatnet/cleat/internal/cluster/kube"
	"github.com/cleatnet/cleat/internal/host/link"
)

const resource = "hostendpoints"

type feature struct {
	*agent.Kubernetes
	agent *agent.Agent
	job   *agent.Job
	// settings is nil while the cluster is not known to have a configuration. Nothing is written or deleted then.
	settings atomic.Pointer[settings]
	// done is what the last successful round was given. Most wake-ups are about other nodes, and must cost no request.
	done inputs
}

type inputs struct {
	settings *settings
	node     *calico.Node
	links    map[string][]netip.Addr
	existing []calico.Object[calico.HostEndpoint]
}

// New returns the feature.
func New() agent.Feature { return new(feature) }

func (*feature) Flags(*agent.Flags) {}

func (f *feature) Setup(a *agent.Agent) (err error) {
	if !a.Options.JoinsCalico() {
		return nil
	} else if f.Kubernetes, err = a.Kubernetes(); err != nil {
		return err
	}
	f.agent = a
	f.job = a.AddJob(&agent.Job{Name: "host-endpoints", Round: f.sync, Every: agent.CompareEvery, Debounce: 200 * time.Millisecond})
	f.Calico.HostEndpoints.OnChange(f.job.Wake)
	f.Calico.OnNodeChange(f.job.Wake)
	a.OnChange(func(before, now *agent.Snapshot) {
		if now.Calico != before.Calico {
			f.job.Wake()
		}
	})
	a.AddTask(agent.Task{Run: func(ctx context.Context) error {
		go f.followSettings(ctx)
		return f.job.Run(ctx)
	}})
	return nil
}

// followSettings starts its watch once the cluster has the kind.
func (f *feature) followSettings(ctx context.Context) {
	const kind = "kubecontrollersconfigurations"
	set := func(s *settings) {
		f.settings.Store(s)
		f.job.Wake()
	}
	feed := kube.Feed[configuration]{Path: calico.Path(kind, ""), FieldSelector: "metadata.name=" + configurationName,
		Replace: func(all []configuration, _ string) {
			if len(all) == 0 {
				set(nil)
			} else {
				set(new(all[0].settings()))
			}
		},
		Change: func(c configuration, deleted bool) {
			if deleted {
				set(nil)
			} else {
				set(new(c.settings()))
			}
		},
	}
	var started sync.Once
	f.Client.FollowKind(ctx, kube.CustomKind{Group: calico.Group, Resource: kind, Versions: []string{"v1"}}, func(apiVersion string) {
		if apiVersion != "" {
			started.Do(func() { go feed.Follow(ctx, f.Client) })
		}
	})
}

// sync is a round of the job host-endpoints.
func (f *feature) sync(ctx context.Context) (err error) {
	now := inputs{settings: f.settings.Load(), node: f.Calico.Nodes()[f.NodeName]}
	if now.settings == nil || now.node == nil || f.agent.Snapshot().Calico == nil || !f.Calico.HostEndpoints.Listed() {
		return nil
	}
	for _, one := range f.Calico.HostEndpoints.All() {
		if one.Spec.Node == f.NodeName && one.Meta.Labels[createdByKey] == createdBy {
			now.existing = append(now.existing, one)
		}
	}
	if !now.settings.enabled() && len(now.existing) == 0 {
		f.done = inputs{}
		return nil
	} else if now.links, err = link.HostAddresses(); err != nil {
		return err
	}
	maps.DeleteFunc(now.links, func(name string, _ []netip.Addr) bool { return virtualLinks.MatchString(name) })
	if reflect.DeepEqual(now, f.done) {
		return nil
	}
	f.done = inputs{}
	var node nodeObject
	if err := f.Client.Get(ctx, kube.Path("api/v1", "", "nodes", f.NodeName), &node); err != nil {
		return fmt.Errorf("read this node: %w", err)
	}
	wanted, err := now.settings.wanted(node, now.links)
	if err != nil {
		return err
	}
	// The endpoints protect the node, so they are written even if this fails.
	err = f.publishLinks(ctx, node, now.settings.listLinks(node, now.links))
	for name, one := range wanted {
		if writeErr := f.write(ctx, name, one, node); writeErr != nil {
			err = errors.Join(err, fmt.Errorf("write the HostEndpoint %s: %w", name, writeErr))
		}
	}
	if err != nil {
		return err // The old ones protect the node until the new ones exist.
	}
	for _, old := range now.existing {
		if _, kept := wanted[old.Meta.Name]; kept {
			continue
		} else if err := f.Client.Delete(ctx, calico.Path(resource, old.Meta.Name), old.Meta.UID); err != nil && !apierrors.IsNotFound(err) {
			return fmt.Errorf("delete the HostEndpoint %s: %w", old.Meta.Name, err)
		}
	}
	f.done = now
	return nil
}

func (f *feature) publishLinks(ctx context.Context, node nodeObject, links []listedLink) error {
	text, _ := json.Marshal(links) // Names and addresses cannot fail.
	if links == nil || string(text) == node.Metadata.Annotations[linksKey] {
		return nil
	} else if err := f.Client.AnnotateNode(ctx, f.NodeName, linksKey, string(text)); err != nil {
		return fmt.Errorf("write this node's annotation %s: %w", linksKey, err)
	}
	return nil
}

// write creates a HostEndpoint, or updates it if it differs. Any ports and profiles that somebody has given it stay.
func (f *feature) write(ctx context.Context, name string, wanted endpoint, node nodeObject) error {
	var raw json.RawMessage
	var old calico.Object[calico.HostEndpoint]
	object := unstructured.Unstructured{Object: map[string]any{"apiVersion": calico.APIVersion, "kind": "HostEndpoint",
		"spec": map[string]any{"profiles": []string{calico.DefaultAllow}}}}
	err := f.Client.Get(ctx, calico.Path(resource, name), &raw)
	exists := err == nil
	if exists {
		err = errors.Join(json.Unmarshal(raw, &old), object.UnmarshalJSON(raw))
	}
	if err != nil && !apierrors.IsNotFound(err) {
		return err
	} else if exists && (old.Meta.Labels[createdByKey] != createdBy || old.Spec.Node != f.NodeName) {
		return errors.New("one of that name exists, and is not an automatic one of this node's; delete it, or rename the template")
	}
	owners := []metav1.OwnerReference{{APIVersion: "v1", Kind: "Node", Name: f.NodeName, UID: types.UID(node.Metadata.UID)}}
	addresses := make([]string, len(wanted.addresses))
	for i, addr := range wanted.addresses {
		addresses[i] = addr.String()
	}
	if exists && maps.Equal(old.Meta.Labels, wanted.labels) && maps.Equal(annotationsOf(object), wanted.annotations) &&
		old.Spec.InterfaceName == wanted.link && slices.Equal(object.GetOwnerReferences(), owners) &&
		slices.Equal(slices.Sorted(slices.Values(old.Spec.ExpectedIPs)), slices.Sorted(slices.Values(addresses))) {
		return nil
	}
	object.SetName(name)
	object.SetLabels(wanted.labels)
	object.SetAnnotations(wanted.annotations)
	object.SetOwnerReferences(owners)
	spec, _ := object.Object["spec"].(map[string]any) // It has the node's name, so it is an object.
	if spec["node"], spec["expectedIPs"], spec["interfaceName"] = f.NodeName, addresses, wanted.link; wanted.link == "" {
		delete(spec, "interfaceName")
	}
	if exists {
		return f.Client.Update(ctx, calico.Path(resource, name), object.Object)
	}
	return f.Client.Create(ctx, calico.Path(resource, ""), object.Object)
}

// annotationsOf includes those that Calico's own API keeps inside one.
func annotationsOf(object unstructured.Unstructured) map[string]string {
	const key = kube.CalicoPrefix + "metadata"
	all := object.GetAnnotations()
	var inner struct{ Annotations map[string]string }
	if json.Unmarshal([]byte(all[key]), &inner) == nil {
		maps.Copy(all, inner.Annotations)
	}
	delete(all, key)
	return all
}
