// Package conformance tests Cleat against sigs.k8s.io/network-policy-api. It is a Go module of its own, so that Cleat
// does not depend on that one. TestConformance in ../e2e runs it on a new cluster, which $KUBECONFIG names.
package conformance

import (
	"flag"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	"sigs.k8s.io/controller-runtime/pkg/client"
	api "sigs.k8s.io/network-policy-api/apis/v1beta1"
	"sigs.k8s.io/yaml"
)

var (
	apiCRD   = flag.String("api-crd", "", "the `file` of the API's own experimental CustomResourceDefinition")
	chartCRD = flag.String("chart-crd", "", "the `file` of the chart's")
	timeout  = flag.Duration("wait", 3*time.Minute, "how long to wait for any one thing to happen")
)

type cluster struct {
	client.Client
	config *rest.Config
}

func connect(t *testing.T) cluster {
	t.Helper()
	path := os.Getenv("KUBECONFIG")
	require.NotEmpty(t, path, "these tests need the cluster that `make e2e` starts")
	config, err := clientcmd.BuildConfigFromFlags("", path)
	require.NoError(t, err)
	config.QPS = -1 // No limit.
	c, err := client.New(config, client.Options{})
	require.NoError(t, err)
	require.NoError(t, api.Install(c.Scheme()))
	return cluster{c, config}
}

func parse(t *testing.T, text []byte) *unstructured.Unstructured {
	t.Helper()
	object := new(unstructured.Unstructured)
	require.NoError(t, yaml.Unmarshal(text, object))
	return object
}

func read(t *testing.T, path string) *unstructured.Unstructured {
	t.Helper()
	text, err := os.ReadFile(path)
	require.NoError(t, err)
	return parse(t, text)
}

// define installs a CustomResourceDefinition, unless the cluster has it, and waits until its kind is served.
func (c cluster) define(t *testing.T, crd *unstructured.Unstructured) {
	t.Helper()
	require.NoError(t, client.IgnoreAlreadyExists(c.Create(t.Context(), crd)))
	group, _, err := unstructured.NestedString(crd.Object, "spec", "group")
	require.NoError(t, err)
	require.Eventually(t, func() bool {
		var all unstructured.UnstructuredList
		all.SetAPIVersion(group + "/v1beta1")
		all.SetKind("ClusterNetworkPolicyList")
		return c.List(t.Context(), &all) == nil
	}, *timeout, 100*time.Millisecond, "the API server does not serve %s", crd.GetName())
}
