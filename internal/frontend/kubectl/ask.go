package kubectl

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/cleatnet/cleat/internal/agentapi/query"
	"github.com/cleatnet/cleat/internal/frontend/display"
)

// parallelism is how many nodes are asked at once. Each takes a connection to the API server, and one from that to the kubelet.
const parallelism = 256

// reply is a node's answer. It can have a part of a body together with an error.
type reply[T any] struct {
	node string
	body T
	*failure
}

// failure says why a node's answer is missing or incomplete.
type failure struct {
	Node  string `json:"node"`
	Error string `json:"error"`
	Fix   string `json:"fix,omitempty"`
}

// ask sends a query to each agent, and returns their replies in the same order. request may be nil.
func ask[T any](ctx context.Context, s *session, agents []agent, name query.Name, request any) []reply[T] {
	replies := make([]reply[T], len(agents))
	s.inParallel("Asking nodes", len(agents), func(i int) { replies[i] = askOne[T](ctx, s, agents[i], name, request) })
	return replies
}

func askOne[T any](ctx context.Context, s *session, a agent, name query.Name, request any) reply[T] {
	r := reply[T]{node: a.node, failure: s.away(a)}
	if r.failure != nil {
		return r
	}
	answer, err := call[T](ctx, s.api, a.container(), []string{query.Command, string(name)}, request)
	if r.body = answer.Body; err != nil {
		r.failure = s.failureOf(a, err)
	} else if answer.Error != "" {
		r.failure = &failure{Node: a.node, Error: answer.Error}
	}
	return r
}

func (a agent) container() container { return container{a.pod.Namespace, a.pod.Name, agentContainer} }

// call runs a command that reads one request and writes one answer.
func call[T any](ctx context.Context, a *api, in container, args []string, request any) (answer query.Answer[T], _ error) {
	ctx, cancel := context.WithTimeout(ctx, a.timeout)
	defer cancel()
	var stdin io.Reader
	if request != nil {
		encoded, err := json.Marshal(request)
		if err != nil {
			return answer, err
		}
		stdin = bytes.NewReader(encoded)
	}
	var stdout bytes.Buffer
	if err := a.exec(ctx, in, args, stdin, &stdout); ctx.Err() != nil {
		return answer, fmt.Errorf("no answer within %s: %w", a.timeout, ctx.Err())
	} else if err != nil {
		return answer, err
	} else if err := json.Unmarshal(stdout.Bytes(), &answer); err != nil {
		return answer, fmt.Errorf("read the answer: %w", err)
	}
	return answer, nil
}

func (s *session) inspectPods() string {
	return fmt.Sprintf("kubectl -n %s describe pod -l %s --field-selector spec.nodeName=NODE", s.agentNamespace, agentLabel)
}

// away returns nil unless an agent's pod shows that it cannot answer.
func (s *session) away(a agent) *failure {
	if a.pod == nil {
		return &failure{a.node, whyAway(nil), "check the DaemonSet's nodeSelector and tolerations, or leave the node out with --node-selector"}
	} else if why := whyAway(a.pod); why != "" {
		return &failure{a.node, why, "see the pod's events and logs: " + s.inspectPods()}
	}
	return nil
}

func (s *session) failureOf(a agent, err error) *failure {
	// Without the pod's name, the nodes that fail in one way share one line.
	f := &failure{Node: a.node, Error: strings.ReplaceAll(err.Error(), a.pod.Name, "POD")}
	// The API server's own words have the kubelet's URL, which would give each node that is down a line.
	if strings.Contains(f.Error, "dial tcp ") && (strings.Contains(f.Error, "/exec/") || strings.Contains(f.Error, "error dialing backend")) {
		f.Error = "the API server cannot reach the node's kubelet:" + f.Error[strings.LastIndex(f.Error, ":")+1:]
	}
	switch {
	case apierrors.IsForbidden(err):
		f.Fix = "ask an administrator to bind the chart's read-only roles to you"
	case strings.Contains(f.Error, `unknown command "`+query.Command):
		f.Error, f.Fix = "the node's release of Cleat is too old for "+program, "upgrade it"
	case !errors.Is(err, context.Canceled):
		f.Fix = "check that the node is up, and that the API server reaches its kubelet, as `kubectl logs` needs too"
	}
	return f
}

func failuresOf[T any](replies []reply[T]) []failure {
	all := []failure{}
	for _, r := range replies {
		if r.failure != nil {
			all = append(all, *r.failure)
		}
	}
	return all
}

// reportFailures names the nodes whose answers are missing, and returns the exit status for that.
func (s *session) reportFailures(failures []failure) error {
	nodesWith := map[failure][]string{}
	for _, f := range failures {
		cause := failure{Error: f.Error, Fix: f.Fix}
		nodesWith[cause] = append(nodesWith[cause], f.Node)
	}
	for _, cause := range slices.SortedFunc(maps.Keys(nodesWith), func(a, b failure) int { return cmp.Compare(a.Error, b.Error) }) {
		if s.notef("%s: no full answer from %s: %s", program, strings.Join(nodesWith[cause], ", "), cause.Error); cause.Fix != "" {
			s.notef("  fix: %s", cause.Fix)
		}
	}
	return failIf(len(failures) > 0)
}

// inParallel calls work for each number below count. On a terminal, it shows how far it is if that takes a while.
func (s *session) inParallel(what string, count int, work func(i int)) {
	var next, done atomic.Int64
	var workers sync.WaitGroup
	for range min(count, parallelism) {
		workers.Go(func() {
			for i := int(next.Add(1)) - 1; i < count; i = int(next.Add(1)) - 1 {
				work(i)
				done.Add(1)
			}
		})
	}
	defer s.showProgress(func() string { return fmt.Sprintf("%s: %d of %d", what, done.Load(), count) })()
	workers.Wait()
}

// showProgress keeps a line up to date until stop erases it. Elsewhere than on a terminal, it writes a line now and then.
func (s *session) showProgress(line func() string) (stop func()) {
	terminal, every := display.IsTerminal(s.errOut), 10*time.Second
	if terminal {
		every = 250 * time.Millisecond
	}
	ended, erased := make(chan struct{}), make(chan struct{})
	go func() {
		defer close(erased)
		const erase = "\r\x1b[K"
		for ticks := time.Tick(every); ; {
			select {
			case <-ticks:
				if terminal {
					fmt.Fprint(s.errOut, erase, line())
				} else {
					fmt.Fprintln(s.errOut, line())
				}
			case <-ended:
				if terminal {
					fmt.Fprint(s.errOut, erase)
				}
				return
			}
		}
	}()
	return func() {
		close(ended)
		<-erased
	}
}
