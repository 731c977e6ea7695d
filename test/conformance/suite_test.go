package conformance

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/kubernetes"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/network-policy-api/conformance/tests"
	"sigs.k8s.io/network-policy-api/conformance/utils/config"
	"sigs.k8s.io/network-policy-api/conformance/utils/suite"
)

// requestTimeout is spent twice on each denial. The suite repeats a probe until it has the right result, and then once more
// with no retry, so an answer must never be this late. ../bed/agnhost does not count the time that a busy machine takes from it.
const requestTimeout = 200 * time.Millisecond

func TestSuite(t *testing.T) {
	c := connect(t)
	c.define(t, read(t, *apiCRD))
	clientSet, err := kubernetes.NewForConfig(c.config)
	require.NoError(t, err)
	s := suite.New(suite.Options{
		Client: c.Client, ClientSet: clientSet, KubeConfig: *c.config, EnableAllSupportedFeatures: true,
		TimeoutConfig: config.TimeoutConfig{
			RequestTimeout: requestTimeout, PokeInterval: 100 * time.Millisecond,
			PokeTimeout: *timeout, CreateTimeout: *timeout, DeleteTimeout: *timeout, GetTimeout: *timeout, NamespacesMustBeReady: 2 * *timeout,
		},
	})
	s.Setup(t)
	c.requireSeveralNodes(t)
	s.Run(t, tests.ConformanceTests)
}

// requireSeveralNodes makes sure that some of the suite's probes cross the overlay.
func (c cluster) requireSeveralNodes(t *testing.T) {
	t.Helper()
	var pods corev1.PodList
	require.NoError(t, c.List(t.Context(), &pods, client.HasLabels{"conformance-house"}))
	nodes := map[string]bool{}
	for _, pod := range pods.Items {
		if !pod.Spec.HostNetwork {
			nodes[pod.Spec.NodeName] = true
		}
	}
	require.Greater(t, len(nodes), 1, "the suite's pods are all on one node")
}
