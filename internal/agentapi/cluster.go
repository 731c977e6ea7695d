//go:build linux

package agentapi

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"path/filepath"
	"time"

	"github.com/cleatnet/cleat/internal/base/program"
	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/ledger"
)

// The requests that need the API server.
const (
	// Ping has no body and no answer but an error.
	Ping Op = "ping"
	// GetPod takes a ledger.Pod, and is answered with a Pod.
	GetPod Op = "pod"
	// GetDefinition takes a Name, and is answered with a Definition.
	GetDefinition Op = "definition"
	// GetDevices takes a ledger.Pod, and is answered with the IDs of its devices by resource.
	GetDevices Op = "devices"
	// GetPodCIDRs takes a node's name, and is answered with prefixes. An agent that knows its own node's name uses that instead.
	GetPodCIDRs Op = "pod-cidrs"
	// RuleOutCalico fails if the cluster has policies or address blocks of Calico's own.
	RuleOutCalico Op = "rule-out-calico"
	// Annotate takes an Annotation, and PostEvent an Event.
	Annotate  Op = "annotate"
	PostEvent Op = "event"
	// Allocate takes an AllocateRequest, and is answered with an Allocation. Return takes a ReturnRequest.
	Allocate Op = "draw"
	Return   Op = "return"
)

// GetMultiNetwork is answered with a MultiNetwork.
const GetMultiNetwork Op = "multi-network"

// MultiNetwork is the agent's settings for pods with several networks.
type MultiNetwork struct {
	// Overrides are the keys of Multus's daemon-config.json, which replace the plugin's.
	Overrides map[string]json.RawMessage `json:"overrides,omitempty"`
	HotPlug   bool                       `json:"hotPlug,omitempty"`
	// Fronted says that the runtime calls a multus plugin first, so the network behind that must not attach the other networks again.
	Fronted bool `json:"fronted,omitempty"`
}

// Name is that of an object in a namespace.
type Name struct {
	Namespace string `json:"namespace"`
	Name      string `json:"name"`
}

func (n Name) String() string { return n.Namespace + "/" + n.Name }

// Pod is what plugins need to know of a pod.
type Pod struct {
	ledger.Pod
	// Annotations has only the annotations about networks.
	Annotations map[string]string `json:"annotations,omitempty"`
}

// Definition is a NetworkAttachmentDefinition.
type Definition struct {
	Config string `json:"config,omitempty"`
	// Resource names the kind of device that each attachment takes one of.
	Resource string `json:"resource,omitempty"`
}

// Annotation is a change to a pod's annotations.
type Annotation struct {
	Pod    ledger.Pod        `json:"pod"`
	Values map[string]string `json:"values"`
	// Provided, if set, has annotations that the pod must have for the change to be made. The answer then does not wait for it.
	Provided map[string]string `json:"provided,omitempty"`
}

// Event is a Kubernetes event to post for a pod.
type Event struct {
	Pod     ledger.Pod `json:"pod"`
	Warning bool       `json:"warning,omitempty"`
	Reason  string     `json:"reason"`
	Message string     `json:"message"`
}

// Span is the part of a subnet that addresses may be allocated from.
type Span struct {
	Subnet  netip.Prefix   `json:"subnet"`
	First   netip.Addr     `json:"first"`
	Last    netip.Addr     `json:"last"`
	Exclude []netip.Prefix `json:"exclude,omitempty"`
}

// AllocateRequest asks for one address of each span.
type AllocateRequest struct {
	Key   ledger.Key `json:"key"`
	Pod   ledger.Pod `json:"pod"`
	Spans []Span     `json:"spans"`
	// Network sets the pools apart from those of other networks with the same subnets.
	Network string `json:"network,omitempty"`
	// Exclusive keeps an address from being given twice by subnets that overlap.
	Exclusive bool `json:"exclusive,omitempty"`
	// Sticky keeps a StatefulSet pod's address for its successor.
	Sticky bool `json:"sticky,omitempty"`
}

// Allocation is the addresses, and the namespace of the pools that have them.
type Allocation struct {
	Addresses []netip.Prefix `json:"addresses"`
	Namespace string         `json:"namespace"`
}

// ReturnRequest frees the addresses that were allocated to an attachment.
type ReturnRequest struct {
	Key ledger.Key `json:"key"`
	ledger.Pooled
}

// Timeout is how long a plugin waits for an answer that needs the API server.
const Timeout = 10 * time.Second

// Cluster is a plugin's way to the API server: through the running agent, or else through `cleatd --once`.
type Cluster struct {
	RunDir string
	Access ledger.APIAccess
}

// Query is Ask for a request that needs the API server.
func Query[T any](c Cluster, op Op, body any, timeout time.Duration) (result T, err error) {
	result, err = Ask[T](c.RunDir, op, body, timeout)
	if c.Access.Kubeconfig == "" || !Unconnected(err) {
		return result, err
	}
	agent, found := program.Find("cleatd", append(filepath.SplitList(c.Access.Path), program.SystemDirs()...)...)
	if !found {
		return result, cni.TryAgainLater.Errorf("no agent with access to Kubernetes is running, "+
			"and cleatd is not in CNI_PATH %q to be run with the kubeconfig; install it there", c.Access.Path)
	}
	request, err := encode(op, body, timeout)
	if err != nil {
		return result, err
	}
	args := []string{"--once", "--kubeconfig-file=" + c.Access.Kubeconfig, "--kube-api-url=" + c.Access.Server}
	out, err := program.Command{Path: agent, Args: args, Stdin: request, Timeout: timeout + time.Second}.Run()
	var answer Answer
	if err := cmp.Or(err, json.Unmarshal(out, &answer)); err != nil {
		return result, cni.TryAgainLater.Errorf("ask the API server: %w", err)
	}
	return open[T](answer)
}

// Tell is Query for a request with no answer.
func (c Cluster) Tell(op Op, body any, timeout time.Duration) error {
	_, err := Query[struct{}](c, op, body, timeout)
	return err
}

// Unconnected reports whether an error says that no agent here has access to Kubernetes.
func Unconnected(err error) bool { return errors.Is(err, ErrNoAgent) || errors.Is(err, ErrNoCluster) }

// The errors that keep their identity across the socket.
var (
	ErrNoCluster = errors.New("cleatd has no access to Kubernetes; run it with --multi-network")
	ErrMissing   = errors.New("it does not exist")
	// ErrAPIServer starts the text of an error that the API server has caused.
	ErrAPIServer = errors.New("the API server")

	sentinels = map[string]error{"no-cluster": ErrNoCluster, "missing": ErrMissing, "api-server": ErrAPIServer}
)

// Reply returns the answer that carries a result or an error.
func Reply(result any, err error) (answer Answer) {
	if err == nil {
		answer.Body, err = json.Marshal(result)
	}
	if err == nil {
		return answer
	}
	answer = Answer{Error: err.Error(), Code: cni.CodeOf(err)}
	for kind, sentinel := range sentinels {
		if errors.Is(err, sentinel) {
			answer.Kind = kind
		}
	}
	return answer
}

type remoteError struct {
	text     string
	sentinel error
}

func (e remoteError) Error() string { return e.text }
func (e remoteError) Unwrap() error { return e.sentinel }

func open[T any](answer Answer) (result T, _ error) {
	if answer.Error != "" {
		return result, answer.Code.Errorf("%w", remoteError{answer.Error, sentinels[answer.Kind]})
	} else if err := json.Unmarshal(answer.Body, &result); err != nil {
		return result, fmt.Errorf("read cleatd's answer (is it of the same release?): %w", err)
	}
	return result, nil
}
