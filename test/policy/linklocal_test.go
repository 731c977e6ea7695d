package policy

import (
	"errors"
	"net"
	"net/netip"
	"strconv"
	"testing"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/policy"
	"github.com/cleatnet/cleat/internal/policy/source"
	"github.com/cleatnet/cleat/internal/testkit/expect"
	"github.com/cleatnet/cleat/internal/testkit/nettest"
	"github.com/cleatnet/cleat/internal/testkit/policytest"
)

// A service that listens on every address of its node, as the kubelet does, has the link-local ones too.
func TestARuleForNodesCannotBeEvadedByALinkLocalAddress(t *testing.T) {
	t.Parallel()
	l, server := newLab(t, 1), netip.MustParseAddrPort("[fe80::1]:10250")
	closed := l.fixed()
	closed.ClusterPolicies = []*policytest.ClusterPolicy{{Kind: policytest.ClusterKind, Name: "nodes", Spec: source.ClusterNetworkPolicy{
		Tier: "Admin", Subject: source.PodSet{Namespaces: new(policy.Selector)},
		Egress: []source.ClusterRule{{Action: "Deny", To: []source.ClusterPeer{{Nodes: new(policy.Selector)}}}},
	}}}
	for i, n := range l.nodes {
		pod := l.ends[i]
		n.Sh(`ip addr add fe80::1/64 nodad $(ip route get %s | grep -o 'dev [^ ]*')`, pod.Addresses[1])
		for _, allowed := range []bool{true, false} {
			world, wait := closed, 200*time.Millisecond
			if allowed {
				world, wait = l.fixed(), nettest.Scaled(15*time.Second)
			}
			l.load(world)
			// Nothing listens, so the node's answer is a reset.
			var answered bool
			pod.Must(func() error {
				dialer := net.Dialer{Timeout: wait, LocalAddr: &net.TCPAddr{IP: pod.Addresses[1].AsSlice()}}
				link, err := netlink.LinkByName("eth0")
				if err == nil {
					_, dialErr := dialer.Dial("tcp", netip.AddrPortFrom(server.Addr().WithZone(strconv.Itoa(link.Attrs().Index)), server.Port()).String())
					answered = errors.Is(dialErr, unix.ECONNREFUSED)
				}
				return err
			})
			expect.Equal(t, "whether the node has answered", answered, allowed)
			flow := agentapi.Flow{From: n.cluster.End(pod.Addresses[1]), To: n.cluster.End(server.Addr()), Protocol: "tcp", Port: server.Port()}
			expect.Equal(t, "the explanation", policy.Explainer{Cluster: n.cluster, Own: n.owns}.Explain(flow).Allowed, allowed)
		}
	}
}
