package nettest

import (
	"bytes"
	"cmp"
	"context"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"encoding/pem"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

// APIServerURL is where a LAN's API server listens.
const APIServerURL = "https://" + LANV4 + ":6443"

// APIServer is a real kube-apiserver with no controllers, so objects stay as they
// are written. Its methods take API paths, such as /api/v1/nodes, and bodies that
// encoding/json can encode. They are safe for concurrent use.
type APIServer struct {
	*Daemon
	// Kubeconfig is a file that makes its holder an administrator.
	Kubeconfig string

	token, authority string
	command          []string
	client           *http.Client
}

// StartAPIServer runs program, a kube-apiserver, on the gateway, whose etcd must be running.
func (l *LAN) StartAPIServer(program string, args ...string) *APIServer {
	l.t.Helper()
	dir := l.t.TempDir()
	s := &APIServer{Kubeconfig: filepath.Join(dir, "kubeconfig"), token: rand.Text()}
	// The server signs its own certificate, and writes it there.
	authority, key, tokens := filepath.Join(dir, "apiserver.crt"), filepath.Join(dir, "accounts.key"), filepath.Join(dir, "tokens.csv")
	signer, err := signingKey()
	if err != nil {
		l.t.Fatalf("make a key for service accounts: %v", err)
	}
	for path, text := range map[string]string{
		key: signer, tokens: s.token + ",admin,admin,system:masters\n",
		s.Kubeconfig: fmt.Sprintf(kubeconfig, APIServerURL, authority, s.token),
	} {
		if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
			l.t.Fatalf("%v", err)
		}
	}
	s.authority, s.command = authority, slices.Concat([]string{
		program,
		"--etcd-servers=" + EtcdURL, "--bind-address=" + LANV4, "--advertise-address=" + LANV4, "--cert-dir=" + dir,
		"--token-auth-file=" + tokens, "--authorization-mode=RBAC", "--service-cluster-ip-range=10.96.0.0/16",
		"--service-account-issuer=https://kubernetes.default.svc", "--service-account-key-file=" + key, "--service-account-signing-key-file=" + key,
		// The cache needs progress notifications that Debian's etcd 3.4 does not send.
		"--watch-cache=false",
		// These wait for controllers.
		"--disable-admission-plugins=ServiceAccount,TaintNodesByCondition",
	}, args)
	s.Start(l)
	return s
}

// Start runs the server, or runs it again after it has ended, and waits until it is ready.
func (s *APIServer) Start(l *LAN) {
	l.t.Helper()
	s.Daemon = l.Start([]string{"GOGC=300"}, s.command[0], s.command[1:]...)
	for deadline := time.Now().Add(Scaled(2 * time.Minute)); ; time.Sleep(250 * time.Millisecond) {
		if err := s.connect(l.Namespace); err == nil {
			l.t.Cleanup(s.client.CloseIdleConnections)
			return
		} else if s.Ended() || time.Now().After(deadline) {
			l.t.Fatalf("kube-apiserver is not ready: %v\n%s", err, s.Log())
		}
	}
}

const kubeconfig = `apiVersion: v1
kind: Config
clusters: [{name: lan, cluster: {server: %q, certificate-authority: %q}}]
users: [{name: admin, user: {token: %q}}]
contexts: [{name: lan, context: {cluster: lan, user: admin}}]
current-context: lan
`

func signingKey() (string, error) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return "", err
	}
	der, err := x509.MarshalECPrivateKey(key)
	return string(pem.EncodeToMemory(&pem.Block{Type: "EC PRIVATE KEY", Bytes: der})), err
}

// connect makes a client that dials from inside a namespace, and fails unless the server is ready.
func (s *APIServer) connect(from *Namespace) error {
	certificates, err := os.ReadFile(s.authority)
	if err != nil {
		return err
	}
	roots := x509.NewCertPool()
	roots.AppendCertsFromPEM(certificates)
	s.client = &http.Client{Timeout: commandTimeout, Transport: &http.Transport{
		TLSClientConfig: &tls.Config{RootCAs: roots}, MaxIdleConnsPerHost: writers, DisableCompression: true,
		DialContext: func(ctx context.Context, network, address string) (conn net.Conn, err error) {
			err = from.Do(func() error {
				conn, err = new(net.Dialer).DialContext(ctx, network, address)
				return err
			})
			return conn, err
		},
	}}
	if err = s.Get("/readyz", nil); err != nil {
		s.client.CloseIdleConnections()
	}
	return err
}

// Get decodes what is at a path into result, unless that is nil.
func (s *APIServer) Get(path string, result any) error {
	return s.Send(http.MethodGet, path, nil, result)
}

// Create adds an object to a collection.
func (s *APIServer) Create(collection string, object any) error {
	return s.Send(http.MethodPost, collection, object, nil)
}

// Token returns a service account's token that is bound to a pod, as a kubelet asks for one.
func (s *APIServer) Token(namespace, account, pod string) (string, error) {
	var answer struct{ Status struct{ Token string } }
	request := json.RawMessage(fmt.Sprintf(`{"spec": {"boundObjectRef": {"apiVersion": "v1", "kind": "Pod", "name": %q}}}`, pod))
	err := s.Send(http.MethodPost, "/api/v1/namespaces/"+namespace+"/serviceaccounts/"+account+"/token", request, &answer)
	return answer.Status.Token, err
}

// Patch applies a JSON merge patch, which every kind takes, to an object or its status.
func (s *APIServer) Patch(path string, change any) error {
	return s.Send(http.MethodPatch, path, change, nil)
}

// Delete removes an object or a whole collection. It waits for no kubelet.
func (s *APIServer) Delete(path string) error {
	return s.Send(http.MethodDelete, path, map[string]int{"gracePeriodSeconds": 0}, nil)
}

// As returns the server as the holder of another token sees it.
func (s *APIServer) As(token string) *APIServer {
	other := *s
	other.token = token
	return &other
}

// Send makes any request. body and result may be nil.
func (s *APIServer) Send(method, path string, body, result any) (err error) {
	var text []byte
	if body != nil {
		if text, err = json.Marshal(body); err != nil {
			return fmt.Errorf("%s %s: %w", method, path, err)
		}
	}
	request, err := http.NewRequest(method, APIServerURL+path, bytes.NewReader(text))
	if err != nil {
		return err
	}
	request.Header.Set("Authorization", "Bearer "+s.token)
	request.Header.Set("Content-Type", "application/json")
	if method == http.MethodPatch {
		request.Header.Set("Content-Type", "application/merge-patch+json")
	}
	answer, err := s.client.Do(request)
	if err != nil {
		return err
	}
	defer answer.Body.Close()
	switch text, err = io.ReadAll(answer.Body); {
	case err != nil:
		return fmt.Errorf("%s %s: %w", method, path, err)
	case answer.StatusCode >= http.StatusMultipleChoices:
		return fmt.Errorf("%s %s: %s: %s", method, path, answer.Status, text)
	case result != nil:
		return json.Unmarshal(text, result)
	}
	return nil
}

// writers is enough requests at once to keep a server busy.
const writers = 16

// InParallel calls write with each number below count, several at a time, until one fails.
func InParallel(count int, write func(i int) error) error {
	var next atomic.Int64
	var running sync.WaitGroup
	failures := make([]error, writers)
	for writer := range writers {
		running.Go(func() {
			for i := int(next.Add(1)) - 1; i < count; i = int(next.Add(1)) - 1 {
				if failures[writer] = write(i); failures[writer] != nil {
					next.Store(int64(count))
				}
			}
		})
	}
	running.Wait()
	return cmp.Or(failures...)
}
