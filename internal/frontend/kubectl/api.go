package kubectl

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/kubernetes/scheme"
	"k8s.io/client-go/metadata"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/pager"
	"k8s.io/client-go/tools/remotecommand"
	"k8s.io/streaming/pkg/httpstream"

	"github.com/cleatnet/cleat/internal/base/release"
)

// api is the connection to the API server. The generated clients would double the time that the program takes to build.
type api struct {
	config   *rest.Config
	rest     *rest.RESTClient
	metadata metadata.Interface
	// timeout limits each request, and the answer of each node.
	timeout time.Duration
}

func (s *session) connect() (err error) {
	loaded, err := s.flags.ToRESTConfig()
	if err != nil {
		return fmt.Errorf("read the kubeconfig: %w", err)
	}
	config := rest.CopyConfig(loaded)
	s.api = &api{config: config, timeout: cmp.Or(config.Timeout, 45*time.Second)}
	// The server has its own means of slowing a client down.
	config.UserAgent, config.QPS, config.Timeout = "kubectl-cleat/"+release.Version, -1, s.timeout
	config.NegotiatedSerializer, config.ContentType = scheme.Codecs.WithoutConversion(), runtime.ContentTypeProtobuf
	client, err := rest.HTTPClientFor(config)
	if err != nil {
		return fmt.Errorf("prepare the API server's credentials: %w", err)
	}
	if s.rest, err = rest.UnversionedRESTClientForConfigAndClient(config, client); err == nil {
		s.metadata, err = metadata.NewForConfigAndClient(config, client)
	}
	return err
}

// collection is a kind of object, in one namespace or in all.
type collection struct{ apiVersion, resource, namespace string }

func pods(namespace string) collection     { return collection{"v1", "pods", namespace} }
func services(namespace string) collection { return collection{"v1", "services", namespace} }

var (
	nodes      = collection{"v1", "nodes", ""}
	namespaces = collection{"v1", "namespaces", ""}
)

func (a *api) request(verb string, c collection) *rest.Request {
	root := "/apis"
	if c.apiVersion == "v1" {
		root = "/api"
	}
	return a.rest.Verb(verb).AbsPath(root, c.apiVersion).NamespaceIfScoped(c.namespace, c.namespace != "").Resource(c.resource)
}

// list returns a collection's objects, which it reads in pages.
func list[T any](ctx context.Context, a *api, c collection, options metav1.ListOptions) ([]*T, error) {
	return listPages[T](ctx, c, options, func(ctx context.Context, page metav1.ListOptions) (runtime.Object, error) {
		return a.request(http.MethodGet, c).SpecificallyVersionedParams(&page, metav1.ParameterCodec, metav1.SchemeGroupVersion).Do(ctx).Get()
	})
}

// listMetadata is list for only the objects' metadata.
func (a *api) listMetadata(ctx context.Context, c collection, options metav1.ListOptions) ([]*metav1.PartialObjectMetadata, error) {
	resource := a.metadata.Resource(schema.FromAPIVersionAndKind(c.apiVersion, "").GroupVersion().WithResource(c.resource))
	return listPages[metav1.PartialObjectMetadata](ctx, c, options, func(ctx context.Context, page metav1.ListOptions) (runtime.Object, error) {
		return resource.Namespace(c.namespace).List(ctx, page)
	})
}

func listPages[T any](ctx context.Context, c collection, options metav1.ListOptions, page pager.ListPageFunc) (all []*T, _ error) {
	err := pager.New(page).EachListItem(ctx, options, func(object runtime.Object) error {
		all = append(all, any(object).(*T))
		return nil
	})
	if err != nil {
		return nil, fmt.Errorf("list the %s: %w", c.resource, err)
	}
	return all, nil
}

func (a *api) get(ctx context.Context, c collection, name string, into runtime.Object) error {
	return a.request(http.MethodGet, c).Name(name).Do(ctx).Into(into)
}

// create replaces the object with what the server has stored.
func (a *api) create(ctx context.Context, c collection, object runtime.Object) error {
	version, _ := schema.ParseGroupVersion(c.apiVersion)
	body, err := runtime.Encode(scheme.Codecs.LegacyCodec(version), object)
	if err != nil {
		return err
	}
	return a.request(http.MethodPost, c).SetHeader("Content-Type", runtime.ContentTypeJSON).Body(body).Do(ctx).Into(object)
}

// container is somewhere to run a command.
type container struct{ namespace, pod, name string }

// exec runs a command of Cleat's. stdin may be nil.
func (a *api) exec(ctx context.Context, in container, args []string, stdin io.Reader, stdout io.Writer) error {
	options := corev1.PodExecOptions{Container: in.name, Command: append([]string{"/cleat"}, args...), Stdin: stdin != nil, Stdout: true, Stderr: true}
	address := a.request(http.MethodPost, pods(in.namespace)).Name(in.pod).SubResource("exec").
		SpecificallyVersionedParams(&options, scheme.ParameterCodec, corev1.SchemeGroupVersion).Timeout(0).URL()
	var stderr bytes.Buffer
	streams := remotecommand.StreamOptions{Stdin: stdin, Stdout: stdout, Stderr: &stderr}
	executor, err := remotecommand.NewWebSocketExecutor(a.config, http.MethodGet, address.String())
	if err == nil {
		err = executor.StreamWithContext(ctx, streams)
	}
	// As for kubectl, that is an API server before Kubernetes 1.30, or a proxy.
	if httpstream.IsUpgradeFailure(err) || httpstream.IsHTTPSProxyError(err) {
		if executor, err = remotecommand.NewSPDYExecutor(a.config, http.MethodPost, address); err == nil {
			err = executor.StreamWithContext(ctx, streams)
		}
	}
	if err != nil && ctx.Err() == nil && stderr.Len() > 0 {
		line, _, _ := strings.Cut(stderr.String(), "\n")
		return errors.New(line)
	}
	return err
}
