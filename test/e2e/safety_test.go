//go:build e2e

package e2e

import (
	"fmt"
	"net"
	"net/netip"
	"strings"
	"time"
)

func (c *cluster) agentPod(node string) string {
	c.t.Helper()
	return c.kubectl("get", "pods", "-n", "kube-system", "-l", "app.kubernetes.io/name=cleat", "--field-selector", "spec.nodeName="+node, "-o", "name")
}

// checkCommandsInTheAgentsPod requires the answers that they give on the node.
func (c *cluster) checkCommandsInTheAgentsPod() {
	inPod := "kubectl exec -n kube-system -c cleatd " + c.agentPod("n1") + " -- /cleat "
	for _, command := range []string{
		"ps --json | jq -c 'map([.pod.name, .state])'", "inspect server", "peers", "events | head -n 3", "explain client server 80",
		"gc --dry-run", "repair", "reaper", "run -- cat /etc/hosts", "doctor | grep -v 'last contact'",
		"doctor --bundle - 2>/dev/null | tar -tz | sed 's|^[^/]*/||' | sort",
	} {
		if got, want := c.on("cp", inPod+command), c.on("n1", cleat+" "+command); got != want || len(got) < 2 {
			c.t.Errorf("cleat %s: in the pod it says\n%s\nand on the node\n%s", command, got, want)
		}
	}
	c.on("n1", "rm /opt/cni/bin/cleatd /opt/cni/bin/ptp")
	c.on("cp", inPod+"install")
	c.on("n1", "test -x /opt/cni/bin/cleatd -a -x /opt/cni/bin/ptp")
}

// checkTokenIsConfined uses the token that n1's kubelet has given to its agent.
func (c *cluster) checkTokenIsConfined() {
	patch := func(path, key string) string {
		return c.on("n1", fmt.Sprintf(`account=$(dirname /var/lib/kubelet/pods/*/volumes/*projected/*/token)
			curl -sS --noproxy '*' --cacert $account/ca.crt -H "Authorization: Bearer $(cat $account/token)" -X PATCH -H 'Content-Type: application/merge-patch+json' \
				-d '{"metadata": %s}' 'https://172.30.0.10:6443/api/v1/%s/status?dryRun=All' | jq -r '.message // "allowed"'`, key, path))
	}
	const address, status = `{"annotations": {"flannel.alpha.coreos.com/public-ip": "192.0.2.1"}}`, `{"annotations": {"k8s.v1.cni.cncf.io/network-status": "[]"}}`
	for _, test := range [][3]string{
		{"nodes/n1", address, "allowed"}, {"nodes/n2", address, "its own node"},
		{"namespaces/default/pods/server", status, "allowed"}, {"namespaces/default/pods/client", status, "its own node"},
		{"namespaces/default/pods/server", `{"labels": {"app": "client"}}`, "labels"},
	} {
		if got := patch(test[0], test[1]); !strings.Contains(got, test[2]) {
			c.t.Errorf("%s with %s: got %q, want %q", test[0], test[1], got, test[2])
		}
	}
}

// testFlush has the package's standalone agent beside the DaemonSet's, and then restores the rules with neither.
func (s *stage) testFlush(c *cluster) {
	s.enforce(c, toServer+"ingress: [{from: ["+clients+"]}]", "")
	verdicts := s.probes(c, "client server 81", "neighbour server 81, stranger server 81/udp")
	agent := c.on("n1", "pidof cleatd")
	standalone := c.on("n1", "/opt/cni/bin/cleatd --standalone </dev/null >/run/standalone.log 2>&1 & echo $!")
	c.awaitOn("n1", "it to stand by", "grep 'standing by' /run/standalone.log")
	c.require(sendAll(verdicts))
	c.on("n1", "kill "+standalone)

	// The kubelet would restart an agent that ended, so it is stopped, at a moment when it holds no lock that repair needs.
	defer c.on("n1", "kill -CONT "+agent)
	c.awaitOn("n1", "the agent to stop", fmt.Sprintf(`kill -STOP %s; sleep 0.1
		if stat -c ':%%i ' /var/lib/cni/cleat/lock /run/cleat/policy.lock | grep -Ff - /proc/locks; then kill -CONT %[1]s; exit 1; fi`, agent))
	c.on("n1", "nft delete table inet cleat_policy")
	c.require(sendAll(s.probes(c, "neighbour server 82", "")))
	c.on("n1", cleat+" repair | grep 'put back the last NetworkPolicy'")
	c.require(sendAll(verdicts))
}

