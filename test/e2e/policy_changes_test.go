//go:build e2e

package e2e

import (
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"slices"
	"strings"
	"time"
)

// call is an open TCP connection, by both its ends.
type call struct{ client, server net.Conn }

func (c *cluster) openCalls(from, to party) (calls []call) {
	c.t.Helper()
	var listener net.Listener
	c.require(to.Do(func() (err error) {
		listener, err = net.Listen("tcp", ":0")
		return err
	}))
	defer listener.Close()
	for _, address := range to.addresses {
		client, err := from.dial("tcp", address, listener.Addr().(*net.TCPAddr).Port, answerTimeout)
		c.require(err)
		server, err := listener.Accept()
		c.require(err)
		c.t.Cleanup(func() { _, _ = client.Close(), server.Close() })
		calls = append(calls, call{client, server})
	}
	return calls
}

// carries reports whether a byte gets from one end to the other.
func carries(from, to net.Conn, wait time.Duration) bool {
	_ = to.SetReadDeadline(time.Now().Add(wait))
	_, writeErr := from.Write([]byte{0})
	_, err := io.ReadFull(to, make([]byte, 1))
	return writeErr == nil && err == nil
}

// testChanges asks the agents nothing, so only their watches can bring a change to the kernel.
func (s *stage) testChanges(c *cluster) {
	s.enforce(c, toServer+"ingress: [{from: [{podSelector: {matchLabels: {tier: front}}}, "+clients+", "+blueTeam+"]}]", "")
	server := s.parties["server"]
	kept := c.openCalls(s.parties["client"], server)
	cut := slices.Concat(c.openCalls(s.parties["neighbour"], server), c.openCalls(s.parties["stranger"], server))

	c.on("cp", "kubectl label pod neighbour tier-; kubectl label --overwrite namespace other team=red")
	c.await("the labels to count", func() error {
		return sendAll(s.probes(c, "client server 80", "neighbour server 80, stranger server 80"))
	})
	for _, k := range cut {
		c.await("the cut", func() error {
			if carries(k.client, k.server, silence) || carries(k.server, k.client, silence) {
				return fmt.Errorf("the connection from %s goes on", k.client.LocalAddr())
			}
			return nil
		})
	}
	for _, k := range kept {
		if !carries(k.server, k.client, answerTimeout) || !carries(k.client, k.server, answerTimeout) {
			c.t.Errorf("the connection from %s is still allowed, and was cut", k.client.LocalAddr())
		}
	}
	c.on("cp", "kubectl label pod neighbour tier=front; kubectl label --overwrite namespace other team=blue")
	c.await("the labels to count again", func() error { return sendAll(s.probes(c, "neighbour server 80, stranger server 80", "")) })
}

// noviceYAML is a pod whose first packets are single pings, of which only those to the
// neighbour may be answered. It ignores SIGTERM, ends once port 90 is called, and stays in the API.
func (s *stage) noviceYAML() string {
	script := fmt.Sprintf(`for to in %s; do ping -c 1 -W 1 $to && touch /tmp/leaked & done
		for to in %s; do ping -c 1 -W 10 $to || touch /tmp/lost & done
		wait; ls /tmp; test -z "$(ls /tmp)"`,
		strings.Join(slices.Concat(s.parties["stranger"].addresses, s.parties["outside"].addresses, s.parties["n1"].addresses), " "),
		strings.Join(s.parties["neighbour"].addresses, " "))
	return fmt.Sprintf(`---
apiVersion: v1
kind: Pod
metadata: {name: novice, labels: {app: novice}, finalizers: [cleat.invalid/test]}
spec:
  nodeName: n1
  restartPolicy: Never
  terminationGracePeriodSeconds: 600
  automountServiceAccountToken: false
  initContainers: [{name: first, image: "bed.local/busybox:1", command: [sh, -c, %q], terminationMessagePolicy: FallbackToLogsOnError}]
  containers: [{name: wait, image: "bed.local/busybox:1", command: [nc, -l, -p, "90", -e, "true"]}]
`, script)
}

// lastLeases prints the files from which host-local goes on, and nextAddresses what it will hand out.
const lastLeases = "grep -H . /var/lib/cni/networks/*/last_reserved_ip.*"

func nextAddresses(lastLeases string) (addresses []string) {
	for line := range strings.Lines(lastLeases) {
		_, address, _ := strings.Cut(strings.TrimSpace(line), ":")
		addresses = append(addresses, netip.MustParseAddr(address).Next().String())
	}
	return addresses
}

