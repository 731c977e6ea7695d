//go:build vm

package policy

import (
	"errors"
	"fmt"
	"slices"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/policy"
	"github.com/cleatnet/cleat/internal/policy/source"
	"github.com/cleatnet/cleat/internal/testkit/policytest"
)

// listenSCTP has the kernel complete handshakes. Nothing accepts them, so the queue is long.
func (l *lab) listenSCTP(end policytest.End) {
	end.Must(func() error {
		for _, addr := range end.Addresses {
			for _, port := range policytest.Ports {
				family, address := policytest.SocketAddress(addr, port)
				fd, err := unix.Socket(family, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, unix.IPPROTO_SCTP)
				if err != nil {
					return fmt.Errorf("open an SCTP socket: %w", err)
				}
				l.Cleanup(func() { _ = unix.Close(fd) })
				if err := errors.Join(unix.Bind(fd, address), unix.Listen(fd, 1024)); err != nil {
					return err
				}
			}
		}
		return nil
	})
}

func TestSCTPFollowsThePolicies(t *testing.T) {
	l := newLab(t, 2)
	for _, end := range slices.Concat(l.ends, []policytest.End{l.outside, l.nodes[0].end, l.nodes[1].end}) {
		l.listenSCTP(end)
	}
	ranged := numbered("SCTP", 81)
	ranged.EndPort = 82
	egress := &policytest.NetworkPolicy{Namespace: "blue", Name: "egress", Spec: source.NetworkPolicy{PolicyTypes: []string{"Egress"}, Egress: []source.Rule{{Ports: []source.Port{ranged}}}}}
	named := l.fixed(onlyFrom("name", "pod1", source.Port{Protocol: "SCTP", Port: source.PortID{Name: "signal"}}))
	named.Pods[0].Ports, named.Pods[2].Ports = []policy.NamedPort{{Name: "signal", Protocol: "sctp", Number: 80}}, []policy.NamedPort{{Name: "signal", Protocol: "sctp", Number: 82}}
	for name, world := range map[string]policytest.World{
		"a number":        l.fixed(onlyFrom("number", "pod1", numbered("SCTP", 80)), onlyFrom("tcp", "pod3", numbered("TCP", 80))),
		"all, and egress": l.fixed(onlyFrom("all", "pod3", source.Port{Protocol: "SCTP"}), egress),
		"a name":          named,
	} {
		l.load(world)
		probes := slices.DeleteFunc(l.probes(world), func(probe policytest.Probe) bool { return probe.Protocol != "tcp" })
		for i := range probes {
			probes[i].Protocol = "sctp"
			probes[i].Allowed = world.Allows(probes[i].Flow)
		}
		l.compare(name, probes)
	}
}
