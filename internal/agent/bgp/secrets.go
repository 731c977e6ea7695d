package bgp

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/cleatnet/cleat/internal/cluster"
	"github.com/cleatnet/cleat/internal/cluster/calico/peering"
	"github.com/cleatnet/cleat/internal/cluster/kube"
)

// secrets follows the Secrets that the node's sessions name, each by its name, so that a Role can allow just those.
// Only one goroutine may call its methods.
type secrets struct {
	client    *kube.Client
	namespace string
	changed   func()
	followed  map[string]*secret
}

type secret struct {
	stop context.CancelFunc
	// used says that the current plan has asked for it.
	used bool

	mu   sync.Mutex
	data map[string][]byte
	err  error
}

type secretObject struct {
	Metadata kube.Meta
	Data     map[string][]byte
}

func (o secretObject) Identity() kube.Meta { return o.Metadata }

var errUnread = errors.New("the API server has not sent it yet")

// get starts to follow a Secret when it is first asked for.
func (s *secrets) get(ctx context.Context, name string) (map[string][]byte, error) {
	one := s.followed[name]
	if one == nil {
		one = &secret{err: errUnread}
		ctx, one.stop = context.WithCancel(ctx)
		s.followed[name] = one
		go s.follow(ctx, name, one)
	}
	one.mu.Lock()
	defer one.mu.Unlock()
	one.used = true
	return one.data, one.err
}

// sweep stops following the Secrets that nobody has asked for since the last sweep.
func (s *secrets) sweep() {
	for name, one := range s.followed {
		if !one.used {
			one.stop()
			delete(s.followed, name)
		}
		one.used = false
	}
}

func (s *secrets) follow(ctx context.Context, name string, one *secret) {
	set := func(data map[string][]byte, err error) {
		one.mu.Lock()
		one.data, one.err = data, err
		one.mu.Unlock()
		s.changed()
	}
	// A watch that is forbidden would only look like an API server that is away.
	for backoff := cluster.Backoff(10 * time.Second); ; {
		err := s.client.Get(ctx, kube.Path("api/v1", s.namespace, "secrets", name), nil)
		if err == nil || apierrors.IsNotFound(err) {
			break
		} else if apierrors.IsForbidden(err) {
			set(nil, fmt.Errorf("the agent may not read it in the namespace %s; add it to the chart's calico.bgp.secrets", s.namespace))
		}
		select {
		case <-ctx.Done():
			return
		case <-time.After(backoff.Step()):
		}
	}
	change := func(object secretObject, deleted bool) {
		if deleted {
			set(nil, fmt.Errorf("%w in the namespace %s; create it, or set the chart's calico.bgp.secretNamespace",
				peering.ErrNoSecret, s.namespace))
		} else {
			set(object.Data, nil)
		}
	}
	kube.Feed[secretObject]{
		Path: kube.Path("api/v1", s.namespace, "secrets", ""), FieldSelector: "metadata.name=" + name, Change: change,
		Replace: func(objects []secretObject, _ string) { change(append(objects, secretObject{})[0], len(objects) == 0) },
	}.Follow(ctx, s.client)
}
