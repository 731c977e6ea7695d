package kube

import (
	"context"
	"fmt"

	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/client-go/rest"
)

type nodeMetadata struct {
	Metadata struct {
		Name        string
		Annotations map[string]string
	}
}

// metadataOnly asks the server to leave out the nodes' status, which is most of their size.
func metadataOnly(request *rest.Request, kind string) *rest.Request {
	return request.SetHeader("Accept", "application/json;as="+kind+";g=meta.k8s.io;v=v1,application/json")
}

// NodeAnnotation reads one annotation of a node. It is empty if the node lacks it.
func (c *Client) NodeAnnotation(ctx context.Context, name, key string) (string, error) {
	var node nodeMetadata
	err := c.do(ctx, &node, func(client *rest.RESTClient) *rest.Request {
		return metadataOnly(get(client, Path("api/v1", "", "nodes", name), nil), "PartialObjectMetadata")
	})
	return node.Metadata.Annotations[key], err
}

// NodeAnnotations reads one annotation of every node, by the node's name. It never reads from the server's cache.
func (c *Client) NodeAnnotations(ctx context.Context, key string) (map[string]string, error) {
	values := map[string]string{}
	for next := ""; ; {
		var page struct {
			Metadata struct{ Continue string }
			Items    []nodeMetadata
		}
		if err := c.do(ctx, &page, func(client *rest.RESTClient) *rest.Request {
			return metadataOnly(get(client, nodesPath, map[string]string{"limit": "500", "continue": next}), "PartialObjectMetadataList")
		}); err != nil {
			return nil, fmt.Errorf("list the nodes: %w", err)
		}
		for _, node := range page.Items {
			values[node.Metadata.Name] = node.Metadata.Annotations[key]
		}
		if next = page.Metadata.Continue; next == "" {
			return values, nil
		}
	}
}

// HasPods reports whether any pod that has not ended is bound to a node, which need not exist.
func (c *Client) HasPods(ctx context.Context, node string) (bool, error) {
	var list struct{ Items []struct{} }
	selector := "spec.nodeName=" + fields.EscapeValue(node) + ",status.phase!=Succeeded,status.phase!=Failed"
	if err := c.do(ctx, &list, func(client *rest.RESTClient) *rest.Request {
		return metadataOnly(get(client, "/api/v1/pods", map[string]string{"fieldSelector": selector}), "PartialObjectMetadataList")
	}); err != nil {
		return false, fmt.Errorf("list the pods of node %s: %w", node, err)
	}
	return len(list.Items) > 0, nil
}

// AnnotateNode patches the node's status subresource, so the permission for it cannot change its taints or subnets.
func (c *Client) AnnotateNode(ctx context.Context, name, key, value string) error {
	change := map[string]map[string]map[string]string{"metadata": {"annotations": {key: value}}}
	return c.Patch(ctx, Path("api/v1", "", "nodes", name)+"/status", change, nil)
}
