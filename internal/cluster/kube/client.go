// Package kube keeps the cluster's shared state in the Kubernetes API.
//
// client-go supplies credentials, transport and the reflector. Objects are decoded into structs
// that have only the fields in use: a node's list of images alone can take 20 KB,
// and the API's own types would double the agent's size.
package kube

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"path/filepath"
	"strings"
	"sync/atomic"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/runtime/serializer"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
)

// AccountDir is where a pod finds its service account.
const AccountDir = "/var/run/secrets/kubernetes.io/serviceaccount"

// requestTimeout bounds all but watches.
const requestTimeout = 30 * time.Second

// Access is how to reach the API server.
type Access struct {
	// Server, if set, overrides the address.
	Server, Kubeconfig string
	// Account is a directory with a service account, and Service the address that a pod is given. They are used only if there
	// is no Kubeconfig.
	Account, Service string
}

// Namespace returns the namespace of the kubeconfig's context, if it names one.
func (access Access) Namespace() string {
	if config, err := clientcmd.LoadFromFile(access.Kubeconfig); err == nil && config.Contexts[config.CurrentContext] != nil {
		return config.Contexts[config.CurrentContext].Namespace
	}
	return ""
}

// Client is a connection to the API server.
type Client struct {
	access  Access
	rest    atomic.Pointer[rest.RESTClient]
	contact contact
}

// Connect reads the credentials, and sends nothing.
func Connect(access Access) (*Client, error) {
	c := &Client{access: access}
	client, err := access.connect()
	c.rest.Store(client)
	return c, err
}

// authorized tries once more, with the credentials read afresh, if the server rejects the current ones.
func (c *Client) authorized(try func(*rest.RESTClient) error) error {
	err := try(c.rest.Load())
	if !apierrors.IsUnauthorized(err) {
		return err
	}
	fresh, connectErr := c.access.connect()
	if connectErr != nil {
		return errors.Join(err, connectErr)
	}
	c.rest.Store(fresh)
	return try(fresh)
}

func (access Access) connect() (*rest.RESTClient, error) {
	config := &rest.Config{Host: access.Server}
	var err error
	switch {
	case access.Kubeconfig != "":
		if config, err = clientcmd.BuildConfigFromFlags(access.Server, access.Kubeconfig); err != nil {
			return nil, fmt.Errorf("read the kubeconfig %s: %w", access.Kubeconfig, err)
		}
	case access.Account != "" && access.Server+access.Service != "":
		config.BearerTokenFile, config.CAFile = filepath.Join(access.Account, "token"), filepath.Join(access.Account, "ca.crt")
		if config.Host == "" {
			config.Host = "https://" + access.Service
		}
	case access.Server == "":
		return nil, fmt.Errorf("there is no service account in %s; run in a pod, or give --kubeconfig-file", AccountDir)
	}
	scheme := runtime.NewScheme()
	metav1.AddToGroupVersion(scheme, schema.GroupVersion{Version: "v1"})
	config.NegotiatedSerializer = serializer.NewCodecFactory(scheme).WithoutConversion()
	// The server has its own means of slowing a client down.
	config.UserAgent, config.QPS = "cleatd", -1
	client, err := rest.UnversionedRESTClientFor(config)
	if err != nil {
		return nil, fmt.Errorf("prepare the API server's credentials: %w", err)
	}
	return client, nil
}

// Meta is the part of an object's metadata that is always of use.
type Meta struct {
	Name            string `json:"name,omitempty"`
	Namespace       string `json:"namespace,omitempty"`
	UID             string `json:"uid,omitempty"`
	ResourceVersion string `json:"resourceVersion,omitempty"`
}

// do sends a request, and decodes the answer into result unless that is nil.
func (c *Client) do(ctx context.Context, result any, request func(*rest.RESTClient) *rest.Request) error {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	return c.authorized(func(client *rest.RESTClient) error {
		answer := request(client).Do(ctx)
		if err := answer.Error(); err != nil || result == nil {
			return err
		}
		body, _ := answer.Raw()
		return json.Unmarshal(body, result)
	})
}

