//go:build e2e

package api

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httputil"
	"os"
	"path/filepath"
	"strings"
	"sync"

	"github.com/cleatnet/cleat/internal/nettest"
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
			r.Out.Header.Set("Authorization", "Bearer "+agentToken)
		},
	}}
	var listener net.Listener
	n.Must(func() (err error) { listener, err = net.Listen("tcp", "127.0.0.1:0"); return err })
	go func() { _ = proxy.Serve(listener) }()
	n.site.Cleanup(func() { _ = proxy.Close(); transport.CloseIdleConnections() })
	return "--kube-api-url=http://" + listener.Addr().String()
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

// slowWatches returns the flag for an agent whose watches bring nothing from hold until release.
func (n *node) slowWatches() (flag string, hold func() (release func())) {
	n.site.Helper()
	gate := new(sync.RWMutex)
	flag = n.intercept(func(answer *http.Response) error {
		if answer.Request.URL.Query().Has("watch") {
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
