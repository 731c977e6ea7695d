package kube

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/apis/meta/internalversion"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/watch"
)

// item lets client-go handle an Object, which is never changed once it is decoded.
type item[T Object] struct{ object T }

func (*item[T]) GetObjectKind() schema.ObjectKind { return schema.EmptyObjectKind }
func (i *item[T]) DeepCopyObject() runtime.Object { return i }

func (i *item[T]) GetObjectMeta() metav1.Object {
	meta := i.object.Identity()
	return &metav1.ObjectMeta{Namespace: meta.Namespace, Name: meta.Name, ResourceVersion: meta.ResourceVersion}
}

// decodeList reads one item at a time. A server's cache sends a whole collection as one page,
// and only the wanted fields are ever held for all of it.
func decodeList[T Object](body io.Reader) (*internalversion.List, error) {
	list, decoder := new(internalversion.List), json.NewDecoder(body)
	err := eachWithin(decoder, func() error {
		switch key, err := decoder.Token(); {
		case err != nil:
			return err
		case key == "metadata":
			return decoder.Decode(&list.ListMeta)
		case key == "items":
			return eachWithin(decoder, func() error {
				one := new(item[T])
				list.Items = append(list.Items, one)
				return decoder.Decode(&one.object)
			})
		default:
			return decoder.Decode(new(json.RawMessage))
		}
	})
	if err != nil {
		return nil, fmt.Errorf("read the list: %w", err)
	}
	return list, nil
}

// eachWithin calls next for each member of the object or array that comes next. Null has none.
func eachWithin(decoder *json.Decoder, next func() error) error {
	if opening, err := decoder.Token(); err != nil || opening == nil {
		return err
	}
	for decoder.More() {
		if err := next(); err != nil {
			return err
		}
	}
	_, err := decoder.Token()
	return err
}

// UnmarshalValid is json.Unmarshal for text that has been read as JSON already. It spares a type that decodes itself two passes
// over the text, which for a large cluster's objects take most of a second.
func UnmarshalValid(text json.RawMessage, value any) error {
	if own, ok := value.(json.Unmarshaler); ok && len(text) > 0 {
		return own.UnmarshalJSON(text)
	}
	return json.Unmarshal(text, value)
}

// events is the watch.Decoder for a watch's body.
type events[T Object] struct {
	body    io.Closer
	decoder *json.Decoder
	state   *feedState
}

// Decode reads an event's object straight into its type. Holding it as text first would double the time of a large cluster's list.
func (e *events[T]) Decode() (kind watch.EventType, object runtime.Object, _ error) {
	one, status, bookmark := new(item[T]), new(metav1.Status), new(metav1.PartialObjectMetadata)
	err := eachWithin(e.decoder, func() error {
		switch key, err := e.decoder.Token(); {
		case err != nil:
			return err
		case key == "type":
			return e.decoder.Decode(&kind)
		case key != "object":
			return e.decoder.Decode(new(json.RawMessage))
		case kind == "":
			return errors.New("a watch's event does not start with its type")
		case kind == watch.Error:
			object = status
		case kind == watch.Bookmark:
			object = bookmark // An annotation marks the one that ends a streamed list.
		default:
			object = one
			return e.decoder.Decode(&one.object)
		}
		return e.decoder.Decode(object)
	})
	switch {
	case err == nil && object == nil:
		err = errors.New("a watch's event has no object")
	case object == status:
		e.state.interrupt(errors.Join(err, apierrors.FromObject(status)), false)
	case object == one:
		e.state.noteResponse()
	}
	return kind, object, err
}

func (e *events[T]) Close() {
	_ = e.body.Close()
	e.state.interrupt(nil, false)
}

// List reads a collection once. The label selector may be empty.
func List[T Object](ctx context.Context, c *Client, path, labelSelector string) (all []T, _ error) {
	body, err := c.stream(ctx, path, metav1.ListOptions{LabelSelector: labelSelector}, requestTimeout)
	if err != nil {
		return nil, err
	}
	defer body.Close()
	list, err := decodeList[T](body)
	if err != nil {
		return nil, err
	}
	for _, one := range list.Items {
		all = append(all, one.(*item[T]).object)
	}
	return all, nil
}