// startNovice holds n1's agent still until the runtime has begun, so the news of the pod and its policy comes no sooner than the ADD.
func (s *stage) startNovice(c *cluster, addresses []string) party {
	c.t.Helper()
	const newNetns = "ls /run/netns | grep -vxFf /run/netns-before"
	agent := c.on("n1", "ls /run/netns >/run/netns-before; agent=$(pidof cleatd); kill -STOP $agent; echo $agent")
	c.create(policyYAML("default", "novice", "podSelector: {matchLabels: {app: novice}}, ingress: [{from: ["+neighbours+"]}], "+
		"egress: [{to: ["+neighbours+", "+servers+", "+clients+"]}]") + s.noviceYAML())
	c.awaitOn("n1", "the sandbox", newNetns+"; kill -CONT "+agent)
	status := c.awaitOn("cp", "the novice", `kubectl get pod novice -o json | jq -ec '.status | select(.phase != "Pending")'`)
	if !strings.Contains(status, `"phase":"Running"`) || !strings.Contains(status, `"podIP":"`+addresses[0]+`"`) {
		c.t.Fatalf("want the novice to run at %s, and its first pings to be judged by its policy; got %s", addresses[0], status)
	}
	return c.enter(pod{name: "novice", node: "n1", addresses: addresses, netns: "/run/netns/" + c.on("n1", newNetns)})
}

// testLifetime follows a pod with rights from its first packet to its end, and then another at its address.
func (s *stage) testLifetime(c *cluster) {
	s.enforce(c, "podSelector: {matchExpressions: [{key: app, operator: In, values: [server, client]}]}, ingress: [{from: [{podSelector: {matchLabels: {app: novice}}}]}]", "")
	guarded := "novice server 81"
	if slices.Contains(s.enforcing, "n2") {
		guarded += ", novice client 81"
	}
	leases := c.on("n1", lastLeases)
	addresses := nextAddresses(leases)

	c.step("first packet", func(c *cluster) {
		c.whileSending(s.parties["stranger"], addresses, func() {
			c.whileSending(s.parties["server"], addresses, func() { s.parties["novice"] = s.startNovice(c, addresses) })
		})
		if got := s.parties["novice"].strays(); got != "0" {
			c.t.Errorf("%s forbidden datagrams reached the pod", got)
		}
		c.require(sendAll(s.probes(c, "neighbour novice 99/udp", "")))
		if got := s.parties["novice"].strays(); got == "0" {
			c.t.Error("the pod does not count the datagrams that reach it")
		}

		c.await("the novice to be a peer", func() error { return sendAll(s.probes(c, guarded, "")) })
		c.kubectl("delete", "pod", "novice", "--wait=false")
		// The agents learn of the deletion before they do of the label.
		c.kubectl("label", "pod", "novice", "leaving=yes")
		s.enforce(c, "podSelector: {matchExpressions: [{key: app, operator: In, values: [server, client]}]}, ingress: [{from: [{podSelector: {matchLabels: {leaving: 'yes'}}}]}]", "")
		c.await("a terminating pod to be a peer", func() error { return sendAll(s.probes(c, guarded, "")) })
	})

	c.step("address reuse", func(c *cluster) {
		c.require(sendAll(s.probes(c, "n1 novice 90 v4", "")))
		c.awaitOn("n1", "the novice's end", "! ls /var/lib/cni/networks/*/"+addresses[0])
		c.kubectl("wait", "--for=jsonpath={.status.phase}=Succeeded", "pod/novice", "--timeout", timeout.String())
		for _, node := range s.enforcing {
			c.awaitOn(node, "a finished pod to be no peer", cleat+" explain "+addresses[0]+" server 81 | grep ^denied")
		}
		for line := range strings.Lines(leases) {
			file, address, _ := strings.Cut(strings.TrimSpace(line), ":")
			c.require(os.WriteFile(c.dir+"/n1"+file, []byte(address), 0o600))
		}
		c.create(strings.Replace(podYAML("heir", "n1", 0), "labels: {", "labels: {extra: x, ", 1))
		successor := c.findPod("heir", "n1")
		if !slices.Equal(successor.addresses, addresses) {
			c.t.Fatalf("the heir has %v, want the novice's %v", successor.addresses, addresses)
		}
		s.parties["heir"] = c.enter(successor)
		c.require(sendAll(s.probes(c, "stranger heir 80, heir outside 81", strings.ReplaceAll(guarded, "novice", "heir"))))
		c.kubectl("patch", "pod", "novice", "-p", `{"metadata": {"finalizers": null}}`)
	})
}

// whileSealed runs action with a new pod on n2 that admits nobody, and fails the test if a datagram reaches it.
func (c *cluster) whileSealed(sender pod, action func()) {
	c.t.Helper()
	c.create(policyYAML("default", "sealed", "podSelector: {matchLabels: {app: sealed}}"))
	sealed := c.enter(c.startPod("sealed", "n2", 0))
	c.whileSending(c.enter(sender), sealed.addresses, action)
	if got := sealed.strays(); got != "0" {
		c.t.Errorf("%s forbidden datagrams reached the pod", got)
	}
	c.on("n2", cleat+" drops | grep 'default/sealed (.*) 99/udp'")
}
