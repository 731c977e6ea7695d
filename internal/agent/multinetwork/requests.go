package multinetwork

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"log/slog"
	"net/netip"
	"os"
	"sync"
	"time"

	"github.com/cleatnet/cleat/internal/agent"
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

func (o *options) newQuestions(client *kube.Client, access kube.Access, node string) *questions {
	pods := &kube.Pods{Client: client}
	pools := whereabouts.New(pods, cmp.Or(o.poolNamespace, access.Namespace(), "kube-system"), ledger.FromEnvironment(), o.reclaimEvery)
	return &questions{client: client, pods: pods, pools: pools, node: node, kubeletDir: o.kubeletDir}
}

// handlers returns the socket's calls that need the API server. Their errors are worded for a plugin.
func (q *questions) handlers() map[agentapi.Op]agent.Handler {
	handlers := map[agentapi.Op]agent.Handler{
		agentapi.Ping:          func(ctx context.Context, _ agentapi.Request) (any, error) { return nil, q.client.Get(ctx, "/api", nil) },
		agentapi.RuleOutCalico: func(ctx context.Context, _ agentapi.Request) (any, error) { return nil, q.ruleOutCalico(ctx) },
		agentapi.GetPod:        agent.WithBody(q.pod),
		agentapi.GetDefinition: agent.WithBody(q.client.Definition),
		agentapi.GetDevices:    agent.WithBody(q.devices),
		agentapi.GetPodCIDRs:   agent.WithBody(q.podCIDRs),
		agentapi.Allocate:      agent.WithBody(q.allocate),
		agentapi.Annotate:      withoutResult(q.annotate),
		agentapi.PostEvent:     withoutResult(q.postEvent),
		agentapi.Return:        withoutResult(q.pools.Return),
	}
	for op, handle := range handlers {
		handlers[op] = func(ctx context.Context, request agentapi.Request) (any, error) {
			result, err := handle(ctx, request)
			return result, kube.ForPlugin(err)
		}
	}
	return handlers
}

func withoutResult[T any](handle func(context.Context, T) error) agent.Handler {
	return agent.WithBody(func(ctx context.Context, body T) (struct{}, error) { return struct{}{}, handle(ctx, body) })
}

func (q *questions) pod(ctx context.Context, pod ledger.Pod) (agentapi.Pod, error) {
	found, err := q.pods.Get(ctx, pod)
	return found.Answer(), err
}

func (q *questions) devices(ctx context.Context, pod ledger.Pod) (map[string][]string, error) {
	return devices.Of(ctx, q.kubeletDir, pod)
}

// podCIDRs goes by the plugin's name for the node only if the agent has none, as with --once.
func (q *questions) podCIDRs(ctx context.Context, node string) ([]netip.Prefix, error) {
	return q.client.PodCIDRs(ctx, cmp.Or(q.node, node))
}

func (q *questions) allocate(ctx context.Context, request agentapi.AllocateRequest) (agentapi.Allocation, error) {
	return q.pools.Allocate(ctx, request, q.node)
}

func (q *questions) postEvent(ctx context.Context, event agentapi.Event) error {
	return q.postpone(ctx, func(ctx context.Context) error { return q.pods.Post(ctx, event, q.node) })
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
func (q *questions) catchUp(ctx context.Context) error {
	for {
		select {
		case <-ctx.Done():
			return nil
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
func (o *options) answerOnce(ctx context.Context, access kube.Access) error {
	var request agentapi.Request
	if err := json.NewDecoder(io.LimitReader(os.Stdin, agent.MaxRequestBytes)).Decode(&request); err != nil {
		return fmt.Errorf("--once is for Cleat's plugins, which send a request on stdin: %w", err)
	}
	ctx, cancel := context.WithTimeout(ctx, min(request.Timeout, agent.CallTimeout))
	defer cancel()
	var result any
	client, err := kube.Connect(access)
	if err == nil {
		if handle := o.newQuestions(client, access, "").handlers()[request.Op]; handle != nil {
			result, err = handle(ctx, request)
		} else {
			err = agent.UnknownRequest(request.Op)
		}
	}
	return json.NewEncoder(os.Stdout).Encode(agentapi.Reply(result, kube.ForPlugin(err)))
}

// checkCluster fails if Cleat must not become the cluster's network.
func checkCluster(ctx context.Context, o *agent.Options) error {
	if err := o.EnterHost(); err != nil {
		return err
	}
	client, err := kube.Connect(o.Access)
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
