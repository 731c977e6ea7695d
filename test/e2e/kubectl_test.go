//go:build e2e

package e2e

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/cleatnet/cleat/internal/testkit/expect"
)

// pluginPath lets kubectl find the plugin.
func pluginPath() string {
	bin, _ := filepath.Abs("../../bin") // It fails only with no working directory.
	return "PATH=" + bin + ":" + os.Getenv("PATH")
}

// plugin runs `kubectl cleat` outside the nodes, and requires an exit status. It returns the output, with the notes after it.
func (c *cluster) plugin(status int, line string) string {
	c.t.Helper()
	var stderr strings.Builder
	cmd := exec.Command("../bed/cluster.sh", append([]string{"kubectl", "cleat"}, strings.Fields(line)...)...)
	cmd.Env, cmd.Stderr = c.env, &stderr
	out, err := cmd.Output()
	if cmd.ProcessState.ExitCode() != status {
		c.t.Fatalf("kubectl cleat %s: got %v, want status %d:\n%s%s", line, err, status, out, &stderr)
	}
	if strings.Contains(line, "-o ") && !strings.Contains(line, "-o wide") || strings.HasPrefix(line, "suggest") {
		return string(out)
	}
	return string(out) + stderr.String()
}

// says requires the output of a command to have some phrases. Runs of spaces count as one.
func (c *cluster) says(status int, line string, phrases ...string) {
	c.t.Helper()
	lines := strings.Split(c.plugin(status, line), "\n")
	for i := range lines {
		lines[i] = strings.Join(strings.Fields(lines[i]), " ")
	}
	expect.Contains(c.t, strings.Join(lines, "\n"), phrases...)
}

const asViewer = " --as=someone --as-group=viewers"

func TestKubectl(t *testing.T) {
	c := newCluster(t, "BED_NO_CNI=1", "BED_DUAL=1")
	c.says(1, "status", "install Cleat")
	c.bed("import-image", imageArchive)
	c.helm("kube-flannel", "--create-namespace", "--set", "multiNetwork.crds=false,flows.log=/var/log/flows.json")
	const subjects = "viewer.subjects[0].kind=Group,viewer.subjects[0].name=viewers"
	_, err := c.tryOn("cp", os.Getenv("HELM")+" upgrade --reuse-values -n kube-flannel cleat "+chart+" --set 'viewer.enabled=true,"+subjects+"'")
	expect.Contains(t, fmt.Sprint(err), "in the next upgrade")
	c.helm("kube-flannel", "--set", "viewer.enabled=true")
	c.helm("kube-flannel", "--set", subjects)
	c.says(0, "status --wait="+timeout.String(), "Agents 2 of 2 ready", "vxlan on 2 nodes; 2 routed", "enforced on 2 nodes", "Problems found: 0")
	w := c.startWorkload()
	c.step("looking", func(c *cluster) { c.testLooking(w) })
	c.step("the viewer has no shell", (*cluster).testViewer)
	c.step("flows and suggest", func(c *cluster) { c.testFlows(w) })
	c.step("test", func(c *cluster) { c.testTest(w) })
	c.step("faults", (*cluster).testFaults)
}

