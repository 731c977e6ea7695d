package main

import (
	"fmt"
	"net/netip"
	"strconv"
	"strings"
	"time"

	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

const (
	outsidePort = 80
	timeout     = 10 * time.Second
)

// host is the machine that one stack has to itself.
type host struct {
	*nettest.Host
	stack   stack
	outside *nettest.Container

	made        int // pods
	outcome     []*pod
	lastAddress netip.Addr
}

func boot(t nettest.TB, s stack, binDir string) *host {
	h := &host{Host: nettest.NewHost(t, binDir), stack: s, lastAddress: gateway}
	// Every host picks its iptables, whatever this machine's default is.
	h.PrivateEtc()
	h.Sh(`for name in iptables ip6tables; do for suffix in "" -save -restore; do
			ln -sf "/usr/sbin/$name-%s$suffix" "/etc/alternatives/$name$suffix"
		done; done`, s.backend)
	if s.backend == legacy {
		// The kubelet's sign that the host's rules live here.
		h.Sh("iptables -t mangle -N KUBE-IPTABLES-HINT")
	}
	h.outside = h.Uplink()
	h.outside.Serve("outside", outsidePort)
	return h
}

// bootAll gives each stack a host. installed is the directory of Cleat's plugins.
func bootAll(t nettest.TB, opts options, installed string) (hosts []*host) {
	for _, s := range opts.stacks {
		binDir := installed
		if s.peer() {
			binDir = opts.peerDir(s.maker)
		}
		hosts = append(hosts, boot(t, s, binDir))
	}
	return hosts
}

func (h *host) newPods(count int) (pods []*pod) {
	for range count {
		pods = append(pods, h.newPod())
	}
	return pods
}

func (h *host) call(v verb, p *pod, run runner) error {
	if err := h.Do(func() error { return h.stack.driver.call(h.Host, v, p, run) }); err != nil {
		return fmt.Errorf("%s: %s beside %d pods: %w", h.stack.name, v, len(h.outcome), err)
	}
	return nil
}

// verify proves with real packets that the stack does the job that is timed.
func (h *host) verify() error {
	p := h.newPod()
	if err := h.call(add, p, untimed); err != nil {
		return err
	}
	if err := h.attached(p); err != nil {
		return fmt.Errorf("%s: after ADD beside %d pods: %w", h.stack.name, len(h.outcome), err)
	}
	if err := h.call(del, p, untimed); err != nil {
		return err
	}
	if h.hasRule(p) {
		return fmt.Errorf("%s: DEL beside %d pods left the rule for port %d", h.stack.name, len(h.outcome), p.ports[0].HostPort)
	}
	return nil
}

func (h *host) attached(p *pod) error {
	for _, m := range p.ports {
		p.Serve(p.ID, m.ContainerPort)
		if _, err := h.outside.Fetch(m.Protocol, nettest.HostV4, m.HostPort, timeout); err != nil {
			return fmt.Errorf("reach host port %d from outside: %w", m.HostPort, err)
		}
	}
	reply, err := p.Fetch("tcp", nettest.OutsideV4, outsidePort, timeout)
	if err != nil {
		return fmt.Errorf("reach the outside: %w", err)
	}
	if reply.Peer != nettest.HostV4 {
		return fmt.Errorf("no masquerade: the outside saw %s", reply.Peer)
	}
	if !h.hasRule(p) {
		return fmt.Errorf("the rules are not in the %s back end", h.stack.backend)
	}
	return nil
}

// hasRule reports whether the stack's own back end names the pod's first host port.
func (h *host) hasRule(p *pod) bool {
	list := "nft --stateless list ruleset"
	if h.stack.backend == legacy || h.stack.versus != "" {
		list = "iptables -t nat -S"
	}
	return strings.Contains(h.Sh("%s", list), " "+strconv.Itoa(p.ports[0].HostPort)+" ")
}
