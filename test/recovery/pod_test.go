package recovery

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"strings"

	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

// pod is the kit's, with the addresses that it asks for.
type pod struct {
	*nettest.Pod
	addresses []netip.Addr
	// shaped is set by add.
	shaped *nettest.Shaped
}

// newPod makes a container that wants the ith addresses, the ith host port and a rate limit.
func (n *node) newPod(id string, i int) *pod {
	n.t.Helper()
	p := &pod{Pod: n.NewPod(id, n.Network), addresses: addresses(i)}
	p.SkipDAD()
	p.Publish(8000 + i).Ask(fmt.Sprintf(`{"ips": ["%s/24", "%s/64"],
		"bandwidth": {"ingressRate": 100000000, "ingressBurst": 1000000, "egressRate": 100000000, "egressBurst": 1000000}}`,
		p.addresses[0], p.addresses[1]))
	return p
}

func (n *node) start(by maker, p *pod) *pod {
	n.t.Helper()
	n.startAll(by, []*pod{p})
	return p
}

func (n *node) startAll(by maker, pods []*pod) {
	n.t.Helper()
	n.as(by, func() {
		if err := nettest.InParallel(len(pods), func(i int) error { return n.add(pods[i]) }); err != nil {
			n.t.Fatal(err)
		}
	})
}

func (n *node) add(p *pod) (err error) {
	if p.Result, err = n.Chain("ADD", n.Network, p.Call); err != nil {
		return fmt.Errorf("%s: %w", p.ID, err)
	}
	p.shaped = n.Reshape(p.Container, p.Result, nettest.Plain)
	return nil
}

// kill ends pods with no DEL, and waits until the kernel has ended their namespaces and removed their links.
func (n *node) kill(pods ...*pod) {
	n.t.Helper()
	var waits []func()
	for _, p := range pods {
		for _, space := range p.shaped.Spaces {
			waits = append(waits, n.LetGo(space))
		}
	}
	for _, await := range waits {
		await()
	}
	for _, p := range pods {
		nettest.Eventually(n.t, "the end of the link of "+p.ID, func() bool { return !n.hasLink(p.hostLink()) })
	}
}

func (n *node) hasLink(name string) bool {
	return name != "" && n.Do(func() error { _, err := net.InterfaceByName(name); return err }) == nil
}

// hostLink returns the name of the host's end of the veth, if there is one.
func (p *pod) hostLink() string {
	for _, link := range p.Result.Interfaces {
		if link.Sandbox == "" && link.Name != "br0" && !strings.HasPrefix(link.Name, "bwp") {
			return link.Name
		}
	}
	return ""
}

func refused(err error, code cni.Code) bool {
	refusal, ok := errors.AsType[*nettest.Error](err)
	return ok && refusal.Code == int(code)
}