// testRevokedUDP has a server that goes on sending.
func (s *stage) testRevokedUDP(c *cluster) {
	s.enforce(c, toServer+"ingress: [{from: ["+clients+"]}]", "")
	connect := func(from, to party) (conn net.Conn) {
		end := func(p party) *net.UDPAddr {
			return net.UDPAddrFromAddrPort(netip.AddrPortFrom(netip.MustParseAddr(p.addresses[0]), 95))
		}
		c.require(from.Do(func() (err error) { conn, err = net.DialUDP("udp", end(from), end(to)); return err }))
		c.t.Cleanup(func() { _ = conn.Close() })
		return conn
	}
	client, server := connect(s.parties["client"], s.parties["server"]), connect(s.parties["server"], s.parties["client"])
	if !carries(client, server, answerTimeout) || !carries(server, client, answerTimeout) {
		c.t.Fatal("the flow carries nothing while it is allowed")
	}
	s.enforce(c, toServer+"ingress: [{from: ["+neighbours+"]}]", "")
	c.awaitOn("n1", "the cut", "! conntrack -L -p udp --orig-port-dst 95 2>/dev/null | grep .")
	for range 3 {
		if carries(server, client, 100*time.Millisecond) || carries(client, server, 100*time.Millisecond) {
			c.t.Fatal("the server has opened the flow again")
		}
	}
}

// testFalseClaim has a pod with the client's rights list the stranger's address, which its node does not have.
func (s *stage) testFalseClaim(c *cluster) {
	c.create(`{apiVersion: v1, kind: Pod, metadata: {name: liar, labels: {app: client, extra: x}},
		spec: {nodeName: absent, containers: [{name: idle, image: "bed.local/busybox:1"}]}}`)
	c.kubectl("patch", "pod", "liar", "--subresource=status", "--type=merge", "-p",
		fmt.Sprintf(`{"status": {"podIP": %[1]q, "podIPs": [{"ip": %[1]q}]}}`, s.parties["stranger"].addresses[0]))
	s.enforce(c, toServer+"ingress: [{from: ["+clients+"], ports: [{port: 81}]}, {from: ["+blueTeam+"], ports: [{port: 82}]}]", "")
	c.awaitOn("n1", "the claim", cleat+" explain liar server 82 | grep '^allowed'")
	c.require(sendAll(s.probes(c, "stranger server 82", "stranger server 81")))
	c.kubectl("delete", "pod", "liar", "--force", "--grace-period=0")
}

// testTakenOverBridge has the neighbour, which Flannel's plugin attached, pose as the server.
func (c *cluster) testTakenOverBridge(w *workload) {
	mac := func(p pod) string { return c.on("n1", p.command("ip -brief link show eth0")+" | awk '{print $3}'") }
	own, stolen := mac(w.neighbour), mac(w.server)
	c.on("n1", w.neighbour.command(fmt.Sprintf(`sh -c 'ip addr add %[1]s dev eth0; busybox ping -c 1 -W 1 -I %[1]s %s; ip addr del %[1]s/32 dev eth0
		ip link set eth0 address %[3]s; busybox ping -c 1 -W 1 %[2]s && exit 1; true'`, w.server.addresses[0], w.client.addresses[0], stolen)))
	c.require(c.talk(w.client, w.server))
	for _, source := range []pod{w.server, w.neighbour} {
		c.awaitOn("n1", "the report", fmt.Sprintf("%s drops | grep -F 'forged   default/neighbour (%s)'", cleat, source.addresses[0]))
	}
	c.on("n1", w.neighbour.command("ip link set eth0 address "+own))
	c.require(c.talk(w.neighbour, w.server))
}
