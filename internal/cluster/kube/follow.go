package kube

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/tools/cache"
	"k8s.io/klog/v2"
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

// Follow passes the collection's objects to the callbacks until ctx ends. client-go's reflector decides when to list and to
// watch, and how long to back off.
func (f Feed[T]) Follow(ctx context.Context, client *Client) {
	s := &source[T]{Feed: f, client: client, state: client.contact.track(f.Path)}
	defer client.contact.forget(s.state)
	reflector := cache.NewReflectorWithOptions(&cache.ListWatch{ListWithContextFunc: s.list, WatchFuncWithContext: s.watch}, nil, s,
		cache.ReflectorOptions{Name: f.Path, TypeDescription: f.Path})
	// The reflector ignores ctx during some of its pauses, so nothing waits for it. Its log is discarded, since it would log
	// every failed try, and LastContact has the cause.
	go reflector.RunWithContext(klog.NewContext(ctx, klog.Logger{}))
	<-ctx.Done()
}

// source lists and watches a feed's collection for the reflector, and is also the reflector's store.
type source[T Object] struct {
	Feed[T]
	client *Client
	state  *feedState
}

const (
	// listTimeout is twice what a server gives a request by default.
	listTimeout = 2 * time.Minute
	// pageSize is the reflector's default, for a list that an older server reads from etcd.
	pageSize = 500
)

// errRelist ends the resumption of a watch. A server that was unreachable may have been restored from a backup, and would
// then accept a watch from a version that it has yet to reach, and stay silent.
var errRelist = errors.New("the API server was away, so the collection is read afresh")

// open sends the reflector's request. The body ends with the timeout at the latest.
func (s *source[T]) open(ctx context.Context, options metav1.ListOptions, timeout time.Duration) (io.ReadCloser, error) {
	options.FieldSelector = s.FieldSelector
	body, err := s.client.stream(ctx, s.Path, options, timeout)
	if err != nil {
		s.state.interrupt(err, isUnreachable(err))
	}
	return body, err
}

// beginList reports whether the versions that were received so far may mean nothing to the server.
func (s *source[T]) beginList() (afresh bool) {
	if s.Listing != nil {
		s.Listing()
	}
	return s.state.missedServer()
}

func (s *source[T]) list(ctx context.Context, options metav1.ListOptions) (runtime.Object, error) {
	// A cache that lags could undo what was received before the outage, so that list must be current.
	if options.Continue == "" && s.beginList() && options.ResourceVersion != "0" {
		options.ResourceVersion = ""
	}
	if options.ResourceVersion == "" {
		options.Limit = cmp.Or(options.Limit, pageSize)
	}
	body, err := s.open(ctx, options, listTimeout)
	if err != nil {
		return nil, err
	}
	defer body.Close()
	list, err := decodeList[T](body)
	if err != nil {
		s.state.interrupt(err, isUnreachable(err))
	}
	return list, err
}

func (s *source[T]) watch(ctx context.Context, options metav1.ListOptions) (watch.Interface, error) {
	listing := options.SendInitialEvents != nil
	if listing && s.beginList() {
		options.ResourceVersion = ""
	} else if !listing && s.state.missedServer() {
		return nil, errRelist
	}
	// A watch that the server does not end in time has died unnoticed.
	options.Watch = true
	body, err := s.open(ctx, options, time.Duration(*options.TimeoutSeconds)*time.Second+requestTimeout)
	switch {
	case err != nil && !listing && s.state.missedServer():
		return nil, fmt.Errorf("%w: %s", errRelist, err.Error())
	case err != nil:
		return nil, err
	case !listing:
		s.state.resume(false)
	}
	events := &events[T]{body: body, decoder: json.NewDecoder(body), state: s.state}
	return watch.NewStreamWatcher(events,
		apierrors.NewClientErrorReporter(http.StatusInternalServerError, http.MethodGet, "ClientWatchDecoding")), nil
}

// Add implements cache.ReflectorStore.
func (s *source[T]) Add(object any) error { return s.Update(object) }

// Update implements cache.ReflectorStore.
func (s *source[T]) Update(object any) error {
	s.Change(object.(*item[T]).object, false)
	return nil
}

// Delete implements cache.ReflectorStore.
func (s *source[T]) Delete(object any) error {
	s.Change(object.(*item[T]).object, true)
	return nil
}

// Replace implements cache.ReflectorStore.
func (s *source[T]) Replace(items []any, version string) error {
	objects := make([]T, len(items))
	for i, one := range items {
		objects[i] = one.(*item[T]).object
	}
	s.Feed.Replace(objects, version)
	s.state.resume(true)
	return nil
}

// Resync implements cache.ReflectorStore. The reflector is never asked to resync.
func (*source[T]) Resync() error { return nil }

// Bookmark implements cache.ReflectorBookmarkStore.
func (s *source[T]) Bookmark(version string) error {
	if s.Reached != nil {
		s.Reached(version)
	}
	return nil
}
