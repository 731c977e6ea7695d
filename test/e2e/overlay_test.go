//go:build e2e

package e2e

import (
	"fmt"
	"net/http"
	"slices"
	"strings"
	"testing"
)

// overlay is a new cluster, networked by deploy/cleat.yaml.
type overlay struct {
	*workload
	// before has each worker's snapshot from before Cleat came.
	before map[string][]string
}

// installOverlay starts on nodes that have one plugin for Cleat to replace, and one to leave alone.
func (c *cluster) installOverlay() overlay {
	c.t.Helper()
	o := overlay{before: map[string][]string{}}
	for _, node := range workers {
		c.on(node, "cp /usr/lib/cni/portmap /opt/cni/bin; cp /usr/lib/cni/vlan /opt/cni/bin/other")
		o.before[node] = c.snapshot(node)
	}
	c.bed("import-image", imageArchive)
	c.applyManifest("cleat.yaml")
	o.workload = c.startWorkload()
	return o
}

// statefulFirewall lets through only what conntrack knows, as a hardened node does.
const statefulFirewall = `for tool in iptables ip6tables; do for chain in INPUT OUTPUT; do
	$tool -w -A $chain -m conntrack --ctstate NEW,ESTABLISHED,RELATED -j ACCEPT; $tool -w -A $chain -p ipv6-icmp -j ACCEPT; $tool -w -P $chain DROP
done; done`

func TestOverlay(t *testing.T) {
	c := newCluster(t, "BED_NO_CNI=1")
	o := c.installOverlay()
	c.step("traffic", func(c *cluster) { c.checkTraffic(o.workload) })
	c.step("commands", func(c *cluster) { c.checkCommands() })
	c.step("commands in the agent's pod", (*cluster).checkCommandsInTheAgentsPod)
	c.step("getting started", (*cluster).checkGettingStarted)
	c.step("token", (*cluster).checkTokenIsConfined)
	c.step("distant subnet", o.testDistantSubnet)
	c.step("policy routing", o.testPolicyRouting)
	c.step("agent stopped", o.testAgentStopped)
	c.step("no custom kinds", func(c *cluster) {
		if got := c.kubectl("get", "crds", "-o", "name") + c.on("n1", "grep -h job=pools /var/log/pods/*_cleat-*/cleatd/*.log || true"); got != "" {
			c.t.Errorf("got %q, want no definitions, and an agent that does not miss them", got)
		}
	})
	c.step("API server away", o.testAPIServerAway)
	c.step("crash", func(c *cluster) { o.testFault(c, "crash") })
	c.step("reboot", func(c *cluster) { o.testFault(c, "reboot") })
	c.step("uninstall", o.testUninstall)
}

func TestOverlayDualStackWithNftablesProxy(t *testing.T) {
	c := newCluster(t, "BED_NO_CNI=1", "BED_DUAL=1", "BED_PROXY=nftables")
	for _, node := range workers {
		c.on(node, statefulFirewall)
	}
	o := c.installOverlay()
	c.step("traffic", func(c *cluster) { c.checkTraffic(o.workload) })
	c.step("commands", func(c *cluster) { c.checkCommands() })
	c.step("policy", func(c *cluster) { c.testPolicy(o.workload, workers...) })
	c.step("upgrade", o.testUpgrade)
	c.step("move to Helm", o.testMoveToHelm)
	c.step("change of back end", o.testChangeOfBackend)
	c.step("uninstall", o.testUninstall)
}

