//go:build e2e

package api

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"errors"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httputil"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

// intercept shows each answer of the API server to see before the node's agent gets it, and returns the agent's flag for that.
func (n *node) intercept(see func(answer *http.Response) error) (flag string) {
	n.site.Helper()
	authority, err := os.ReadFile(filepath.Join(filepath.Dir(server.Kubeconfig), "apiserver.crt"))
	must(err)
	roots := x509.NewCertPool()
	roots.AppendCertsFromPEM(authority)
	transport := &http.Transport{TLSClientConfig: &tls.Config{RootCAs: roots}, DialContext: func(ctx context.Context, network, address string) (conn net.Conn, err error) {
		err = lan.Do(func() error { conn, err = new(net.Dialer).DialContext(ctx, network, address); return err })
		return conn, err
	}}
	proxy := &http.Server{Handler: &httputil.ReverseProxy{
		Transport: transport, ErrorLog: log.New(io.Discard, "", 0), ModifyResponse: see,
		Rewrite: func(r *httputil.ProxyRequest) {
			r.Out.URL.Scheme, r.Out.URL.Host, _ = strings.Cut(nettest.APIServerURL, "://")
			r.Out.Header.Set("Authorization", "Bearer "+n.token)
		},
	}}
	var listener net.Listener
	n.Must(func() (err error) { listener, err = net.Listen("tcp", "127.0.0.1:0"); return err })
	go func() { _ = proxy.Serve(listener) }()
	n.site.Cleanup(func() { _ = proxy.Close(); transport.CloseIdleConnections() })
	return "--kube-api-url=http://" + listener.Addr().String()
}

// interceptAgent shows each answer of the node's agent to see before its caller gets it.
func (n *node) interceptAgent(see func(agentapi.Answer)) {
	n.site.Helper()
	socket := agentapi.SocketPath("/run/cleat")
	var listener net.Listener
	n.Must(func() (err error) { listener, err = net.Listen("unix", socket+".new"); return err })
	// The path is never missing, or the agent would make its socket again.
	n.Sh("ln %[1]s %[1]s.real; mv %[1]s.new %[1]s", socket)
	listener.(*net.UnixListener).SetUnlinkOnClose(false) // The path is the node's.
	n.site.Cleanup(func() { _ = listener.Close() })
	relay := func(caller net.Conn) {
		defer caller.Close()
		var agent net.Conn
		if n.Do(func() (err error) { agent, err = net.Dial("unix", socket+".real"); return err }) != nil {
			return
		}
		defer agent.Close()
		go func() { _, _ = io.Copy(agent, caller) }()
		if answer := (agentapi.Answer{}); json.NewDecoder(agent).Decode(&answer) == nil {
			see(answer)
			_ = json.NewEncoder(caller).Encode(answer)
		}
	}
	go func() {
		for caller, err := listener.Accept(); err == nil; caller, err = listener.Accept() {
			go relay(caller)
		}
	}()
}

// gatedBody holds back what it has read while the gate is locked.
type gatedBody struct {
	io.ReadCloser
	gate *sync.RWMutex
}

func (b gatedBody) Read(into []byte) (int, error) {
	size, err := b.ReadCloser.Read(into)
	b.gate.RLock()
	defer b.gate.RUnlock()
	return size, err
}

// slowWatches returns the flag for an agent whose watches of a resource, or with "" of all, bring nothing from hold until release.
func (n *node) slowWatches(resource string) (flag string, hold func() (release func())) {
	n.site.Helper()
	gate := new(sync.RWMutex)
	flag = n.intercept(func(answer *http.Response) error {
		if url := answer.Request.URL; url.Query().Has("watch") && strings.HasSuffix(url.Path, resource) {
			answer.Body = gatedBody{answer.Body, gate}
		}
		return nil
	})
	return flag, func() func() {
		gate.Lock()
		release := sync.OnceFunc(gate.Unlock)
		n.site.Cleanup(release)
		return release
	}
}

// failingPolicyReads returns the flag for an agent whose watch of a resource brings no change,
// and whose reads of the site's policies fail while overloaded is set.
func (n *node) failingPolicyReads(unwatched string) (flag string, overloaded *atomic.Bool) {
	n.site.Helper()
	overloaded = new(atomic.Bool)
	return n.intercept(func(answer *http.Response) error {
		if url := answer.Request.URL; url.Query().Has("watch") && strings.HasSuffix(url.Path, "/"+unwatched) {
			if _ = answer.Body.Close(); url.Query().Has("sendInitialEvents") {
				return errors.New("the list must not come as a watch")
			}
			silent, end := io.Pipe()
			context.AfterFunc(answer.Request.Context(), func() { _ = end.Close() })
			answer.Body = silent
		} else if url.Path == policiesOf(n.site.namespace) && overloaded.Load() {
			return errors.New("the server is overloaded")
		}
		return nil
	}), overloaded
}
