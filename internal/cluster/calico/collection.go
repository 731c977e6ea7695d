package calico

import (
	"cmp"
	"context"
	"maps"
	"reflect"
	"slices"
	"sync"

	"github.com/cleatnet/cleat/internal/cluster/kube"
)

// Collection is the objects of one kind, with S as the view of their specs. It ignores a change that the view does not show,
// so an object's resource version can be out of date.
type Collection[S any] struct {
	// Resource is the kind's name in paths. FieldSelector may be empty.
	Resource, FieldSelector string
	// Optional says that a cluster may lack the kind's definition, and then has no such objects.
	Optional bool

	onChange []func()

	mu sync.Mutex
	// objects is nil until the kind is listed. sorted is nil after a list or many changes, and lacks the changes to outdated.
	objects  map[objectKey]Object[S]
	sorted   []Object[S]
	outdated []objectKey
}

type objectKey struct{ namespace, name string }

func (o Object[S]) key() objectKey { return objectKey{o.Meta.Namespace, o.Meta.Name} }

// OnChange registers a function that is called after each list and each change. It must not block, and must be registered
// before Follow.
func (c *Collection[S]) OnChange(notify func()) { c.onChange = append(c.onChange, notify) }

// Listed reports whether the collection has been read.
func (c *Collection[S]) Listed() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.objects != nil
}

// All returns the objects in the order of their names. Callers share the result, and must not change it.
func (c *Collection[S]) All() []Object[S] {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.sorted == nil {
		c.sorted = slices.SortedFunc(maps.Values(c.objects), func(a, b Object[S]) int { return a.compare(b.key()) })
	} else if len(c.outdated) > 0 {
		c.sorted = append(make([]Object[S], 0, len(c.sorted)+len(c.outdated)), c.sorted...)
		for _, key := range c.outdated {
			i, found := slices.BinarySearchFunc(c.sorted, key, Object[S].compare)
			if found {
				c.sorted = slices.Delete(c.sorted, i, i+1)
			}
			if object, exists := c.objects[key]; exists {
				c.sorted = slices.Insert(c.sorted, i, object)
			}
		}
	}
	c.outdated = nil
	return slices.Clip(c.sorted)
}

// maxOutdated is the most changes for which editing the sorted objects is quicker than sorting them again.
const maxOutdated = 32

func (o Object[S]) compare(key objectKey) int {
	return cmp.Or(cmp.Compare(o.Meta.Name, key.name), cmp.Compare(o.Meta.Namespace, key.namespace))
}

// Get returns a cluster-wide object.
func (c *Collection[S]) Get(name string) (_ Object[S], found bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	object, found := c.objects[objectKey{name: name}]
	return object, found
}

// Follow keeps the collection current until ctx ends.
func (c *Collection[S]) Follow(ctx context.Context, client *kube.Client) {
	feed := kube.Feed[Object[S]]{Path: Path(c.Resource, ""), FieldSelector: c.FieldSelector, Replace: c.replace, Change: c.change}
	if !c.Optional {
		feed.Follow(ctx, client)
		return
	}
	var mu sync.Mutex
	var stop context.CancelFunc
	client.FollowKind(ctx, kube.CustomKind{Group: Group, Resource: c.Resource, Versions: []string{"v1"}}, func(apiVersion string) {
		mu.Lock()
		defer mu.Unlock()
		switch {
		case apiVersion != "" && stop == nil:
			watching, cancel := context.WithCancel(ctx)
			stop = cancel
			go feed.Follow(watching, client)
		case apiVersion == "" && stop != nil:
			stop()
			stop = nil
			c.replace(nil, "")
		case apiVersion == "" && !c.Listed():
			c.replace(nil, "")
		}
	})
}

func (c *Collection[S]) replace(objects []Object[S], _ string) {
	c.mu.Lock()
	c.objects, c.sorted = make(map[objectKey]Object[S], len(objects)), nil
	for _, object := range objects {
		c.objects[object.key()] = object
	}
	c.mu.Unlock()
	c.notify()
}

func (c *Collection[S]) change(object Object[S], deleted bool) {
	c.mu.Lock()
	known := c.objects[object.key()]
	known.Meta.ResourceVersion = object.Meta.ResourceVersion
	changed := deleted || !reflect.DeepEqual(known, object)
	if deleted {
		delete(c.objects, object.key())
	} else if changed {
		c.objects[object.key()] = object
	}
	if changed && len(c.outdated) < maxOutdated {
		c.outdated = append(c.outdated, object.key())
	} else if changed {
		c.sorted = nil
	}
	c.mu.Unlock()
	if changed {
		c.notify()
	}
}

func (c *Collection[S]) notify() {
	for _, notify := range c.onChange {
		notify()
	}
}