// testLooking has only the read-only roles.
func (c *cluster) testLooking(w *workload) {
	c.says(0, "status -o wide"+asViewer, "n1 true", "n2 true", "free in the nodes' fullest range, 10.244.")
	c.says(0, "doctor --node n2"+asViewer, "n2: full-size packets reach 1 other node", "!n1:")
	c.says(0, "ps"+asViewer, "default/server", "8080/tcp->80", "default/client", "n2 ")
	c.says(0, "ps -n kube-public"+asViewer, "Nothing found in the namespace kube-public")
	c.says(0, "ps -A -o yaml"+asViewer, "node: n1", "name: neighbour", "unanswered: []")
	c.says(0, "events"+asViewer, "n2 add cleat")
	for _, what := range []string{"server", "default/server", w.server.addresses[1], "8080/tcp"} {
		c.says(0, "inspect "+what+asViewer, "On node n1", "default/server", "!n2")
	}
	c.says(1, "inspect nobody"+asViewer, "no node that has answered has that pod")
	c.says(0, "explain client svc/server 80"+asViewer, "allowed: default/client", "via Service default/server")
	c.says(2, "explain client server 80/icmp", "is not a port")
	c.says(1, "ps --node n3", `no Linux node "n3"`)
	c.says(0, "__complete inspect c", "client")
	c.says(0, "__complete ps --node n", "n2")
	expect.Contains(c.t, c.bundle(0, asViewer), `"healthy": true`, "nodes/n1.tar.gz", "nodes/n2.tar.gz", "!PRIVATE KEY", "!eyJhbGci")
}

// bundle returns the names and the contents of the files in a bundle, and in the nodes' archives there.
func (c *cluster) bundle(status int, flags string) string {
	c.t.Helper()
	dir := c.t.TempDir()
	c.says(status, "bundle "+dir+"/all.tar.gz"+flags, "Wrote")
	out, err := exec.Command("sh", "-ec", "cd "+dir+"; tar -xvzf all.tar.gz; cat */*.json; for node in */nodes/*; do tar -xOzf $node; done").Output()
	c.require(err)
	return string(out)
}

func (c *cluster) testViewer() {
	c.says(1, "test"+asViewer, "more than the read-only roles")
	c.says(1, "ps --as=stranger", "forbidden")
	run := func(namespace, pod, as, command string) error {
		_, err := c.try(strings.Fields(fmt.Sprintf("kubectl exec -n %s %s %s %s", namespace, pod, as, command))...)
		return err
	}
	agent := c.kubectl("get", "pods", "-n", "kube-flannel", "--field-selector", "spec.nodeName=n1", "-o", "name")
	for _, command := range []string{"-- /cleat run -- id", "-- /cleat gc", "-- /host/bin/sh query ps", "-- /cleat query ps --help", "-- /cleat"} {
		expect.Contains(c.t, fmt.Sprint(run("kube-flannel", agent, asViewer, "-c cleatd "+command)), "allows only the queries")
	}
	expect.Contains(c.t, fmt.Sprint(run("default", "server", asViewer, "-- id")), "forbidden")
	c.require(errors.Join(
		run("kube-flannel", agent, asViewer, "-c cleatd -- /cleat query status"),
		run("kube-flannel", agent, asViewer+" --as-group=system:masters", "-c cleatd -- /cleat reaper"),
	))
}

