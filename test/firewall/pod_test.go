package firewall

import (
	"errors"
	"strings"
	"testing"

	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

// pod is a container that serves port 80 under its ID.
type pod struct {
	*nettest.Container
	host    *host
	network network
	call    nettest.Call
	result  nettest.Result
}

func (h *host) newPod(id string, n network, mappings ...mapping) *pod {
	h.t.Helper()
	p := &pod{Container: h.NewContainer(id), host: h, network: n}
	p.Serve(id, 80)
	p.call = p.Call()
	p.call.Runtime = encode(keys{"portMappings": mappings})
	return p
}

// start makes a pod and adds it.
func (h *host) start(id string, n network, mappings ...mapping) *pod {
	h.t.Helper()
	return h.newPod(id, n, mappings...).add()
}

// sandboxOf makes the container a sandbox of a Kubernetes pod.
func (p *pod) sandboxOf(name, uid string) *pod {
	p.call.Args = "IgnoreUnknown=1;K8S_POD_NAMESPACE=default;K8S_POD_NAME=" + name + ";K8S_POD_UID=" + uid
	return p
}

func (p *pod) run(verb string) error {
	call := p.call
	if verb == "CHECK" {
		call.Prev = p.result.Raw
	}
	result, err := p.host.Chain(verb, p.network.conflist(p.host.driver.backend), call)
	if verb == "ADD" {
		p.result = result
	}
	return err
}

func (p *pod) must(verb string) {
	p.host.t.Helper()
	if err := p.run(verb); err != nil {
		p.host.t.Fatalf("%s: %v", p.ID, err)
	}
}

func (p *pod) add() *pod {
	p.host.t.Helper()
	p.must("ADD")
	return p
}

// del gives DEL no more than the attachment's name.
func (h *host) del(pods ...*pod) {
	h.t.Helper()
	for _, p := range pods {
		h.Del(p.network.conflist(h.driver.backend), nettest.Call{ID: p.ID, IfName: p.call.IfName})
	}
}

// crash ends the pod with no DEL, and waits until the kernel has.
func (p *pod) crash() {
	p.host.t.Helper()
	p.Destroy()
	nettest.Eventually(p.host.t, "the end of "+p.ID, func() bool {
		return !strings.Contains(p.host.Sh("ip -brief link"), p.result.Interfaces[1].Name+"@")
	})
}

func (p *pod) addr(f family) string {
	for i, ip := range p.result.IPs {
		if ip.Address.Addr().Is4() == (f == v4) {
			return p.result.Addr(i)
		}
	}
	return ""
}

// works checks that the pod gets out, masqueraded, and that its host port leads to it.
func (p *pod) works(port int) {
	p.host.t.Helper()
	for _, f := range p.network.stack() {
		wantSource(p.host.t, p.Reaches("outside", f.outside, 80), f.host)
		wantSource(p.host.t, p.host.outside.Reaches(p.ID, f.host, port), f.outside)
	}
}

func wantRefusal(t *testing.T, err error, code int, mentions ...string) {
	t.Helper()
	refusal, refused := errors.AsType[*nettest.Error](err)
	if !refused || refusal.Code != code {
		t.Fatalf("got %v, want an error with code %d", err, code)
	}
	for _, text := range mentions {
		if !strings.Contains(refusal.Error(), text) {
			t.Errorf("the error does not mention %q: %v", text, refusal)
		}
	}
}

// The error codes that the tests expect.
const (
	unsupportedField = 2
	invalidConfig    = 7
	tryAgainLater    = 11
	portTaken        = 100
	internalError    = 999
)
