package kube

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"strconv"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"

	"github.com/cleatnet/cleat/internal/cluster"
)

// Object is a struct with the wanted fields of one kind of object.
type Object interface{ Identity() Meta }

// Feed is a collection in the API, and where its objects go.
type Feed[T Object] struct {
	Path, FieldSelector string
	// Replace is given the whole collection and its version, at first and whenever changes were missed.
	Replace func(objects []T, version string)
	// Change is given each object that is added, changed or deleted afterwards.
	Change func(object T, deleted bool)
	// Listing, if set, is told that a reading of the whole collection starts.
	Listing func()
	// Reached, if set, is told that no change up to a version is still to come.
	Reached func(version string)
}

// Follow feeds until ctx ends.
func (f Feed[T]) Follow(ctx context.Context, client *Client) {
	version := ""
	cluster.Persist(ctx, f.Path, func(ctx context.Context) (err error) {
		if version == "" {
			version, err = f.list(ctx, client)
		}
		if err == nil {
			err = f.watch(ctx, client, &version)
		}
		// The server has forgotten that version, or, after a restore, not yet reached it.
		if apierrors.IsResourceExpired(err) || apierrors.IsGone(err) || apierrors.HasStatusCause(err, metav1.CauseTypeResourceVersionTooLarge) {
			version, err = "", nil
		}
		return err
	})
}

// list reads a page at a time, so that only the wanted fields are ever held for all.
func (f Feed[T]) list(ctx context.Context, client *Client) (version string, _ error) {
	if f.Listing != nil {
		f.Listing()
	}
	var all []T
	for next := ""; ; {
		var page struct {
			Metadata metav1.ListMeta
			Items    []T
		}
		query := map[string]string{"limit": "250", "continue": next, "fieldSelector": f.FieldSelector}
		if err := client.do(ctx, &page, func(c *rest.RESTClient) *rest.Request { return get(c, f.Path, query) }); err != nil {
			return "", fmt.Errorf("list: %w", err)
		}
		if all, next = append(all, page.Items...), page.Metadata.Continue; next == "" {
			f.Replace(all, page.Metadata.ResourceVersion)
			return page.Metadata.ResourceVersion, nil
		}
	}
}

func (f Feed[T]) watch(ctx context.Context, client *Client, version *string) error {
	// A watch that the server does not end in time has died unnoticed.
	lifetime := 5*time.Minute + rand.N(5*time.Minute)
	ctx, cancel := context.WithTimeout(ctx, lifetime+requestTimeout)
	defer cancel()
	stream, err := client.stream(ctx, f.Path, map[string]string{
		"watch": "true", "allowWatchBookmarks": "true", "resourceVersion": *version, "fieldSelector": f.FieldSelector,
		"timeoutSeconds": strconv.Itoa(int(lifetime.Seconds())),
	})
	if err != nil {
		return fmt.Errorf("watch: %w", err)
	}
	defer stream.Close()
	for decoder := json.NewDecoder(stream); ; {
		var event struct {
			Type   string
			Object json.RawMessage
		}
		if err := decoder.Decode(&event); errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return fmt.Errorf("watch: %w", err)
		}
		if event.Type == "ERROR" {
			failure := &apierrors.StatusError{ErrStatus: metav1.Status{Code: http.StatusInternalServerError}}
			return errors.Join(failure, json.Unmarshal(event.Object, &failure.ErrStatus))
		}
		var object T
		if err := json.Unmarshal(event.Object, &object); err != nil {
			return fmt.Errorf("watch: %w", err)
		}
		if *version = object.Identity().ResourceVersion; event.Type != "BOOKMARK" {
			f.Change(object, event.Type == "DELETED")
		} else if f.Reached != nil {
			f.Reached(*version)
		}
	}
}
