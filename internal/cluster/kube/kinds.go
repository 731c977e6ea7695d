package kube

import (
	"context"
	"fmt"
	"slices"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/client-go/rest"

	"github.com/cleatnet/cleat/internal/cluster"
)

// CustomKind is a kind that a cluster has only if its CustomResourceDefinition is installed.
type CustomKind struct {
	Group, Resource string
	// Versions are the known ones, the best first. If the cluster serves none of them, any other is used.
	Versions []string
}

const (
	definitionsPath = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
	// discoverEvery is how soon an agent that may not watch a definition notices it.
	discoverEvery = 10 * time.Second
)

type definitionObject struct {
	Metadata Meta
	Spec     struct {
		Versions []struct {
			Name   string
			Served bool
		}
	}
	Status struct {
		Conditions []struct{ Type, Status string }
	}
}

func (d definitionObject) Identity() Meta { return d.Metadata }

// served returns no version until the server has accepted the definition.
func (d definitionObject) served() (versions []string) {
	established := slices.Contains(d.Status.Conditions, struct{ Type, Status string }{"Established", "True"})
	for _, version := range d.Spec.Versions {
		if established && version.Served {
			versions = append(versions, version.Name)
		}
	}
	return versions
}

// best returns the group and version to use, as in "example.com/v1". It is empty if no version is served.
func (k CustomKind) best(served []string) string {
	for _, version := range slices.Concat(k.Versions, served) {
		if slices.Contains(served, version) {
			return k.Group + "/" + version
		}
	}
	return ""
}

// FollowKind tells use in which group and version the cluster serves a kind, at first and whenever that may have changed,
// until ctx ends. The empty string means that the cluster lacks the kind.
//
// It watches the kind's definition, which costs the server nothing while that stays the same. An agent that is not allowed to
// do so asks the discovery API from time to time, as anybody may.
func (c *Client) FollowKind(ctx context.Context, kind CustomKind, use func(apiVersion string)) {
	selector := "metadata.name=" + kind.Resource + "." + kind.Group
	for backoff := cluster.Backoff(discoverEvery); ctx.Err() == nil; {
		pause := backoff.Step()
		err := c.do(ctx, nil, func(client *rest.RESTClient) *rest.Request {
			return metadataOnly(get(client, definitionsPath, map[string]string{"fieldSelector": selector}), "PartialObjectMetadataList")
		})
		if err == nil {
			break
		} else if apierrors.IsForbidden(err) {
			if served, err := c.discover(ctx, kind); err == nil {
				use(kind.best(served))
				pause = discoverEvery
			}
		}
		select {
		case <-ctx.Done():
			return
		case <-time.After(pause):
		}
	}
	inUse := ""
	handle := func(definition definitionObject) {
		// A definition that serves no version for a while still has its objects.
		if best := kind.best(definition.served()); best != "" || inUse == "" || definition.Metadata.Name == "" {
			inUse = best
		}
		use(inUse)
	}
	Feed[definitionObject]{
		Path: definitionsPath, FieldSelector: selector,
		Replace: func(definitions []definitionObject, _ string) { handle(append(definitions, definitionObject{})[0]) },
		Change: func(definition definitionObject, deleted bool) {
			if deleted {
				definition = definitionObject{}
			}
			handle(definition)
		},
	}.Follow(ctx, c)
}

// discover returns the versions in which the cluster serves a kind.
func (c *Client) discover(ctx context.Context, kind CustomKind) (served []string, _ error) {
	var group struct{ Versions []struct{ Version string } }
	// A server that is starting has yet to add the custom groups, so only one that was ready beforehand can say that there is none.
	notReady := c.Get(ctx, "/readyz", nil)
	if err := c.Get(ctx, "/apis/"+kind.Group, &group); apierrors.IsNotFound(err) {
		return nil, notReady
	} else if err != nil {
		return nil, fmt.Errorf("look up the API group %s: %w", kind.Group, err)
	}
	for _, version := range group.Versions {
		var list struct{ Resources []struct{ Name string } }
		if err := c.Get(ctx, "/apis/"+kind.Group+"/"+version.Version, &list); err != nil {
			return nil, fmt.Errorf("look up the API group %s/%s: %w", kind.Group, version.Version, err)
		} else if slices.Contains(list.Resources, struct{ Name string }{kind.Resource}) {
			served = append(served, version.Version)
		}
	}
	return served, nil
}

// Versions lists the resource version of each object of a collection, by name. It is much cheaper than a whole list.
func (c *Client) Versions(ctx context.Context, path string) (map[string]string, error) {
	var list struct{ Items []struct{ Metadata Meta } }
	err := c.do(ctx, &list, func(client *rest.RESTClient) *rest.Request {
		return metadataOnly(get(client, path, nil), "PartialObjectMetadataList")
	})
	versions := make(map[string]string, len(list.Items))
	for _, item := range list.Items {
		versions[item.Metadata.Name] = item.Metadata.ResourceVersion
	}
	return versions, err
}
