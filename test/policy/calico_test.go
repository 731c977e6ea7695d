package policy

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/agent/netpol/enforce"
	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/policy"
	"github.com/cleatnet/cleat/internal/policy/source"
	"github.com/cleatnet/cleat/internal/testkit/expect"
	"github.com/cleatnet/cleat/internal/testkit/nettest"
	"github.com/cleatnet/cleat/internal/testkit/policytest"
)

// calicoWorld returns the lab's pods in a random cluster with Calico's kinds, and the probes for it.
func (l *lab) calicoWorld(seed uint64) (policytest.World, []policytest.Probe) {
	dice := l.dice(seed)
	world := dice.CalicoWorld(l.pods)
	return world, l.probesBy(func(from, to policytest.End) []policytest.Probe { return dice.CalicoProbes(world, from, to) })
}

// Every second cluster has the policies of the one before, so that only tiers, sets, labels and endpoints change.
func TestCalicosModelJudgeAndKernelAgree(t *testing.T) {
	t.Parallel()
	l, verdicts := newLab(t, 2), map[bool]int{}
	var last policytest.World
	for seed := range *seeds / 6 {
		world, probes := l.calicoWorld(seed)
		if seed%2 == 1 {
			world.Calico.Policies = last.Calico.Policies
			for i := range probes {
				probes[i].Allowed = world.Allows(probes[i].Flow)
			}
		}
		l.load(world)
		if last = world; seed%8 == 4 {
			l.nodes[seed/8%2].reloadListing(t)
		}
		l.forgetConnections()
		l.compare(fmt.Sprintf("seed %d with %s", seed, cni.JSON(world)), probes)
		for _, probe := range probes {
			verdicts[probe.Allowed]++
		}
	}
	if t.Logf("%d were allowed, and %d denied", verdicts[true], verdicts[false]); min(verdicts[true], verdicts[false]) < verdicts[true]/5 {
		t.Error("the dice are too one-sided to prove much")
	}
	// From here on the kernel is held to the judge alone, since the model knows nothing of doubt.
	for seed := range *seeds / 12 {
		world, probes := l.calicoWorld(seed)
		l.compareInDoubt(seed, world, probes)
	}
}

// withEgress returns the lab's pods under one global policy with these egress rules, and no other.
func (l *lab) withEgress(rules ...string) policytest.World {
	world, only := l.fixed(), policytest.CalicoPolicy{Name: "only"}
	only.Spec = expect.Decode[source.CalicoPolicy](l, `{"types": ["Egress"], "egress": [`+strings.Join(rules, ",")+`]}`)
	world.Calico = &policytest.Calico{Policies: []policytest.CalicoPolicy{only}}
	return world
}

// sendRaw sends one IPv4 packet of a protocol, and returns how many more packets the first node has denied for a reason.
func (l *lab) sendRaw(to netip.Addr, protocol int, reason string) (denied uint64) {
	count := func() (packets uint64) {
		l.nodes[0].Must(func() (err error) { packets, err = enforce.Denied(reason); return err })
		return packets
	}
	before := count()
	l.ends[0].Must(func() error {
		conn, err := net.Dial(fmt.Sprint("ip4:", protocol), to.String())
		if err == nil {
			_, err = conn.Write(make([]byte, 20))
			err = errors.Join(err, conn.Close())
		}
		return err
	})
	// Once a later packet has been answered, this one has met the rules.
	l.send(l.ends[0].Probes(l.nodes[0].end, 80, true))
	return count() - before
}

