package nettest

import (
	"encoding/json"
	"fmt"
	"net"
	"slices"
	"strings"
)

// Pod is a container, with all that its runtime knows about one of its attachments.
type Pod struct {
	*Container
	Node *Node
	// Network is the configuration list.
	Network string
	Call    Call
	// Ports are the TCP host ports that Publish has asked for.
	Ports []int
	// Result is that of the latest ADD.
	Result Result
	// ResultInDel gives DEL the result too, as a runtime with a cache does. CHECK always gets it.
	ResultInDel bool
}

// NewPod makes a pod that answers on port 80 with its ID. It does not attach it.
func (n *Node) NewPod(id, network string) *Pod {
	n.T.Helper()
	p := n.NewIdlePod(id, network)
	p.Serve(id, 80)
	return p
}

// NewIdlePod is NewPod with no server, and so with its loopback link down.
func (n *Node) NewIdlePod(id, network string) *Pod {
	n.T.Helper()
	c := n.NewContainer(id)
	return &Pod{Container: c, Node: n, Network: network, Call: c.Call()}
}

// SandboxOf makes the container a sandbox of a Kubernetes pod. If uid is empty, the runtime passes none.
func (p *Pod) SandboxOf(namespace, name, uid string) *Pod {
	p.Call.Args = fmt.Sprintf("IgnoreUnknown=1;K8S_POD_NAMESPACE=%s;K8S_POD_NAME=%s;K8S_POD_INFRA_CONTAINER_ID=%s", namespace, name, p.ID)
	if uid != "" {
		p.Call.Args += ";K8S_POD_UID=" + uid
	}
	return p
}

// Publish asks for these TCP host ports, all to port 80.
func (p *Pod) Publish(ports ...int) *Pod {
	p.t.Helper()
	p.Ports = ports
	return p.Ask(p.Call.Publish(ports...).Runtime)
}

// Ask adds the values of a JSON object to the capabilities that the runtime passes.
func (p *Pod) Ask(capabilities string) *Pod {
	p.t.Helper()
	values := object{}
	for _, text := range []string{p.Call.Runtime, capabilities} {
		if text == "" {
			continue
		} else if err := json.Unmarshal([]byte(text), &values); err != nil {
			p.t.Fatalf("the capabilities of %s: %v in %s", p.ID, err, text)
		}
	}
	merged, _ := json.Marshal(values) // What was just decoded always encodes.
	p.Call.Runtime = string(merged)
	return p
}

// Second returns another attachment of the same container.
func (p *Pod) Second(ifName, network string) *Pod {
	other := *p
	other.Network, other.Call.IfName = network, ifName
	return &other
}

// Run sends a verb through the pod's network, and keeps the result of ADD.
func (p *Pod) Run(verb string) error {
	call := p.Call
	if verb == "CHECK" || verb == "DEL" && p.ResultInDel {
		call.Prev = p.Result.Raw
	}
	result, err := p.Node.Chain(verb, p.Network, call)
	if verb == "ADD" {
		p.Result = result
	}
	return err
}

// MustRun runs each verb in turn, and fails the test on an error.
func (p *Pod) MustRun(verbs ...string) *Pod {
	p.t.Helper()
	for _, verb := range verbs {
		if err := p.Run(verb); err != nil {
			p.t.Fatalf("%s: %v", p.ID, err)
		}
	}
	return p
}

// Links returns the names of the pod's links, sorted, with spaces between them.
func (p *Pod) Links() string {
	p.t.Helper()
	var names []string
	p.Must(func() error {
		links, err := net.Interfaces()
		for _, link := range links {
			names = append(names, link.Name)
		}
		return err
	})
	slices.Sort(names)
	return strings.Join(names, " ")
}

// TalksTo fails the test unless the pod reaches another in each family, and the other sees the pod's own address.
func (p *Pod) TalksTo(other *Pod) {
	p.t.Helper()
	for i := range p.Result.IPs {
		if got, want := p.Reaches(other.ID, other.Result.Addr(i), 80), p.Result.Addr(i); got != want {
			p.t.Errorf("%s sees %s as %s, want %s", other.ID, p.ID, got, want)
		}
	}
}
