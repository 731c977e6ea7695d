//go:build e2e

package api

import (
	"testing"

	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

var thin = list("multus-cni-network", `"type": "multus", "kubeconfig": "`+kubeconfig+`", "cniConf": "", "delegates": [`+routed("main", 1)+`]`)

// cutOff has the API server's host treat the node's packets so, until the result is called.
// It sends the node nothing but resets meanwhile, or a watch could still bring an event.
func (n *node) cutOff(verdict string) (restore func()) {
	lan.Sh(`nft 'add table ip %[1]s; add chain ip %[1]s in { type filter hook input priority 0; }; add rule ip %[1]s in ip saddr %s tcp dport 6443 %s
		add chain ip %[1]s out { type filter hook output priority 0; }; add rule ip %[1]s out ip daddr %[2]s tcp sport 6443 tcp flags & rst == 0 drop'`, n.name, n.V4, verdict)
	return func() { lan.Sh("nft delete table ip %s", n.name) }
}

const closedPort, silence = "reject with tcp reset", "drop"

func TestDELNeedsNothingButTheNode(t *testing.T) {
	for _, test := range []struct {
		name string
		// fault returns what ends it.
		fault func(*node, *pod) func()
		// why is in the error of ADD.
		why string
	}{
		{"server stopped", func(n *node, _ *pod) func() { return n.cutOff(closedPort) }, "API server"},
		{"server hangs", func(n *node, _ *pod) func() { return n.cutOff(silence) }, "API server"},
		{"token rejected, then rotated", func(n *node, _ *pod) func() {
			n.agent.Stop()
			n.useToken("expired")
			n.start()
			return func() { n.useToken(n.token) }
		}, "rejects the token"},
		{"agent stopped", func(n *node, _ *pod) func() {
			n.agent.Stop()
			return func() { n.start() }
		}, "cleatd is not running"},
		{"pod deleted", func(_ *node, p *pod) func() {
			must(server.Delete(p.path()))
			return func() {}
		}, ""},
	} {
		t.Run(test.name, func(t *testing.T) {
			s := newSite(t)
			n := s.newNode(shim("")).start()
			s.define("a", side(2))
			s.define("third", list("third", `"type": "spy"`))
			p, next := n.newPod(wants("a,third")).must("ADD").must("STATUS"), n.newPod(wants("a"))
			must(server.Delete("/apis/k8s.cni.cncf.io/v1/namespaces/" + s.namespace + "/network-attachment-definitions/third"))
			end := test.fault(n, p)
			p.must("STATUS").must("CHECK").must("DEL").requireLinks()
			if test.why != "" {
				s.refused(next.try("ADD"), tryAgainLater, test.why)
				next.must("STATUS")
			}
			n.requireClean()
			end()
			nettest.Eventually(t, "ADD to succeed", func() bool { return next.try("ADD") == nil })
		})
	}
}

func TestThinPluginWithNoAgent(t *testing.T) {
	s := newSite(t)
	n := s.newNode(thin)
	s.define("a", side(2))
	p := n.newPod(wants("a")).must("STATUS").must("ADD").requireStatus("main eth0 [10.1.0.2]", "a net1 [10.2.0.2]")
	p.awaitEvent("AddedInterface", "net1")
	n.useToken("expired")
	p.must("DEL")
	s.refused(p.try("ADD"), tryAgainLater, "rejects the token")
	n.requireClean()

	// Multus's own role may update a pod's status, and not patch it.
	account := unique("multus")
	kubectl("create serviceaccount -n default " + account)
	kubectl("create clusterrole " + account + " --verb get,list,watch,update,create --resource pods,pods/status,events,network-attachment-definitions.k8s.cni.cncf.io")
	kubectl("create clusterrolebinding " + account + " --clusterrole " + account + " --serviceaccount default:" + account)
	n.useToken(kubectl("create token -n default " + account))
	p = n.newPod(annotations{networksKey: "a", "other": "kept"}).must("ADD").requireStatus("main eth0 [10.1.0.3]", "a net1 [10.2.0.3]")
	s.equal("another annotation", p.metadata().Annotations["other"], "kept")
	p.must("DEL")

	// A status that cannot be written fails the ADD.
	kubectl("patch clusterrole " + account + ` --type json -p '[{"op": "replace", "path": "/rules/0/verbs", "value": ["get"]}]'`)
	s.refused(n.newPod(wants("a")).try("ADD"), tryAgainLater, "pods/status", "forbidden")
	n.requireClean()
}

func TestADDWaitsForAnAgentThatWasKilled(t *testing.T) {
	s := newSite(t)
	n := s.newNode(shim("")).start()
	s.define("kube-system/private", side(2))
	p, added := n.newPod(wants("kube-system/private")), make(chan error)
	n.agent.Kill()
	go func() { added <- p.try("ADD") }()
	n.start(n.withDaemonConfig(`{"namespaceIsolation": true}`))
	s.refused(<-added, invalidConfig, "namespaceIsolation")
}
