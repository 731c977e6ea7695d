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
	"github.com/cleatnet/cleat/internal/ledger"
)

// requests answers what plugins ask of Kubernetes.
type requests struct {
	client           *kube.Client
	pods             *kube.Pods
	pools            *whereabouts.Pools
	node, kubeletDir string
	// postponed queues the work that no pod should have to wait for. If it is nil, that work is done at once.
	postponed chan func(context.Context) error
	// replacesCalico says that the agent serves Calico's own objects, so that they rule nothing out.
	replacesCalico bool

	mu sync.Mutex
	// calicoRuledOut is when the cluster was last found to have none of Calico's own objects.
	calicoRuledOut time.Time
}

func (o *options) newRequests(client *kube.Client, access kube.Access, node string) *requests {
	pods := &kube.Pods{Client: client}
	pools := whereabouts.New(pods, cmp.Or(o.poolNamespace, access.Namespace(), "kube-system"), ledger.FromEnvironment(), o.reclaimEvery)
	return &requests{client: client, pods: pods, pools: pools, node: node, kubeletDir: o.kubeletDir}
}

// handlers returns the socket's calls that need the API server. Their errors are worded for a plugin.
func (r *requests) handlers() map[agentapi.Op]agent.Handler {
	handlers := map[agentapi.Op]agent.Handler{
		agentapi.Ping:          func(ctx context.Context, _ agentapi.Request) (any, error) { return nil, r.client.Get(ctx, "/api", nil) },
		agentapi.RuleOutCalico: func(ctx context.Context, _ agentapi.Request) (any, error) { return nil, r.ruleOutCalico(ctx) },
		agentapi.GetPod:        agent.WithBody(r.pod),
		agentapi.GetDefinition: agent.WithBody(r.client.Definition),
		agentapi.GetDevices:    agent.WithBody(r.devices),
		agentapi.GetPodCIDRs:   agent.WithBody(r.podCIDRs),
		agentapi.Allocate:      agent.WithBody(r.allocate),
		agentapi.Annotate:      withoutResult(r.annotate),
		agentapi.PostEvent:     withoutResult(r.postEvent),
		agentapi.Return:        withoutResult(r.pools.Return),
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

func (r *requests) pod(ctx context.Context, pod ledger.Pod) (agentapi.Pod, error) {
	found, err := r.pods.Get(ctx, pod)
	return found.Answer(), err
}

func (r *requests) devices(ctx context.Context, pod ledger.Pod) (map[string][]string, error) {
	return devices.Of(ctx, r.kubeletDir, pod)
}

// podCIDRs goes by the plugin's name for the node only if the agent has none, as with --once.
func (r *requests) podCIDRs(ctx context.Context, node string) ([]netip.Prefix, error) {
	return r.client.PodCIDRs(ctx, cmp.Or(r.node, node))
}

func (r *requests) allocate(ctx context.Context, request agentapi.AllocateRequest) (agentapi.Allocation, error) {
	return r.pools.Allocate(ctx, request, r.node)
}

func (r *requests) postEvent(ctx context.Context, event agentapi.Event) error {
	return r.postpone(ctx, func(ctx context.Context) error { return r.pods.Post(ctx, event, r.node) })
}

func (r *requests) annotate(ctx context.Context, change agentapi.Annotation) error {
	if change.Provided != nil {
		return r.postpone(ctx, func(ctx context.Context) error { return r.pods.Annotate(ctx, change) })
	} else if err := r.pods.Annotate(ctx, change); err != nil {
		return fmt.Errorf("annotate pod %s: %w", change.Pod, err)
	}
	return nil
}

func (r *requests) ruleOutCalico(ctx context.Context) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.replacesCalico || time.Since(r.calicoRuledOut) < 5*time.Minute {
		return nil
	}
	err := r.client.RuleOutCalico(ctx)
	if err == nil {
		r.calicoRuledOut = time.Now()
	}
	return err
}

// postpone queues work, or drops it if the queue is full.
func (r *requests) postpone(ctx context.Context, work func(context.Context) error) error {
	if r.postponed == nil {
		return work(ctx)
	}
	select {
	case r.postponed <- work:
	default:
	}
	return nil
}

// runPostponed does the postponed work until ctx ends.
func (r *requests) runPostponed(ctx context.Context) error {
	for {
		select {
		case <-ctx.Done():
			return nil
		case work := <-r.postponed:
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
		if handle := o.newRequests(client, access, "").handlers()[request.Op]; handle != nil {
			result, err = handle(ctx, request)
		} else {
			err = agent.UnknownRequest(request.Op)
		}
	}
	return json.NewEncoder(os.Stdout).Encode(agentapi.Reply(result, kube.ForPlugin(err)))
}
