package firewall

import (
	"strings"

	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

// pod is the kit's, with its network as a value that a test can inspect and change.
type pod struct {
	*nettest.Pod
	host    *host
	network network
}

func (h *host) newPod(id string, n network, mappings ...mapping) *pod {
	h.t.Helper()
	return &pod{h.NewPod(id, "").Ask(encode(keys{"portMappings": mappings})), h, n}
}

// start makes a pod and adds it.
func (h *host) start(id string, n network, mappings ...mapping) *pod {
	h.t.Helper()
	return h.newPod(id, n, mappings...).add()
}

// sandboxOf makes the container a sandbox of a Kubernetes pod.
func (p *pod) sandboxOf(name, uid string) *pod {
	p.SandboxOf("default", name, "").Call.Args += ";K8S_POD_UID=" + uid // The key is there even with no value.
	return p
}

func (p *pod) run(verb string) error {
	p.Network = p.network.conflist(p.host.driver.backend)
	return p.Run(verb)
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
		h.Del(p.network.conflist(h.driver.backend), nettest.Call{ID: p.ID, IfName: p.Call.IfName})
	}
}

// crash ends the pod with no DEL, and waits until the kernel has.
func (p *pod) crash() {
	p.host.t.Helper()
	p.Destroy()
	nettest.Eventually(p.host.t, "the end of "+p.ID, func() bool {
		return !strings.Contains(p.host.Sh("ip -brief link"), p.Result.Interfaces[1].Name+"@")
	})
}

func (p *pod) addr(f family) string {
	for i, ip := range p.Result.IPs {
		if ip.Address.Addr().Is4() == (f == v4) {
			return p.Result.Addr(i)
		}
	}
	return ""
}

// works checks that the pod gets out, masqueraded, and that its host port leads to it.
func (p *pod) works(port int) {
	p.host.t.Helper()
	for _, f := range p.network.stack() {
		wantSource(p.host.t, p.Reaches("outside", f.outside, 80), f.host)
		wantSource(p.host.t, p.host.Outside.Reaches(p.ID, f.host, port), f.outside)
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
