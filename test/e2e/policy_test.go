//go:build e2e

package e2e

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"github.com/cleatnet/cleat/internal/agentapi"
)

const cleat = "/opt/cni/bin/cleat"

// stage is the workload, and what the tests of NetworkPolicy add to it:
//
//	n1: server (tier=back), neighbour (tier=front)
//	n2: client, a pod on the host's network with the client's label, and
//	    in the namespace other (team=blue) a stranger with the neighbour's
//
// The port named web is 80, and the stranger's 81. All answer on 53 and 81 to 84, by TCP and UDP.
type stage struct {
	// enforcing lists the nodes that run Cleat, n1 first.
	enforcing []string
	parties   map[string]party
	// fronts has the addresses that lead to another.
	fronts map[string][]string
	serial int
}

// testPolicy leaves no pod and no policy of its own.
func (c *cluster) testPolicy(w *workload, enforcing ...string) {
	s := c.setStage(w, enforcing)
	for _, row := range semantics {
		c.t.Run(row.name, c.subtest(func(c *cluster) { s.testRow(c, row) }))
	}
	c.step("explain and drops", s.testCommands)
	c.step("labels and open connections", s.testChanges)
	c.step("a revoked UDP flow", s.testRevokedUDP)
	c.step("a false claim", s.testFalseClaim)
	c.step("a flush", s.testFlush)
	c.step("a pod's start and end", s.testLifetime)
	c.kubectl("delete", "-A", "networkpolicies", "--all", "--wait=false")
	c.kubectl("delete", "-A", "pods", "-l", "extra", "--timeout", timeout.String())
	c.await("the policies to end", func() error { return sendAll(s.probes(c, "client server 80, server client 80", "")) })
}

func (c *cluster) setStage(w *workload, enforcing []string) *stage {
	c.t.Helper()
	c.create("{apiVersion: v1, kind: Namespace, metadata: {name: other, labels: {team: blue}}}\n" +
		policyYAML("default", "first", selectsNobody) + policyYAML("default", "second", selectsNobody) + policyYAML("other", "marker", selectsNobody))
	c.on("cp", "kubectl label pod server tier=back; kubectl label pod neighbour tier=front")
	c.awaitOn("cp", "the namespace's account", "kubectl get -n other serviceaccount default")
	c.create(strings.NewReplacer("labels: {app: stranger}", "namespace: other, labels: {app: neighbour, extra: x}", "containerPort: 80", "containerPort: 81").
		Replace(podYAML("stranger", "n2", 0)) + `---
{apiVersion: v1, kind: Pod, metadata: {name: resident, labels: {app: client, extra: x}},
 spec: {nodeName: n2, hostNetwork: true, terminationGracePeriodSeconds: 1, containers: [{name: idle, image: "bed.local/busybox:1"}]}}`)
	s := &stage{enforcing: enforcing, parties: map[string]party{}, fronts: map[string][]string{"service": w.clusterIPs, "kubernetes": {"10.96.0.1"}}}
	for _, p := range []pod{w.server, w.neighbour, w.client, w.outside, c.findPod("stranger", "n2"), host("n1"), host("n2")} {
		p.addresses = p.addresses[:len(w.clusterIPs)]
		s.parties[p.name] = c.enter(p)
		for _, port := range []int{53, 81, 82, 83, 84} {
			s.parties[p.name].Serve(p.name, port)
		}
	}
	for _, node := range enforcing {
		c.awaitOn(node, "the agent to know the pods", cleat+" explain other/stranger server 80; "+cleat+" explain resident neighbour 80")
	}
	return s
}

const selectsNobody = "podSelector: {matchLabels: {app: nobody}}"

func policyYAML(namespace, name, spec string) string {
	return fmt.Sprintf("---\n{apiVersion: networking.k8s.io/v1, kind: NetworkPolicy, metadata: {namespace: %s, name: %s}, spec: {%s}}\n", namespace, name, spec)
}

// blocks returns a peer for each address.
func blocks(addresses []string) string {
	var peers []string
	for _, address := range addresses {
		peers = append(peers, fmt.Sprintf(`{ipBlock: {cidr: "%s/%d"}}`, address, netip.MustParseAddr(address).BitLen()))
	}
	return strings.Join(peers, ", ")
}

// enforce gives the policies first and second these specs, and returns once the agents have them. In a spec,
// $NAME stands for the blocks of a party's addresses or the Service's, and $tunnel for n2's as n1's pods see them.
func (s *stage) enforce(c *cluster, first, second string) {
	c.t.Helper()
	var tunnel []string
	for _, address := range s.parties["server"].addresses {
		source, err := s.parties["n2"].sourceFor(address)
		c.require(err)
		tunnel = append(tunnel, source)
	}
	words := []string{"$tunnel", blocks(tunnel), "$service", blocks(s.fronts["service"])}
	for name, p := range s.parties {
		words = append(words, "$"+name, blocks(p.addresses))
	}
	// The marker denies nothing. It comes last, and its first rule has a port that it never had before.
	s.serial++
	marker := fmt.Sprintf("podSelector: {}, ingress: [{ports: [{port: %d}]}, {}]", 1000+s.serial)
	_, err := c.feed(strings.NewReplacer(words...).Replace(policyYAML("default", "first", first)+
		policyYAML("default", "second", cmp.Or(second, selectsNobody))+policyYAML("other", "marker", marker)), "kubectl", "replace", "--validate=false", "-f", "-")
	c.require(err)
	for _, node := range s.enforcing {
		c.awaitOn(node, "the policies", fmt.Sprintf("%s explain 192.0.2.1 other/stranger %d | grep 'marker, ingress rule 1'", cleat, 1000+s.serial))
	}
}

