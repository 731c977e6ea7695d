package agent

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"log/slog"
	"os"
	"sync"
	"time"

	"github.com/cleatnet/cleat/internal/agent/multinetwork/devices"
	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/cluster/kube"
	"github.com/cleatnet/cleat/internal/cluster/whereabouts"
	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/ledger"
)

// questions answers what plugins ask of Kubernetes.
type questions struct {
	client           *kube.Client
	pods             *kube.Pods
	pools            *whereabouts.Pools
	node, kubeletDir string
	// later takes work that no pod should wait for. If nil, that is done at once.
	later chan func(context.Context) error

	mu sync.Mutex
	// calicoRuledOut is when the cluster was last found to have none of Calico's own objects.
	calicoRuledOut time.Time
}

func (o *options) newQuestions(client *kube.Client, node string) *questions {
	pods := &kube.Pods{Client: client}
	pools := whereabouts.New(pods, cmp.Or(o.poolNamespace, o.access.Namespace(), "kube-system"), ledger.FromEnvironment(), o.reclaimEvery)
	return &questions{client: client, pods: pods, pools: pools, node: node, kubeletDir: o.kubeletDir}
}

// with decodes a request's body for its handler.
func with[T, R any](request agentapi.Request, handle func(T) (R, error)) (any, error) {
	var body T
	if err := json.Unmarshal(request.Body, &body); err != nil {
		return nil, cni.DecodingFailure.Errorf("the request %s: %w", request.Op, err)
	}
	return handle(body)
}

type nothing = struct{}

func (q *questions) answer(ctx context.Context, request agentapi.Request) (result any, err error) {
	if q == nil {
		return nil, cni.TryAgainLater.Errorf("%w", agentapi.ErrNoCluster)
	}
	switch request.Op {
	case agentapi.Ping:
		err = q.client.Get(ctx, "/api", nil)
	case agentapi.GetPod:
		result, err = with(request, func(pod ledger.Pod) (agentapi.Pod, error) {
			found, err := q.pods.Get(ctx, pod)
			return found.Answer(), err
		})
	case agentapi.GetDefinition:
		result, err = with(request, func(name agentapi.Name) (agentapi.Definition, error) { return q.client.Definition(ctx, name) })
	case agentapi.GetDevices:
		result, err = with(request, func(pod ledger.Pod) (map[string][]string, error) { return devices.Of(ctx, q.kubeletDir, pod) })
	case agentapi.GetPodCIDRs:
		result, err = with(request, func(name string) (any, error) { return q.client.PodCIDRs(ctx, cmp.Or(q.node, name)) })
	case agentapi.RuleOutCalico:
		err = q.ruleOutCalico(ctx)
	case agentapi.Annotate:
		result, err = with(request, func(change agentapi.Annotation) (nothing, error) { return nothing{}, q.annotate(ctx, change) })
	case agentapi.PostEvent:
		result, err = with(request, func(event agentapi.Event) (nothing, error) {
			return nothing{}, q.postpone(ctx, func(ctx context.Context) error { return q.pods.Post(ctx, event, q.node) })
		})
	case agentapi.Allocate:
		result, err = with(request, func(draw agentapi.AllocateRequest) (agentapi.Allocation, error) {
			return q.pools.Allocate(ctx, draw, q.node)
		})
	case agentapi.Return:
		result, err = with(request, func(given agentapi.ReturnRequest) (nothing, error) { return nothing{}, q.pools.Return(ctx, given) })
	default:
		return nil, fmt.Errorf("cleatd does not know the request %.40q; upgrade it", request.Op)
	}
	return result, kube.ForPlugin(err)
}

func (q *questions) annotate(ctx context.Context, change agentapi.Annotation) error {
	if change.Provided != nil {
		return q.postpone(ctx, func(ctx context.Context) error { return q.pods.Annotate(ctx, change) })
	} else if err := q.pods.Annotate(ctx, change); err != nil {
		return fmt.Errorf("annotate pod %s: %w", change.Pod, err)
	}
	return nil
}

func (q *questions) ruleOutCalico(ctx context.Context) error {
	q.mu.Lock()
	defer q.mu.Unlock()
	if time.Since(q.calicoRuledOut) < 5*time.Minute {
		return nil
	}
	err := q.client.RuleOutCalico(ctx)
	if err == nil {
		q.calicoRuledOut = time.Now()
	}
	return err
}

// postpone drops the work if too much is waiting.
func (q *questions) postpone(ctx context.Context, work func(context.Context) error) error {
	if q.later == nil {
		return work(ctx)
	}
	select {
	case q.later <- work:
	default:
	}
	return nil
}

// catchUp does the postponed work until ctx ends.
func (q *questions) catchUp(ctx context.Context) {
	for {
		select {
		case <-ctx.Done():
			return
		case work := <-q.later:
			brief, cancel := context.WithTimeout(ctx, agentapi.Timeout)
			if err := work(brief); err != nil {
				slog.Debug("could not tell the API server", "error", err)
			}
			cancel()
		}
	}
}

// answerOnce serves a plugin on a node where no agent has access to Kubernetes.
func (o *options) answerOnce(ctx context.Context) error {
	var request agentapi.Request
	if err := json.NewDecoder(io.LimitReader(os.Stdin, maxRequestBytes)).Decode(&request); err != nil {
		return fmt.Errorf("--once is for Cleat's plugins, which send a request on stdin: %w", err)
	}
	ctx, cancel := context.WithTimeout(ctx, min(request.Timeout, callTimeout))
	defer cancel()
	var result any
	client, err := kube.Connect(o.access)
	if err == nil {
		result, err = o.newQuestions(client, "").answer(ctx, request)
	}
	return json.NewEncoder(os.Stdout).Encode(agentapi.Reply(result, kube.ForPlugin(err)))
}

// checkCluster fails if Cleat must not become the cluster's network.
func (o *options) checkCluster(ctx context.Context) error {
	if err := o.enterHost(); err != nil {
		return err
	}
	client, err := kube.Connect(o.access)
	if err != nil {
		return err
	}
	// An API server that is away is waited for, and not taken for a refusal.
	for {
		err := kube.ForPlugin(client.RuleOutCalico(ctx))
		if cni.CodeOf(err) != cni.TryAgainLater || ctx.Err() != nil {
			return err
		}
		slog.Warn("waiting", "reason", err)
		time.Sleep(time.Second)
	}
}
