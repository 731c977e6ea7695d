//go:build e2e

package api

import (
	"encoding/json"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

const generatedFile = "/etc/cni/net.d/00-multus.conf"

var native = list("cleat", `"type": "cleat", "capabilities": {"io.kubernetes.cri.pod-annotations": true}`)

// awaitGenerated waits until the agent's file leads to primary, and returns its keys.
func (n *node) awaitGenerated(primary string) (keys object) {
	n.site.Helper()
	nettest.Eventually(n.site, generatedFile+" to lead to "+primary, func() bool {
		var text []byte
		if n.Do(func() (err error) { text, err = os.ReadFile(generatedFile); return err }) != nil {
			return false
		}
		keys = nil
		must(json.Unmarshal(text, &keys))
		n.Network = `{"name": "multus-cni-network", "cniVersion": "0.3.1", "plugins": [` + string(text) + `]}`
		return keys["clusterNetwork"] == "/etc/cni/net.d/"+primary
	})
	return keys
}

func (n *node) awaitUnready(words string) {
	n.site.Helper()
	nettest.Eventually(n.site, "/readyz to say "+words, func() bool { ready, why := n.agent.Ready(); return !ready && strings.Contains(why, words) })
}

func (n *node) awaitDoctor(words string) {
	n.site.Helper()
	nettest.Eventually(n.site, "the doctor to say "+words, func() bool { return strings.Contains(n.Sh("%s/cleat doctor || true", n.BinDir), words) })
}

func TestGeneratedConfiguration(t *testing.T) {
	s := newSite(t)
	n := s.newNode("")
	whole := routed("earlier", 2)
	n.WriteFile("/etc/cni/net.d/01-empty.conf", "")
	n.WriteFile("/etc/cni/net.d/05-earlier.conflist", whole[:len(whole)/2])
	// The keys of Multus's own manifest.
	daemonConfig := n.withDaemonConfig(`{"chrootDir": "/hostroot", "cniVersion": "0.3.1", "logLevel": "verbose", "logToStderr": true, "socketDir": "/host/run/multus/",
		"cniConfigDir": "/host/etc/cni/net.d", "multusAutoconfigDir": "/host/etc/cni/net.d", "multusConfigFile": "auto"}`)
	n.start(daemonConfig)
	n.Sh("test ! -e %s", generatedFile)

	n.WriteFile("/etc/cni/net.d/10-main.conflist", strings.Replace(routed("main", 1), "}]}}", `}]}}, {"type": "portmap", "capabilities": {"portMappings": true}}`, 1))
	keys := n.awaitGenerated("10-main.conflist")
	s.equal("its keys", []any{keys["name"], keys["type"], keys["cniVersion"], keys["capabilities"]}, []any{"multus-cni-network", "multus-shim", "0.3.1", object{"portMappings": true}})
	s.equal("its mode", n.Sh("stat -c %%a %s", generatedFile), "600")
	n.newPod(nil).must("ADD").requireStatus("main eth0 [10.1.0.2]")

	// A file that comes later is reported, and changes nothing, also for the next agent.
	n.WriteFile("/etc/cni/net.d/05-earlier.conflist", whole)
	for range 2 {
		n.awaitDoctor("05-earlier.conflist sorts first, but the pods' default network stays /etc/cni/net.d/10-main.conflist")
		n.awaitGenerated("10-main.conflist")
		n.agent.Stop()
		n.start(daemonConfig)
	}
	n.Sh("rm /etc/cni/net.d/10-main.conflist")
	n.awaitUnready("default network is lost: /etc/cni/net.d/10-main.conflist")
	n.awaitGenerated("10-main.conflist")
	n.Sh("rm %s", generatedFile)
	n.awaitGenerated("05-earlier.conflist")
	n.agent.Await()

	n.WriteFile("/etc/cni/net.d/00-a.conflist", routed("before", 4))
	n.awaitUnready("the runtime loads /etc/cni/net.d/00-a.conflist and not " + generatedFile)
	n.Sh("mv /etc/cni/net.d /etc/cni/gone")
	n.WriteFile("/etc/cni/net.d/20-new.conflist", routed("new", 3))
	n.awaitGenerated("20-new.conflist")
	n.newPod(nil).must("ADD").requireStatus("new eth0 [10.3.0.2]")
	// Without it, the runtime would start pods on the default network alone.
	n.agent.Stop()
	n.Sh("test -e %s", generatedFile)
}

func TestMultusInFrontOfTheNativeTypeAttachesOnce(t *testing.T) {
	s := newSite(t)
	n := s.newNode("")
	n.startOverlay("--write-conflist", n.withDaemonConfig(`{"multusConfigFile": "auto"}`)).awaitGenerated("10-cleat.conflist")
	s.define("a", side(2))
	p := n.newPod(wants("a")).must("ADD")
	s.equal("the links", len(p.links()), 2)
	s.equal("the leases", n.Leases("a"), []string{"10.2.0.2"})
	s.equal("the status", p.status()[1:], []string{"a net1 [10.2.0.2]"})
	p.must("DEL")

	// Multus itself runs the native type as a program, and then attaches the rest.
	n.Network = native
	p = n.newPod(wants("a")).must("ADD").requireStatus()
	s.equal("the links", len(p.links()), 1)
	p.must("DEL")
	n.requireClean()
}

// The stray file is the directory's first until the node has a subnet.
func TestAFileWhosePluginIsGoneDoesNotStayTheDefaultNetwork(t *testing.T) {
	n := newSite(t).newNode("")
	n.WriteFile("/etc/cni/net.d/99-old.conflist", list("old", `"type": "weave-net"`))
	daemonConfig := n.withDaemonConfig(`{"multusConfigFile": "auto"}`)
	n.start(daemonConfig).awaitGenerated("99-old.conflist")
	n.agent.Stop()
	n.startOverlay(daemonConfig, "--write-conflist").awaitGenerated("10-cleat.conflist")
	n.newPod(nil).must("ADD").must("DEL")
}

func TestNativeTypeNeedsNoClusterForAPodThatAsksNothing(t *testing.T) {
	s := newSite(t)
	n := s.newNode(native).startOverlay()
	s.define("a", side(2))
	plain, asking := n.newPod(nil), n.newPod(wants("a"))
	plain.Call.Runtime = `{"io.kubernetes.cri.pod-annotations": {"kubernetes.io/config.source": "api"}}`
	asking.Call.Runtime = `{"io.kubernetes.cri.pod-annotations": {"` + networksKey + `": "a"}}`
	n.agent.Stop()
	plain.must("ADD").must("DEL")
	s.refused(asking.try("ADD"), tryAgainLater, "cleatd is not running")
	// A runtime that does not pass annotations on leaves it open what the pod wants.
	plain.Call.Runtime = ""
	s.refused(plain.try("ADD"), tryAgainLater, "cleatd is not running")
	n.startOverlay()
	s.equal("the status", asking.must("ADD").must("CHECK").status()[1:], []string{"a net1 [10.2.0.2]"})
	asking.must("DEL")
	n.requireClean()
}

func TestHotPlug(t *testing.T) {
	for name, network := range map[string]string{"multus": shim(""), "native": native} {
		t.Run(name, func(t *testing.T) {
			s := newSite(t)
			n := s.newNode(network).startOverlay("--hot-plug")
			s.define("a", side(2))
			s.define("b", side(3))
			s.define("broken", strings.Replace(side(4), "eth0", "eth9", 1))
			p := n.newPod(nil).must("ADD")
			exit := p.Sh("ip route show default | cut -d ' ' -f 1-5")
			change := func(asked string, want ...string) {
				t.Helper()
				p.annotate(wants(asked))
				nettest.Eventually(t, "the status for "+asked, func() bool { return slices.Equal(p.status()[1:], want) })
				s.equal("the links", len(p.links()), 1+len(want))
			}
			change("a", "a net1 [10.2.0.2]")
			change(`[{"name": "b", "default-route": ["10.3.0.1"]}, {"name": "a"}]`, "a net1 [10.2.0.2]", "b net2 [10.3.0.2]")
			p.must("CHECK") // The default route is no longer the one in the runtime's result.
			p.Sh("ip route show default | grep 'via 10.3.0.1 dev net2'")
			change("a", "a net1 [10.2.0.2]")
			p.awaitEvent("RemovedInterface", "net2")
			s.equal("the default route", p.Sh("ip route show default | cut -d ' ' -f 1-5"), exit)
			for asked, word := range map[string]string{"[": "JSON", "a,broken": "eth9"} {
				p.annotate(wants(asked))
				p.awaitEvent("Warning", word)
				s.equal("the links", p.links()[1:], []string{"net1 10.2.0.2/24"})
			}
			change("")
			// What changes while the agent is away counts too.
			n.agent.Stop()
			p.annotate(wants("b"))
			n.startOverlay("--hot-plug")
			change("b", "b net1 [10.3.0.3]")
			p.must("DEL")
			n.requireClean()
		})
	}
}

func TestAFailedHotPlugLeavesThePodAWayOut(t *testing.T) {
	const before = `[{"name": "a", "default-route": ["10.2.0.1"]}]`
	for name, test := range map[string]struct{ asked, word string }{
		"a gateway off the link": {`[{"name": "b", "default-route": ["10.9.0.1"]}]`, "10.9.0.1 cannot be reached"},
		"one gateway of two":     {`[{"name": "b", "default-route": ["10.3.0.1", "fd00:9::1"]}]`, "fd00:9::1 cannot be reached"},
	} {
		t.Run(name, func(t *testing.T) {
			s := newSite(t)
			n := s.newNode(shim("")).start("--hot-plug")
			s.define("a", side(2))
			s.define("b", side(3))
			for _, p := range []*pod{n.newPod(wants(before)), n.newPod(nil)} {
				p.must("ADD").annotate(wants(test.asked))
				p.awaitEvent("Warning", test.word)
				s.equal("the default route", p.Sh("ip route show default | cut -d ' ' -f 1-5"), "default via 10.1.0.1 dev eth0")
				s.equal("the links and their status", []int{len(p.links()), len(p.status())}, []int{1, 1})
				p.must("CHECK").must("DEL")
			}
			n.requireClean()
		})
	}
}

func TestHotPlugRestoresTheRouteBeforeARemovalHasFinished(t *testing.T) {
	s := newSite(t)
	n := s.newNode(shim("")).start("--hot-plug")
	n.Sh(`sed -i 's|^DEL) |&test ! -e /run/stuck; |' /opt/cni/bin/spy; touch /run/stuck`)
	s.define("a", side(2))
	s.define("stuck", `{"cniVersion": "0.4.0", "type": "spy"}`)
	p := n.newPod(wants(`[{"name": "a", "default-route": ["10.2.0.1"]}, {"name": "stuck"}]`)).must("ADD")
	p.annotate(wants(""))
	p.awaitEvent("Warning", "stuck")
	s.equal("the default route", p.Sh("ip route show default | cut -d ' ' -f 1-5"), "default via 10.1.0.1 dev eth0")
	n.Sh("rm /run/stuck")
	p.must("DEL")
	n.requireClean()
}