func (c *cluster) testFlows(w *workload) {
	observed := func() error {
		return errors.Join(
			c.reaches(w.client, w.clusterIPs[0], 80, w.server, ""), c.reaches(w.neighbour, w.server.addresses[1], 80, w.server, ""),
			c.reaches(w.outside, nodeAddresses["n1"][0], hostPort, w.server, ""), c.reaches(w.server, w.outside.addresses[0], 80, w.outside, ""))
	}
	c.on("cp", "kubectl cleat flows --follow --from client </dev/null >/run/live 2>&1 & echo $! >/run/live.pid")
	c.await("the live flow", func() error {
		c.require(observed())
		_, err := c.tryOn("cp", "grep 'allowed  default/client .* -> default/server .* 80/tcp via default/server' /run/live")
		return err
	})
	c.on("cp", "kill $(cat /run/live.pid)")
	c.awaitOn("n2", "the query to end with its caller", "! pgrep -f '^/cleat query'")
	c.says(0, "flows"+asViewer, "default/client default/server 80/tcp default/server", "default/server "+w.outside.addresses[0], "Nothing was missed")
	c.says(0, "flows -o svg"+asViewer, "<svg", ">neighbour<", ">80/tcp<")
	expect.Contains(c.t, c.on("n1", `jq -r 'select(.event == "start") | .from.pod' /var/log/flows.json; `+cleat+" flows"), "default/neighbour\n", "allowed")
	var flows struct {
		Records []struct {
			Node           string
			Sent, Received int
		}
	}
	c.require(json.Unmarshal([]byte(c.plugin(0, "flows --from client -o json")), &flows))
	if r := flows.Records; len(r) != 1 || r[0].Node != "n2,n1" || r[0].Sent < 100 || r[0].Received < 100 {
		c.t.Errorf("got %+v, want one record from both nodes, with bytes", r)
	}

	file := filepath.Join(c.t.TempDir(), "policies.yaml")
	write := func(text string) { c.require(os.WriteFile(file, []byte(text), 0o600)) }
	// As Notepad saves it.
	write("\ufeff" + strings.ReplaceAll(policyYAML("default", "closed", "podSelector: {matchLabels: {app: server}}"), "\n", "\r\n"))
	c.says(1, "explain -f "+file+" client server 80"+asViewer, "denied: ", "no ingress rule of default/closed")
	c.says(1, "flows -f "+file+asViewer, "would deny 3 of 4 allowed flows", "no ingress rule of default/closed")
	c.says(0, "explain client server 80", "allowed")
	write(policyYAML("default", "closed", "podSelectr: {}"))
	c.says(1, "explain -f "+file+" client server 80", `unknown field "podSelectr"`)

	unobserved := func() error { return c.reaches(w.client, w.neighbour.addresses[0], 80, w.neighbour, "") }
	onTrial, enforced := c.plugin(0, "suggest"+asViewer), c.plugin(0, "suggest --enforce")
	expect.Contains(c.t, onTrial, "# Recorded for ", "Nothing was missed")
	c.says(1, "-n kube-public suggest --watch 1ms"+asViewer, "no connection of the namespace kube-public")
	write(onTrial)
	c.says(0, "flows -f "+file, "would deny 0 of 4")
	c.kubectl("apply", "-f", file)
	c.require(unobserved())
	write(enforced)
	c.kubectl("apply", "-f", file)
	for _, node := range workers {
		c.awaitOn(node, "the policies", "! "+cleat+" explain client neighbour 80")
	}
	c.require(observed())
	for _, from := range []pod{w.client, w.server} {
		if _, err := c.tryOn(from.node, from.command(curl+" --max-time 0.5 http://"+w.neighbour.addresses[0])); err == nil {
			c.t.Errorf("%s reaches the neighbour, which it was not seen to", from.name)
		}
	}
	c.says(0, "flows --verdict denied --from client", "default/neighbour 80/tcp - 1 0 0B 0B denied no egress rule of default/suggested-client")
	c.says(0, "flows --from pod/neighbour --protocol 6 --since 1m", "egress rule 1 of default/suggested-neighbour; ingress rule 1 of default/suggested-server")
	c.kubectl("delete", "networkpolicies", "-l", "cleat.suggested")
}

func (c *cluster) awaitNoTestNamespace() {
	c.t.Helper()
	c.awaitOn("cp", "the test's namespace to go", `test -z "$(kubectl get namespaces -l cleat.test -o name)"`)
}

func (c *cluster) testTest(w *workload) {
	c.says(0, "test --outside "+w.outside.addresses[0]+":80", "passed start 4 checks", "passed pod-to-pod 8 checks", "passed full-mtu 4 checks",
		"passed service 4 checks", "passed host-port 4 checks", "skipped dns kube-system has no Service", "passed outside 2 checks",
		"passed policy 8 checks", "Failed checks: 0")
	// A shell starts a background command with SIGINT ignored, unless it has job control.
	c.on("cp", `bash -mc 'kubectl cleat test </dev/null & until [ "$(kubectl get pods -A -l cleat.test-role -o name)" ]; do sleep 0.1; done
		kill -INT $!; wait $!; test $? = 130'`)
	c.awaitNoTestNamespace()
}