// probes reads two lists of "FROM TO PORT[/udp]" or "FROM TO ping", each for every family unless v4 or v6 follows.
func (s *stage) probes(c *cluster, allowed, denied string) (probes []probe) {
	c.t.Helper()
	for i, list := range []string{allowed, denied} {
		for _, text := range strings.FieldsFunc(list, func(r rune) bool { return r == ',' }) {
			words := strings.Fields(text)
			digits, protocol, _ := strings.Cut(strings.Replace(words[2], "ping", "0/icmp", 1), "/")
			port, err := strconv.Atoi(digits)
			c.require(err)
			addresses, isFront := s.fronts[words[1]]
			if !isFront {
				addresses = s.parties[words[1]].addresses
			}
			if len(addresses) == 0 {
				c.t.Fatalf("%s: no such party", text)
			}
			for family, address := range addresses {
				if len(words) == 3 || words[3] == []string{"v4", "v6"}[family] {
					probes = append(probes, probe{
						text: strings.TrimSpace(text), from: s.parties[words[0]], protocol: cmp.Or(protocol, "tcp"), address: address, port: port,
						allowed: i == 0,
					})
				}
			}
		}
	}
	return probes
}

// testRow requires the same of real packets and of `cleat explain`.
func (s *stage) testRow(c *cluster, r row) {
	s.enforce(c, r.first, r.second)
	probes := s.probes(c, r.allowed, r.denied)
	sent := make(chan error, 1)
	go func() { sent <- sendAll(probes) }()

	asked := slices.DeleteFunc(slices.Clone(probes), func(p probe) bool { return p.protocol == "icmp" })
	var script string
	for _, p := range asked {
		source, err := p.from.sourceFor(p.address)
		c.require(err)
		script += fmt.Sprintf("%s explain --json %s %s %d/%s || test $? = 1\n", cleat, source, p.address, p.port, p.protocol)
	}
	answers := json.NewDecoder(strings.NewReader(c.on("n1", script)))
	err := <-sent
	for _, p := range asked {
		var got []agentapi.Explanation
		if c.require(answers.Decode(&got)); len(got) != 1 || got[0].Allowed != p.allowed {
			err = errors.Join(err, fmt.Errorf("%s: cleat explain says %+v, want allowed to be %t", p, got, p.allowed))
		}
	}
	c.require(err)
}

func (s *stage) testCommands(c *cluster) {
	s.enforce(c, toServer+"ingress: [{ports: [{protocol: SCTP, port: 84}]}, {from: ["+clients+"], ports: [{port: 81}]}]", fromNeighbour+"egress: []")
	// Any node knows about any pod.
	for _, node := range s.enforcing {
		for question, want := range map[string][]string{
			"client default/server 81":     {"allowed: default/client (", "no policy selects it for egress", "policy default/first, ingress rule 2", "exit 0"},
			"client server 84/sctp":        {"policy default/first, ingress rule 1", "exit 0"},
			"other/stranger server 81/tcp": {"denied: other/stranger (", "no ingress rule of default/first allows it", "exit 1"},
			"neighbour 172.30.0.21 53/udp": {"no egress rule of default/second allows it", "exit 1"},
			"nobody server 80":             {`no pod "nobody"`},
		} {
			got := c.on(node, "set +e; "+cleat+" explain "+question+" 2>&1; echo exit $?")
			if slices.ContainsFunc(want, func(words string) bool { return !strings.Contains(got, words) }) {
				c.t.Errorf("%s: cleat explain %s: got\n%s\nwant %q", node, question, got, want)
			}
		}
	}

	const counted = curl + ` http://127.0.0.1:9765/metrics | awk '/^cleat_policy_denied_packets_total.*"[a-z]*gress"/ {n += $2} END {print n + 0}'`
	before := c.on("n1", counted)
	follower := c.on("n1", cleat+" drops --follow --json </dev/null >/run/drops 2>&1 & echo $!")
	denied := s.probes(c, "", "stranger service 80, neighbour client 84/udp")
	c.await("the drops", func() error {
		// The rows may have used up the log's allowance for the moment.
		c.require(sendAll(denied))
		_, err := c.tryOn("n1", cleat+` drops | grep 'ingress  other/stranger (.*) -> default/server (.*) 80/tcp, isolated by default/first'
			jq -es 'any(.reason == "egress" and .from.pod == "default/neighbour" and .to.pod == "default/client" and .port == 84 and .isolating == ["default/second"])' /run/drops`)
		return err
	})
	c.on("n1", fmt.Sprintf("kill %s; test $(%s) -ge $((%s + %d)); %s doctor", follower, counted, before, len(denied), cleat))
}