func TestOverlayOnLegacyIptables(t *testing.T) {
	c := newCluster(t, "BED_NO_CNI=1", "BED_DUAL=1", "BED_IPTABLES=legacy")
	for _, node := range workers {
		c.awaitOn(node, "the kubelet's hint", "iptables-legacy -t mangle -S KUBE-IPTABLES-HINT")
		// As Docker leaves a host.
		c.on(node, "iptables -P FORWARD DROP; ip6tables -P FORWARD DROP")
		c.on(node, statefulFirewall)
	}
	o := c.installOverlay()
	c.step("traffic", func(c *cluster) { c.checkTraffic(o.workload) })
	c.step("rules", func(c *cluster) {
		// n2 has no host port, so its masquerade can only be the agent's.
		for _, save := range []string{"iptables-legacy-save", "ip6tables-legacy-save"} {
			c.on("n2", save+" -t nat | grep '^-A CLEAT.*-j MASQUERADE'")
		}
		for _, node := range workers {
			if rules := c.on(node, nftButPolicy); strings.Contains(strings.ToLower(rules), "cleat") {
				c.t.Errorf("%s has rules of Cleat's in nftables:\n%s", node, rules)
			}
		}
	})
	c.step("distant subnet", o.testDistantSubnet)
	c.step("flush", func(c *cluster) {
		c.on("n1", `for chain in $(iptables -t nat -S | awk '$1 == "-N" && /CLEAT/ {print $2}'); do iptables -w -t nat -F $chain; done`)
		c.await("the masquerade", func() error {
			return c.reaches(o.server, o.outside.addresses[0], 80, o.outside, nodeAddresses["n1"][0])
		})
		c.await("the host port", func() error { return c.reaches(o.outside, nodeAddresses["n1"][0], hostPort, o.server, "") })
	})
	c.step("policy", func(c *cluster) { c.testPolicy(o.workload, workers...) })
	c.step("upgrade", o.testUpgrade)
	c.step("uninstall", o.testUninstall)
}

func (c *cluster) checkCommands() {
	got := strings.Fields(c.on("n1", `/opt/cni/bin/cleat peers --json | jq -r '.[] | .name + "=" + .state'`))
	if want := []string{"n1=self", "n2=routed"}; !slices.Equal(got, want) {
		c.t.Errorf("cleat peers: got %v, want %v", got, want)
	}
	c.on("n1", "/opt/cni/bin/cleat doctor")
	c.on("n1", curl+" http://127.0.0.1:9765/metrics | grep '^cleat'")
}

func (o overlay) testUpgrade(c *cluster) {
	old := c.agentRuns()
	image := c.kubectl("get", "-n", "kube-system", "daemonset/cleat", "-o", "jsonpath={.spec.template.spec.containers[0].image}")
	for _, node := range workers {
		c.on(node, fmt.Sprintf("ctr -n k8s.io images tag %[1]s %[1]s-next", image))
	}
	// The pings to the outside depend on the masquerade rules.
	c.withoutLoss(o.server, o.outside, func() {
		c.withoutLoss(o.client, o.server, func() {
			c.whileSealed(o.server, func() {
				c.kubectl("set", "image", "-n", "kube-system", "daemonset/cleat", "*="+image+"-next")
				c.awaitRollout("kube-system")
			})
		})
	})
	if now := c.agentRuns(); slices.ContainsFunc(now, func(run string) bool { return slices.Contains(old, run) }) {
		c.t.Errorf("an agent was not replaced: %v became %v", old, now)
	}
	c.checkTraffic(o.workload)
}

// testFault ends all of n1's containers, the agent's too. A crash sends no DEL; a reboot sends one with no namespace.
func (o overlay) testFault(c *cluster, fault string) {
	c.bed(fault, "n1")
	c.findWorkload(o.workload)
	c.awaitReadyz("n1", http.StatusOK)
	c.await("the tunnel", func() error { return c.talk(o.client, o.server) })
	c.checkTraffic(o.workload)
	c.awaitOnly("n1", o.server, o.neighbour)
	c.awaitOnly("n2", o.client)
}

// testAPIServerAway also revokes the agents' tokens, so they come back to the API server only with new ones.
func (o overlay) testAPIServerAway(c *cluster) {
	const token = "cat /var/lib/kubelet/pods/*/volumes/*projected/*/token | cksum"
	agents, oldToken := c.agentRuns(), c.on("n1", token)
	c.require(c.talk(o.client, c.startStaticPod("first", hostPort+1)))
	c.kubectl("delete", "-n", "kube-system", "serviceaccount/cleat")
	c.kubectl("create", "-n", "kube-system", "serviceaccount", "cleat")
	// A kubelet that starts asks for new tokens.
	for _, node := range workers {
		c.on(node, "kill $(cat /run/kubelet.pid)")
	}
	c.awaitOn("n1", "a new token", fmt.Sprintf(`test "$(%s)" != %q`, token, oldToken))

	c.withoutLoss(o.client, o.server, func() {
		c.bed("halt", "cp")
		c.require(c.talk(o.client, c.startStaticPod("second", hostPort+2)))
		c.on("n1", "rm /etc/kubernetes/manifests/*")
		c.awaitOnly("n1", o.server, o.neighbour)
		c.checkTraffic(o.workload)
		c.awaitOn("n1", "the doctor to tell", cleat+" doctor | grep 'going stale: the last contact'; "+cleat+" explain client server 80 | grep 'out of date'")

		c.bed("reboot", "cp")
		c.createNode("late", "10.244.99.0/24")
		c.awaitOn("n1", "a route to the new node", "ip route show 10.244.99.0/24 | grep flannel.1")
		c.kubectl("delete", "node", "late")
		c.awaitOn("n1", "that route to go", `test -z "$(ip route show 10.244.99.0/24)"`)
	})
	if now := c.agentRuns(); !slices.Equal(now, agents) {
		c.t.Errorf("an agent restarted: %v became %v", agents, now)
	}
}

