package ipam

import (
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"net/netip"
	"strings"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/cleatnet/cleat/internal/cluster/calico"
	"github.com/cleatnet/cleat/internal/cluster/kube"
	"github.com/cleatnet/cleat/internal/cni"
)

// API is the part of kube.Client that this package needs.
type API interface {
	Get(ctx context.Context, path string, result any) error
	CreateAndRead(ctx context.Context, path string, object, result any) error
	UpdateAndRead(ctx context.Context, path string, object, result any) error
	DeleteVersion(ctx context.Context, path string, seen kube.Meta) error
	Patch(ctx context.Context, path string, change, result any) error
	HasPods(ctx context.Context, node string) (bool, error)
}

// spec is the fields of one of Calico's kinds that Cleat knows.
type spec interface {
	kind() (name, resource string)
	// isDeleted reports whether Calico has begun to delete the object, which it does by setting a field.
	isDeleted() bool
}

// object is one of Calico's objects. When it is written, it keeps the fields that Cleat does not know.
type object[S spec] struct {
	meta kube.Meta
	// labels are added to those that it has.
	labels map[string]string
	spec   S
	// stored is the object as it was read, and is never changed.
	stored cni.Object
}

func (o *object[S]) UnmarshalJSON(data []byte) error {
	if err := json.Unmarshal(data, &o.stored); err != nil {
		return err
	} else if err := json.Unmarshal(o.stored["metadata"], &o.meta); err != nil {
		return err
	}
	if err := json.Unmarshal(o.stored["spec"], &o.spec); err != nil {
		return fmt.Errorf("%w: %w", errMalformed, err)
	}
	return nil
}

func (o *object[S]) MarshalJSON() ([]byte, error) {
	var known cni.Object
	if err := json.Unmarshal(cni.JSON(o.spec), &known); err != nil {
		return nil, err
	}
	whole, fields, metadata := o.stored.Clone(), o.stored.Child("spec"), o.stored.Child("metadata")
	maps.Copy(fields, known)
	maps.DeleteFunc(fields, func(_ string, value json.RawMessage) bool { return string(value) == "null" })
	delete(metadata, "managedFields") // The server keeps them.
	metadata["name"] = cni.JSON(o.meta.Name)
	if labels := metadata.Child("labels"); len(o.labels) > 0 {
		for name, value := range o.labels {
			labels[name] = cni.JSON(value)
		}
		metadata["labels"] = cni.JSON(labels)
	}
	kind, _ := o.spec.kind()
	whole["apiVersion"], whole["kind"] = cni.JSON(calico.APIVersion), cni.JSON(kind)
	whole["metadata"], whole["spec"] = cni.JSON(metadata), cni.JSON(fields)
	return json.Marshal(whole)
}

func (o *object[S]) path() string {
	_, resource := o.spec.kind()
	return calico.Path(resource, o.meta.Name)
}

func (o *object[S]) failed(verb string, err error) error {
	if err == nil {
		return nil
	}
	kind, _ := o.spec.kind()
	return fmt.Errorf("%s the %s %s: %w", verb, kind, o.meta.Name, err)
}

// load returns nil if there is no such object. It finishes a deletion that Calico has begun.
func load[S spec](ctx context.Context, api API, name string) (*object[S], error) {
	o := &object[S]{meta: kube.Meta{Name: name}}
	switch err := api.Get(ctx, o.path(), o); {
	case apierrors.IsNotFound(err):
		return nil, nil
	case err != nil:
		return nil, o.failed("read", err)
	case o.spec.isDeleted():
		return nil, o.delete(ctx, api)
	}
	return o, nil
}

// save creates the object, or replaces the version that was read. The object then is as the server has stored it.
func (o *object[S]) save(ctx context.Context, api API) (err error) {
	var saved object[S]
	if o.meta.ResourceVersion != "" {
		err = api.UpdateAndRead(ctx, o.path(), o, &saved)
	} else {
		kind, resource := o.spec.kind()
		if err = api.CreateAndRead(ctx, calico.Path(resource, ""), o, &saved); apierrors.IsNotFound(err) {
			return cni.TryAgainLater.Errorf("the cluster lacks the definition of %s; apply Cleat's deploy/crds-calico.yaml", kind)
		}
	}
	if err == nil {
		*o = saved
	}
	return o.failed("write", err)
}

// delete fails with a conflict if the object has changed since it was read.
func (o *object[S]) delete(ctx context.Context, api API) error {
	if err := api.DeleteVersion(ctx, o.path(), o.meta); !apierrors.IsNotFound(err) {
		return o.failed("delete", err)
	}
	return nil
}

// nameOf returns the name of a block's object.
func nameOf(cidr netip.Prefix) string {
	return strings.NewReplacer(".", "-", ":", "-", "/", "-").Replace(cidr.String())
}