func (c *cluster) testFaults() {
	rule := func(match string) [2]string {
		return [2]string{"iptables -t raw -I PREROUTING -i eth0 " + match + " -j DROP", "iptables -t raw -F PREROUTING"}
	}
	const agent = "$(pgrep -x cleatd)"
	for _, fault := range []struct {
		name string
		// commands make and mend the fault on n2.
		commands    [2]string
		named, test string
	}{
		{"blocked tunnel port", rule("-p udp --dport 8472"), "UDP port 8472", "failed pod-to-pod n1 -> n2"},
		{"small path MTU", rule("! -p tcp -m length --length 1401:65535"), "the path MTU to node", "failed full-mtu n1 -> n2"},
		{"full range", [2]string{
			cleat + ` reaper report-only; cd /var/lib/cni/networks/cleat; net=$(ls | sed -n 's/^\(10\..*\.\)[0-9]*$/\1/p' | head -n 1)
				for i in $(seq 2 254); do test -e $net$i || printf 'filler%s\r\neth0' $i >$net$i; done`,
			"grep -l ^filler /var/lib/cni/networks/cleat/10.* | xargs rm; " + cleat + " reaper on",
		}, "is full: 253 of the 253", "failed start n2"},
		{"stray conflist", [2]string{
			`echo '{"cniVersion": "1.0.0", "name": "stray", "plugins": [{"type": "bridge", "bridge": "stray0", "isGateway": true,
				"ipam": {"type": "host-local", "subnet": "10.88.0.0/16"}}]}' >/etc/cni/net.d/05-stray.conflist`,
			"rm /etc/cni/net.d/05-stray.conflist",
		}, "05-stray.conflist", "failed "},
		{"stopped agent", [2]string{"kill -STOP " + agent, "kill -CONT " + agent}, "n2: cleatd did not answer", "failed start n2"},
	} {
		c.step(fault.name, func(c *cluster) {
			c.on("n2", fault.commands[0])
			c.awaitOn("cp", "status to name it", "kubectl cleat status >/run/status && exit 1; grep -F '"+fault.named+"' /run/status")
			c.together(
				func(c *cluster) { c.says(1, "doctor", fault.named, "fix: ") },
				func(c *cluster) {
					c.says(1, "test --start-timeout 25s", fault.test, "cause: on n", strings.TrimPrefix(fault.named, "n2: "))
				},
			)
			if fault.name != "stopped agent" {
				expect.Contains(c.t, c.bundle(0, ""), fault.named)
				for _, line := range []string{"ps", "events", "inspect client", "explain client server 80", "flows", "suggest"} {
					c.says(0, line, "client")
				}
			}
			c.on("n2", fault.commands[1])
			c.says(0, "status --wait="+timeout.String(), "Problems found: 0")
		})
	}
	c.step("no agent", func(c *cluster) {
		c.kubectl("patch", "-n", "kube-flannel", "daemonset/cleat", "-p", `{"spec": {"updateStrategy": {"type": "OnDelete", "rollingUpdate": null},
			"template": {"spec": {"nodeSelector": {"kubernetes.io/hostname": "n1"}}}}}`)
		c.awaitOn("cp", "the agent to go", `test -z "$(kubectl get pods -n kube-flannel --field-selector spec.nodeName=n2 -o name)"`)
		for _, line := range []string{"status", "doctor", "ps", "events", "inspect client", "flows", "suggest -o json", "test"} {
			_, err := c.try(append([]string{"kubectl", "cleat"}, strings.Fields(line)...)...)
			expect.Contains(c.t, fmt.Sprint(err), "n2", "the node has no agent's pod")
		}
		c.says(0, "explain client server 80", "The agent on n2 is away", "allowed")
		expect.Contains(c.t, c.bundle(1, ""), "the node has no agent's pod", "!nodes/n2")
		c.says(0, "status --node n1", "Agents 1 of 1 ready")
	})
}