// createNode registers a node that has joined the overlay, and does not exist.
func (c *cluster) createNode(name, subnet string) {
	c.t.Helper()
	c.create(fmt.Sprintf(`
apiVersion: v1
kind: Node
metadata:
  name: %s
  annotations:
    flannel.alpha.coreos.com/kube-subnet-manager: "true"
    flannel.alpha.coreos.com/backend-type: vxlan
    flannel.alpha.coreos.com/backend-data: '{"VNI":1,"VtepMAC":"02:00:00:00:00:99"}'
    flannel.alpha.coreos.com/public-ip: 172.30.0.99
spec: {podCIDR: %s}
`, name, subnet))
}

// testDistantSubnet has a node join from far outside the cluster's range. What lies between stays outside the pod network.
func (o overlay) testDistantSubnet(c *cluster) {
	const company = "10.100.0.1"
	c.on("outside", "ip addr add "+company+" dev eth0")
	c.on("n1", "ip route add "+company+" via "+o.outside.addresses[0])
	c.createNode("distant", "10.50.0.0/24")
	c.awaitOn("n1", "the new range", "grep '^FLANNEL_NETWORK=10.50.0.0/24,10.244.' /run/flannel/subnet.env")
	c.require(c.reaches(o.server, company, 80, o.outside, nodeAddresses["n1"][0]))
	c.require(c.talk(o.client, o.server))
	c.kubectl("delete", "node", "distant")
	c.awaitOn("n1", "that range to go", "! grep -F 10.50.0.0 /run/flannel/subnet.env")
	c.on("n1", "ip route del "+company)
}

// testPolicyRouting gives n1 a floating address, and moves its routes to a table of their own.
func (o overlay) testPolicyRouting(c *cluster) {
	const published = `jsonpath={.metadata.annotations.flannel\.alpha\.coreos\.com/public-ip}`
	c.on("n1", `ip addr add 172.30.0.200/32 dev eth0
		ip route add 172.30.0.0/24 dev eth0 src 172.30.0.11 table 100; ip route add default via 172.30.0.1 table 100; ip rule add pref 100 lookup 100`)
	c.kubectl("annotate", "--overwrite", "node", "n1", "flannel.alpha.coreos.com/public-ip=172.30.0.200")
	c.awaitOn("n1", "a rule for the pod network", "ip rule | grep '^99:.*lookup main'")
	c.await("the node's own address", func() error {
		if got := c.kubectl("get", "node", "n1", "-o", published); got != nodeAddresses["n1"][0] {
			return fmt.Errorf("n1 publishes %s", got)
		}
		return c.talk(o.client, o.server)
	})
	c.checkTraffic(o.workload)
	c.on("n1", "ip rule del pref 100; ip route flush table 100; ip addr del 172.30.0.200/32 dev eth0")
	c.awaitOn("n1", "that rule to go", "! ip rule | grep '^99:'")
}

// startStaticPod starts a pod on n1 with no help from the API server.
func (c *cluster) startStaticPod(name string, hostPort int) pod {
	c.t.Helper()
	_, err := c.feed(podYAML(name, "n1", hostPort), "node-exec", "n1", "tee", "/etc/kubernetes/manifests/"+name+".yaml")
	c.require(err)
	return c.findPod(name+"-n1", "n1")
}

// testUninstall leaves the pods running, so the uninstaller must find all that they have.
func (o overlay) testUninstall(c *cluster) {
	c.applyManifest("uninstall.yaml")
	c.kubectl("delete", "--wait=false", "-f", "../../deploy/uninstall.yaml")
	for _, node := range workers {
		c.unchanged(node, o.before[node])
	}
}