// Get reads the object at a path.
func (c *Client) Get(ctx context.Context, path string, result any) error {
	return c.do(ctx, result, func(client *rest.RESTClient) *rest.Request { return client.Get().AbsPath(path) })
}

func (c *Client) send(ctx context.Context, path string, object, result any, verb func(*rest.RESTClient) *rest.Request) error {
	body, err := json.Marshal(object)
	if err != nil {
		return err
	}
	return c.do(ctx, result, func(client *rest.RESTClient) *rest.Request { return verb(client).AbsPath(path).Body(body) })
}

// Patch merges a change into the object at a path. The entries of a built-in kind's lists are merged by their keys.
func (c *Client) Patch(ctx context.Context, path string, change, result any) error {
	kind := types.MergePatchType
	if strings.HasPrefix(path, "/api/") {
		kind = types.StrategicMergePatchType
	}
	return c.send(ctx, path, change, result, func(client *rest.RESTClient) *rest.Request { return client.Patch(kind) })
}

func asJSON(verb string) func(*rest.RESTClient) *rest.Request {
	return func(client *rest.RESTClient) *rest.Request {
		return client.Verb(verb).SetHeader("Content-Type", runtime.ContentTypeJSON)
	}
}

// Create adds an object to the collection at a path.
func (c *Client) Create(ctx context.Context, path string, object any) error {
	return c.send(ctx, path, object, nil, asJSON(http.MethodPost))
}

// Update replaces the object at a path.
func (c *Client) Update(ctx context.Context, path string, object any) error {
	return c.send(ctx, path, object, nil, asJSON(http.MethodPut))
}

// Delete removes the object at a path, if it is still the one with that UID.
func (c *Client) Delete(ctx context.Context, path, uid string) error {
	return c.send(ctx, path, metav1.NewPreconditionDeleteOptions(uid), nil, asJSON(http.MethodDelete))
}

// CreateAndRead is Create, and decodes the object as the server has stored it.
func (c *Client) CreateAndRead(ctx context.Context, path string, object, result any) error {
	return c.send(ctx, path, object, result, asJSON(http.MethodPost))
}

// UpdateAndRead is Update, and decodes the object as the server has stored it.
func (c *Client) UpdateAndRead(ctx context.Context, path string, object, result any) error {
	return c.send(ctx, path, object, result, asJSON(http.MethodPut))
}

// DeleteVersion removes the object at a path. It fails with a conflict if the object has changed since it was seen.
func (c *Client) DeleteVersion(ctx context.Context, path string, seen Meta) error {
	options := metav1.NewPreconditionDeleteOptions(seen.UID)
	options.Preconditions.ResourceVersion = &seen.ResourceVersion
	return c.send(ctx, path, options, nil, asJSON(http.MethodDelete))
}

func get(client *rest.RESTClient, path string, query map[string]string) *rest.Request {
	request := client.Get().AbsPath(path)
	for name, value := range query {
		if value != "" {
			request.Param(name, value)
		}
	}
	return request
}

// stream lists or watches a collection. It waits as long as the server's Retry-After says, within the timeout.
func (c *Client) stream(ctx context.Context, path string, options metav1.ListOptions, timeout time.Duration) (io.ReadCloser, error) {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	var body io.ReadCloser
	if err := c.authorized(func(client *rest.RESTClient) (err error) {
		body, err = client.Get().AbsPath(path).SpecificallyVersionedParams(&options,
			metav1.ParameterCodec, metav1.SchemeGroupVersion).Stream(ctx)
		return err
	}); err != nil {
		cancel()
		return nil, err
	}
	return timedBody{body, cancel}, nil
}

type timedBody struct {
	io.ReadCloser
	cancel context.CancelFunc
}

func (b timedBody) Close() error {
	defer b.cancel()
	return b.ReadCloser.Close()
}
