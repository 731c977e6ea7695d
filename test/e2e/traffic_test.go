//go:build e2e

package e2e

import (
	"errors"
	"strings"
)

const (
	hostPort = 8080
	nodePort = 30080
)

// workload has a server behind a Service and a host port, and its clients.
type workload struct {
	// The server and its neighbour are on n1, and the client is on n2.
	server, neighbour, client pod
	outside                   pod
	clusterIPs                []string
}

func (c *cluster) startWorkload() *workload {
	c.t.Helper()
	c.create(podYAML("server", "n1", hostPort) + podYAML("neighbour", "n1", 0) + podYAML("client", "n2", 0) + `---
apiVersion: v1
kind: Service
metadata: {name: server}
spec: {type: NodePort, ipFamilyPolicy: PreferDualStack, selector: {app: server}, ports: [{port: 80, nodePort: 30080}]}
`)
	w := &workload{
		outside:    c.startOutside(),
		clusterIPs: strings.Fields(c.kubectl("get", "service", "server", "-o", "jsonpath={.spec.clusterIPs[*]}")),
	}
	c.findWorkload(w)
	return w
}

// findWorkload waits for the pods, and for kube-proxy to learn where the server is.
func (c *cluster) findWorkload(w *workload) {
	c.t.Helper()
	w.server, w.neighbour, w.client = c.findPod("server", "n1"), c.findPod("neighbour", "n1"), c.findPod("client", "n2")
	if len(w.server.addresses) != len(w.clusterIPs) {
		c.t.Fatalf("the server has %v, want an address in each family of %v", w.server.addresses, w.clusterIPs)
	}
	for _, node := range workers {
		for _, address := range w.server.addresses {
			c.awaitOn(node, "kube-proxy", "{ iptables-save; ip6tables-save; nft list ruleset; } 2>/dev/null | "+
				`grep -Eq '(to-destination|dnat.* to) \[?`+address+`\]?:80|: `+address+` \. 80'`)
		}
	}
}

// checkTraffic tries each path once, in every family.
func (c *cluster) checkTraffic(w *workload) {
	c.t.Helper()
	err := errors.Join(c.talk(w.client, w.server), c.talk(w.neighbour, w.server))
	for i, clusterIP := range w.clusterIPs {
		n1, n2 := nodeAddresses["n1"][i], nodeAddresses["n2"][i]
		err = errors.Join(err,
			c.reaches(host("n1"), w.server.addresses[i], 80, w.server, ""),
			c.reaches(host("n2"), w.server.addresses[i], 80, w.server, ""),
			c.reaches(w.client, w.outside.addresses[i], 80, w.outside, n2),

			c.reaches(w.client, clusterIP, 80, w.server, w.client.addresses[i]),
			c.reaches(w.neighbour, clusterIP, 80, w.server, w.neighbour.addresses[i]),
			c.reaches(w.server, clusterIP, 80, w.server, ""),
			// kube-proxy marks these two for masquerade, and the mark reaches the tunnel's outer packet.
			c.reaches(host("n2"), clusterIP, 80, w.server, ""),
			c.reaches(w.outside, n2, nodePort, w.server, ""),
			c.reaches(w.outside, n1, nodePort, w.server, ""),

			c.reaches(w.outside, n1, hostPort, w.server, w.outside.addresses[i]),
			c.reaches(w.client, n1, hostPort, w.server, ""),
			c.reaches(w.neighbour, n1, hostPort, w.server, ""),
			c.reaches(w.server, n1, hostPort, w.server, ""),
			c.reaches(host("n1"), n1, hostPort, w.server, ""),
			c.fillsMTU(w.client, w.server.addresses[i]),
		)
	}
	c.require(err)
}

// fillsMTU sends a ping whose fragments are as large as the pod's link allows.
func (c *cluster) fillsMTU(from pod, address string) error {
	_, err := c.tryOn(from.node, from.command("busybox ping -c 1 -W 5 -s 4000 "+address))
	return err
}
