package kube

import (
	"context"
	"fmt"
	"maps"
	"net/url"
	"strings"
	"sync"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/ledger"
)

// Path returns the API path of an object, or of a collection if name is empty. group is as in "api/v1".
func Path(group, namespace, resource, name string) string {
	path := "/" + group
	if namespace != "" {
		path += "/namespaces/" + url.PathEscape(namespace)
	}
	return strings.TrimSuffix(path+"/"+resource+"/"+url.PathEscape(name), "/")
}

// Pod has the fields of a pod that the plugins ask about.
type Pod struct {
	Metadata struct {
		Meta
		Annotations       map[string]string
		DeletionTimestamp string
		OwnerReferences   []struct{ Kind, Name string }
	}
	Spec struct{ NodeName string }
}

// Identity implements Object.
func (p Pod) Identity() Meta { return p.Metadata.Meta }

const mirrorAnnotation = "kubernetes.io/config.mirror"

func (p Pod) trimmed() Pod {
	maps.DeleteFunc(p.Metadata.Annotations, func(name, _ string) bool {
		domain, _, _ := strings.Cut(name, "/")
		return !strings.Contains(domain, "cni.") && name != mirrorAnnotation
	})
	return p
}

// Is reports whether it is the pod that a runtime means. A static pod's object has another UID than its sandbox.
func (p Pod) Is(pod ledger.Pod) bool {
	return pod.UID == "" || pod.UID == p.Metadata.UID || p.Metadata.Annotations[mirrorAnnotation] != ""
}

// Answer converts the pod for a plugin.
func (p Pod) Answer() agentapi.Pod {
	return agentapi.Pod{Pod: ledger.Pod{Namespace: p.Metadata.Namespace, Name: p.Metadata.Name, UID: p.Metadata.UID},
		Annotations: p.Metadata.Annotations}
}

// StatefulSet returns the name of the StatefulSet that owns the pod, if any.
func (p Pod) StatefulSet() string {
	for _, owner := range p.Metadata.OwnerReferences {
		if owner.Kind == "StatefulSet" {
			return owner.Name
		}
	}
	return ""
}

// Pods looks pods up. Once it follows a node's pods, most answers need no request.
type Pods struct {
	Client *Client

	mu    sync.Mutex
	known map[agentapi.Name]Pod
}

func nameOf(pod Pod) agentapi.Name {
	return agentapi.Name{Namespace: pod.Metadata.Namespace, Name: pod.Metadata.Name}
}

// Follow keeps a cache of a node's pods until ctx ends.
func (p *Pods) Follow(ctx context.Context, node string, changed func()) {
	note := func(pod Pod, deleted bool) {
		if p.known[nameOf(pod)] = pod.trimmed(); deleted {
			delete(p.known, nameOf(pod))
		}
	}
	Feed[Pod]{
		Path: "/api/v1/pods", FieldSelector: "spec.nodeName=" + node,
		Replace: func(pods []Pod, _ string) {
			p.mu.Lock()
			defer p.mu.Unlock()
			p.known = map[agentapi.Name]Pod{}
			for _, pod := range pods {
				note(pod, false)
			}
			changed()
		},
		Change: func(pod Pod, deleted bool) {
			p.mu.Lock()
			defer p.mu.Unlock()
			note(pod, deleted)
			changed()
		},
	}.Follow(ctx, p.Client)
}

// Known returns a pod from the cache.
func (p *Pods) Known(pod ledger.Pod) (Pod, bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	found, known := p.known[agentapi.Name{Namespace: pod.Namespace, Name: pod.Name}]
	return found, known && found.Is(pod)
}

// Get asks the API server unless the pod is in the cache. Only the UID tells a pod from an earlier one of the same name. A
// static pod's object has that UID in an annotation.
func (p *Pods) Get(ctx context.Context, pod ledger.Pod) (Pod, error) {
	if found, known := p.Known(pod); known && pod.UID != "" &&
		(pod.UID == found.Metadata.UID || pod.UID == found.Metadata.Annotations[mirrorAnnotation]) {
		return found, nil
	}
	return p.Fetch(ctx, pod)
}

// Fetch asks the API server.
func (p *Pods) Fetch(ctx context.Context, pod ledger.Pod) (found Pod, _ error) {
	if err := p.Client.Get(ctx, Path("api/v1", pod.Namespace, "pods", pod.Name), &found); err != nil {
		return found, err
	} else if !found.Is(pod) {
		return found, fmt.Errorf("the pod of that name has the UID %s, and this sandbox is for %s: %w",
			found.Metadata.UID, pod.UID, agentapi.ErrMissing)
	}
	return found.trimmed(), nil
}

// Annotate patches the pod's status subresource, so the permission for it cannot change what the pod runs.
func (p *Pods) Annotate(ctx context.Context, change agentapi.Annotation) error {
	path := Path("api/v1", change.Pod.Namespace, "pods", change.Pod.Name)
	metadata := cni.Object{"annotations": cni.JSON(change.Values), "uid": cni.JSON(change.Pod.UID)}
	if change.Provided != nil {
		pod, err := p.Fetch(ctx, change.Pod)
		for name, value := range change.Provided {
			if err != nil || pod.Metadata.Annotations[name] != value {
				return err
			}
		}
		metadata.Set("uid", pod.Metadata.UID)
		metadata.Set("resourceVersion", pod.Metadata.ResourceVersion)
	}
	err := p.Client.Patch(ctx, path+"/status", map[string]cni.Object{"metadata": metadata}, nil)
	// Multus's own role may update a status, and not patch it.
	for retry := apierrors.IsForbidden(err); retry && ctx.Err() == nil; retry = apierrors.IsConflict(err) {
		var whole cni.Object
		if err = p.Client.Get(ctx, path, &whole); err != nil {
			break
		}
		own := whole.Child("metadata")
		annotations := own.Child("annotations")
		for name, value := range change.Values {
			annotations[name] = cni.JSON(value)
		}
		maps.Copy(own, metadata)
		own.Set("annotations", annotations)
		whole.Set("metadata", own)
		err = p.Client.Update(ctx, path+"/status", whole)
	}
	if apierrors.IsConflict(err) && change.Provided != nil && ctx.Err() == nil {
		return p.Annotate(ctx, change)
	}
	return err
}

// Post creates an event about a pod.
func (p *Pods) Post(ctx context.Context, event agentapi.Event, node string) error {
	about := Reference{APIVersion: "v1", Kind: "Pod", Namespace: event.Pod.Namespace, Name: event.Pod.Name, UID: event.Pod.UID}
	return p.Client.Post(ctx, Event{About: about, Warning: event.Warning, Reason: event.Reason, Message: event.Message}, node)
}
