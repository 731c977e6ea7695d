package agent

import (
	"context"
	"log/slog"
	"os"
	"time"

	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/cluster"
	"github.com/cleatnet/cleat/internal/cluster/calico"
	"github.com/cleatnet/cleat/internal/cluster/kube"
)

// Kubernetes is the agent's one connection to the API server, which all features share.
type Kubernetes struct {
	Client   *kube.Client
	NodeName string
	// Nodes is the one watch of the cluster's nodes. If Options.JoinsKubernetes is false, the feature that needs it must run it.
	Nodes *kube.Registry
	// Calico is nil unless Options.JoinsCalico is true.
	Calico *calico.Cluster
}

// Kubernetes connects when it is first called. It may be called only during Setup.
func (a *Agent) Kubernetes() (*Kubernetes, error) {
	if a.kubernetes != nil {
		return a.kubernetes, nil
	}
	client, err := kube.Connect(a.Options.Access)
	if err != nil {
		return nil, err
	}
	name, err := nodeName(client)
	if err != nil {
		return nil, err
	}
	var config cluster.Config
	if loaded := a.Snapshot().Config; loaded != nil {
		config = *loaded
	}
	nodes, err := kube.NewRegistry(client, name, a.Options.AnnotationPrefix, config)
	if err != nil {
		return nil, err
	}
	a.kubernetes = &Kubernetes{Client: client, NodeName: name, Nodes: nodes}
	loops := []func(context.Context){client.Probe, a.logContact}
	if a.Options.JoinsCalico() {
		a.kubernetes.Calico = calico.NewCluster(client, nodes)
		loops = append(loops, a.kubernetes.Calico.Follow)
	}
	for _, run := range loops {
		a.AddTask(Task{OnStandby: true, BeforeValidation: true, Run: func(ctx context.Context) error {
			run(ctx)
			return nil
		}})
	}
	return a.kubernetes, nil
}

func nodeName(client *kube.Client) (string, error) {
	if name := os.Getenv("NODE_NAME"); name != "" {
		return name, nil
	} else if pod, namespace := os.Getenv("POD_NAME"), os.Getenv("POD_NAMESPACE"); pod != "" && namespace != "" {
		return client.NodeOf(context.Background(), namespace, pod)
	}
	return "", cluster.Errorf("NODE_NAME", "it is not set; set it to this node's name in Kubernetes, or set POD_NAME and POD_NAMESPACE")
}

// Contact says how current the agent's view of Kubernetes is. It is nil if no feature has connected.
func (a *Agent) Contact() *agentapi.Contact {
	if a.kubernetes == nil {
		return nil
	}
	last, err := a.kubernetes.Client.LastContact()
	contact := &agentapi.Contact{Last: last.UTC()}
	if err != nil {
		contact.Lost = err.Error()
	}
	return contact
}

// logContact logs when the API server is lost, every few minutes while that lasts, and when it is back.
func (a *Agent) logContact(ctx context.Context) {
	const checkEvery, repeatEvery = time.Second, 5 * time.Minute
	for warned := (time.Time{}); ; {
		select {
		case <-ctx.Done():
			return
		case <-time.After(checkEvery):
		}
		switch contact := a.Contact(); {
		case contact.Lost != "" && time.Since(warned) > repeatEvery:
			slog.Warn("going on with what is known of the cluster, since " + contact.String())
			warned = time.Now()
		case contact.Lost == "" && !warned.IsZero():
			slog.Info("following the API server again")
			warned = time.Time{}
		}
	}
}
