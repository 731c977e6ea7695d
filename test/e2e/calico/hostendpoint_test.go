//go:build e2e

package calico

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/cleatnet/cleat/internal/testkit/expect"
	"github.com/cleatnet/cleat/internal/testkit/nettest"
	"github.com/cleatnet/cleat/internal/testkit/policytest"
)

// awaitPort waits until a TCP port is open to a client, or closed.
func (c *cluster) awaitPort(client *nettest.Namespace, host string, port int, open bool) {
	c.Helper()
	nettest.Eventually(c, fmt.Sprintf("port %d of %s is open = %t", port, host, open), func() bool {
		_, err := client.Fetch("tcp", host, port, 100*time.Millisecond)
		return (err == nil) == open
	})
}

func TestHostEndpoints(t *testing.T) {
	c := newCluster(t)
	c.create("IPPool", "pods", `{"cidr": "10.10.0.0/16", "vxlanMode": "Always"}`)
	guarded, other := c.newNode(labels{"role": "guarded"}).launch(), c.newNode(labels{"role": "client"}).launch()
	for _, port := range []int{22, 80, 2222} {
		guarded.Serve("guarded", port)
	}
	guarded.await()
	other.await()
	explain := func(from string, port int) string {
		text, _ := guarded.Try(fmt.Sprintf("%s/cleat explain %s %s %d || true", nettest.Plugins, from, guarded.V4, port))
		return text
	}

	// The policy does nothing until the nodes have endpoints.
	c.create("GlobalNetworkPolicy", "guarded", `{"selector": "role == 'guarded'", "types": ["Ingress"],
		"ingress": [{"action": "Allow", "protocol": "TCP", "source": {"selector": "role == 'client'"}, "destination": {"ports": [80]}}]}`)
	lan.Reaches("guarded", guarded.V4, 80)
	automatic := c.create("KubeControllersConfiguration", "default", `{"controllers": {"node": {"hostEndpoint": {"autoCreate": "Enabled"}}}}`)
	for _, address := range guarded.Addresses() {
		c.awaitPort(lan.Namespace, address, 80, false)
		c.awaitPort(other.Namespace, address, 80, true)
		lan.Reaches("guarded", address, 22)
	}
	var endpoint struct {
		Metadata struct{ OwnerReferences []struct{ Kind, Name string } }
		Spec     struct{ ExpectedIPs []string }
	}
	name := guarded.name + "-auto-hep"
	must(server.Get(c.collection("HostEndpoint")+"/"+name, &endpoint))
	expect.Equal(t, "the endpoint's owners", fmt.Sprint(endpoint.Metadata.OwnerReferences), "[{Node "+guarded.name+"}]")
	if !slices.Contains(endpoint.Spec.ExpectedIPs, guarded.V6) {
		t.Errorf("the endpoint has the addresses %s", endpoint.Spec.ExpectedIPs)
	}
	expect.Contains(t, explain(nettest.LANV4, 80), "denied: ", "HostEndpoint "+name+", stage host", "GlobalNetworkPolicy/guarded")
	expect.Contains(t, explain(other.V4, 80), "allowed: ", "egress of node "+other.name, "ingress rule 1")
	expect.Contains(t, explain(nettest.LANV4, 22), "allowed: ", "failsafe")
	nettest.Eventually(t, "the drop is logged", func() bool {
		return strings.Contains(guarded.Cleat("drops"), "80/tcp at HostEndpoint "+name+" (stage host), isolated by GlobalNetworkPolicy/guarded")
	})

	// A node's labels reach its endpoint, and through that the other nodes' rules.
	must(server.Patch(other.path(), object{"metadata": object{"labels": labels{"role": "former"}}}))
	c.awaitPort(other.Namespace, guarded.V4, 80, false)

	c.create("FelixConfiguration", "node."+guarded.name, `{"failsafeInboundHostPorts": [{"protocol": "TCP", "port": 2222, "net": "`+nettest.LANV4+`"}]}`)
	c.awaitPort(lan.Namespace, guarded.V4, 2222, true)
	c.awaitPort(lan.Namespace, guarded.V4, 22, false)
	c.awaitPort(other.Namespace, guarded.V4, 2222, false)

	// No datagram gets through while the agent restarts, and a flush is repaired.
	guarded.Sh(`nft 'add table inet seen; add chain inet seen in { type filter hook input priority 500; }; add rule inet seen in udp dport 90 counter drop'`)
	stop := policytest.End{Namespace: lan.Namespace}.Stream(policytest.Addresses(guarded.V4, guarded.V6), time.Millisecond, 90)
	guarded.agent.Stop()
	guarded.launch().await()
	stop()
	expect.Contains(t, guarded.Sh("nft list table inet seen"), "packets 0 ")
	guarded.Sh("nft flush ruleset")
	c.awaitPort(lan.Namespace, guarded.V4, 80, false)

	// calico-kube-controllers would delete a template's endpoint for a link that the node does not list.
	c.change(automatic, `{"controllers": {"node": {"hostEndpoint": {"templates": [{"generateName": "each", "interfacePattern": "eth"}]}}}}`)
	nettest.Eventually(t, "the node lists its links, and has an endpoint for each", func() bool {
		return strings.Contains(guarded.annotation("Interfaces"), `{"name":"eth0","addresses":["`+guarded.V4) &&
			server.Get(c.collection("HostEndpoint")+"/"+guarded.name+"-each-eth0-auto-hep", &endpoint) == nil
	})

	c.change(automatic, `{"controllers": {"node": {"hostEndpoint": {"autoCreate": "Disabled"}}}}`)
	c.awaitPort(lan.Namespace, guarded.V4, 80, true)

	// An endpoint with no link's name follows its address, and with no profile it denies.
	c.create("HostEndpoint", "by-address", `{"node": "`+guarded.name+`", "expectedIPs": ["203.0.113.1"], "profiles": ["missing"]}`)
	nettest.Eventually(t, "the fault is reported", func() bool {
		var events struct{ Items []struct{ Message string } }
		must(server.Get("/api/v1/events?fieldSelector=involvedObject.name%3Dby-address", &events))
		return strings.Contains(fmt.Sprint(events), `no profile "missing"`)
	})
	guarded.Sh("ip addr add 203.0.113.1/32 dev eth0")
	c.awaitPort(lan.Namespace, guarded.V4, 80, false)
	expect.Contains(t, explain(nettest.LANV4, 80), "HostEndpoint by-address", "no profile")

	guarded.agent.Stop()
	guarded.Cleat("uninstall")
	lan.Reaches("guarded", guarded.V4, 80)
}