func TestWhatCalicosDiceCannotShow(t *testing.T) {
	t.Parallel()
	const allow = `{"action": "Allow"}`
	l := newLab(t, 1)
	n, client, server := l.nodes[0], l.ends[0], l.ends[1]

	// nft knows the headers of some protocols, and lists a rule by what it takes its fields for.
	var rules []string
	for _, protocol := range []int{2, 4, 33, 41, 47, 50, 51, 108, 112, 136, 255} {
		for _, field := range []string{"protocol", "notProtocol"} {
			rules = append(rules, fmt.Sprintf(`{"action": "Deny", %q: %d, "source": {"nets": ["192.0.2.0/24", "2001:db8::/32"]},
				"destination": {"services": {"namespace": "red", "name": "db"}}}`, field, protocol))
		}
		rules = append(rules, fmt.Sprintf(`{"action": "Deny", "protocol": %d, "destination": {"nets": ["%s"]}}`,
			protocol, server.Addresses[0]))
	}
	rules = append(rules, `{"action": "Deny", "protocol": "UDPLite", "destination": {"ports": [1, "5:9"]}}`, allow)
	l.load(l.withEgress(rules...))
	n.reloadListing(t)
	if denied, other := l.sendRaw(server.Addresses[0], 112, "egress"),
		l.sendRaw(server.Addresses[0], 113, "egress"); denied != 1 || other != 0 {
		t.Errorf("%d packets of a denied protocol and %d of another were dropped", denied, other)
	}

	l.load(l.withEgress(allow))
	for to, want := range map[netip.Addr]uint64{n.end.Addresses[0]: 1, l.nodes[1].end.Addresses[0]: 1, server.Addresses[0]: 0} {
		e := policy.Explainer{Cluster: n.cluster, Own: n.owns, Settings: policy.Settings{IPIP: true}}.
			Explain(policytest.Flow{From: client.Addresses[0], To: to, Protocol: "4"}.Question())
		if dropped := l.sendRaw(to, unix.IPPROTO_IPIP, policy.Forged); dropped != want || e.Allowed != (want == 0) {
			t.Errorf("%d of a pod's IPIP packets to %s were dropped, and the explanation is %+v", dropped, to, e)
		}
	}

	// The server passes the first rule both as a pod and as a member of a set.
	world := l.withEgress(`{"action": "Log", "protocol": "ICMP", "destination": {"selector": "all()"}}`,
		`{"action": "Log", "protocol": "UDP"}`, allow)
	world.Calico.Sets = []policytest.NetworkSet{{Name: "pods", Nets: []string{networks[0].String()}}}
	l.load(world)
	var log *enforce.Log
	n.Must(func() (err error) { log, err = enforce.OpenLog(); return err })
	logged := make(chan enforce.DeniedPacket, 100)
	go func() { _ = log.Follow(t.Context(), func(packet enforce.DeniedPacket) { logged <- packet }) }()
	ping := policytest.Ping(client.Addresses[0], server.Addresses[0], 1)
	datagram := policytest.Flow{From: ping.From, To: ping.To, Protocol: "udp", Port: 80, SourcePort: 4000}
	for i, flow := range []policytest.Flow{ping, datagram} {
		l.send([]policytest.Probe{{Flow: flow, Sender: client.Namespace, Allowed: true}})
		select {
		case packet := <-logged:
			if want := fmt.Sprintf("log egress rule %d of GlobalNetworkPolicy/only", i+1); packet.Reason != want ||
				packet.Flow != flow.Question() {
				t.Fatalf("got %+v, want %s with the prefix %q", packet, flow, want)
			}
		case <-time.After(nettest.Scaled(15 * time.Second)):
			t.Fatalf("%s was not logged", flow)
		}
	}

	// A change cuts an open connection by its source port, and spares the other.
	l.withEgress(`{"action": "Deny", "protocol": "UDP", "source": {"ports": [4000]}}`, allow).Tell(n.cluster)
	var cut []agentapi.Flow
	n.Must(func() error {
		return enforce.DeleteFlows(func(flow agentapi.Flow) bool {
			if flow.Protocol == "1" && flow.From.Address == ping.From && (flow.ICMPType != 8 || flow.ICMPCode != 1) {
				t.Errorf("conntrack has the ping as %+v", flow)
			} else if n.cluster.Forbids(flow, n.owns) {
				cut = append(cut, flow)
			}
			return false
		})
	})
	if !slices.Equal(cut, []agentapi.Flow{datagram.Question()}) {
		t.Errorf("the change would cut %+v", cut)
	}
}
