//go:build vm

package policy

import (
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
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

func newSCTPLab(t *testing.T) *lab {
	l := newLab(t, 2)
	for _, end := range slices.Concat(l.ends, []policytest.End{l.outside, l.nodes[0].end, l.nodes[1].end}) {
		l.listenSCTP(end)
	}
	return l
}

// compareSCTP loads a world, and is compare for SCTP between all ends.
func (l *lab) compareSCTP(what string, world policytest.World) {
	l.Helper()
	l.load(world)
	probes := slices.DeleteFunc(l.probes(world), func(probe policytest.Probe) bool { return probe.Protocol != "tcp" })
	for i := range probes {
		probes[i].Protocol = "sctp"
		probes[i].Allowed = world.Allows(probes[i].Flow)
	}
	if !slices.ContainsFunc(probes, func(probe policytest.Probe) bool { return !probe.Allowed }) {
		l.Fatalf("%s denies nothing", what)
	}
	l.compare(what, probes)
}

func TestSCTPFollowsThePolicies(t *testing.T) {
	l := newSCTPLab(t)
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
		l.compareSCTP(name, world)
	}
}

// These are the kinds of rule that the conformance suite of ClusterNetworkPolicy probes with SCTP.
func TestSCTPFollowsTheTiers(t *testing.T) {
	l := newSCTPLab(t)
	const (
		blue     = `{"namespaces": {"matchLabels": {"kubernetes.io/metadata.name": "blue"}}}`
		everyone = `{"networks": ["0.0.0.0/0", "::/0"]}`
		port80   = `[{"sctp": {"destinationPort": {"number": 80}}}, {"tcp": {"destinationPort": {"number": 81}}}]`
	)
	rule := func(action, peer, protocols string) string {
		return fmt.Sprintf(`{"action": %q, "to": [%s], "protocols": %s}`, action, peer, protocols)
	}
	// The ingress rules mirror the egress rules, unless those have a peer that only egress can.
	forRed := func(tier string, priority int, both bool, rules ...string) *policytest.ClusterPolicy {
		p := &policytest.ClusterPolicy{Kind: policytest.ClusterKind, Name: fmt.Sprint("priority-", priority)}
		egress, ingress := strings.Join(rules, ", "), ""
		if both {
			ingress = strings.ReplaceAll(egress, `"to"`, `"from"`)
		}
		if err := json.Unmarshal(fmt.Appendf(nil, `{"tier": %q, "priority": %d, "subject": %s, "ingress": [%s], "egress": [%s]}`,
			tier, priority, strings.Replace(blue, "blue", "red", 1), ingress, egress), &p.Spec); err != nil {
			t.Fatal(err)
		}
		return p
	}
	world := l.fixed()
	world.Nodes = map[string]*policy.Node{"node1": {Addresses: l.nodes[0].end.Addresses}, "node2": {Addresses: l.nodes[1].end.Addresses}}
	for name, match := range map[string]struct {
		peer, protocols string
		both            bool
	}{
		"all ports": {`{"pods": {"podSelector": {"matchLabels": {"app": "pod3"}}}}`, "null", true},
		"a number":  {blue, port80, true},
		"a range":   {blue, `[{"sctp": {"destinationPort": {"range": {"start": 80, "end": 81}}}}]`, true},
		"networks":  {`{"networks": ["10.244.2.0/24", "fd00:244:0:2::/64"]}`, "null", false},
		"nodes":     {`{"nodes": {}}`, port80, false},
	} {
		rest := everyone
		if match.both {
			rest = blue
		}
		for _, tier := range []string{"Admin", "Baseline"} {
			for action, otherwise := range map[string]string{"Accept": "Deny", "Deny": "Accept", "Pass": "Deny"} {
				world.ClusterPolicies = []*policytest.ClusterPolicy{
					forRed(tier, 1, match.both, rule(action, match.peer, match.protocols), rule(otherwise, rest, "null")),
					// After the Admin tier, this tells Pass from Accept.
					forRed("Baseline", 2, match.both, rule("Deny", rest, port80)),
				}
				l.compareSCTP(fmt.Sprint(tier, ", ", action, ", ", name), world)
			}
		}
	}
}
