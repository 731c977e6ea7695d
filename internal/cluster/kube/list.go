package kube

import (
	"context"

	"k8s.io/client-go/rest"
)

// Each reads a collection once, a page at a time, and passes each object to visit. fieldSelector may be empty.
func Each[T any](ctx context.Context, client *Client, path, fieldSelector string, visit func(T)) error {
	for next := ""; ; {
		var page struct {
			Metadata struct{ Continue string }
			Items    []T
		}
		if err := client.do(ctx, &page, func(client *rest.RESTClient) *rest.Request {
			return get(client, path, map[string]string{"limit": "250", "continue": next, "fieldSelector": fieldSelector})
		}); err != nil {
			return err
		}
		for _, object := range page.Items {
			visit(object)
		}
		if next = page.Metadata.Continue; next == "" {
			return nil
		}
	}
}
