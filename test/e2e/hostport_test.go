//go:build e2e

package e2e

import (
	"fmt"
	"os"
	"strconv"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"

	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

// TestHostPortPod has a chain of plugins on n1, and the native type on n2.
func TestHostPortPod(t *testing.T) {
	c := newCluster(t, "BED_CNI="+nettest.Plugins)
	c.useNativeType("n2")
	c.onEachWorker("restarts", (*cluster).testHostPortPod)
	if got := c.on("n2", "ls /var/lib/cni/networks"); got != "native" {
		t.Errorf("networks with leases: got %q, want only the native one", got)
	}
}

func (c *cluster) testHostPortPod(node string) {
	name := "web-" + node
	c.createWebPod(name, node, "")
	address := c.awaitPod(name, node, "")
	c.checkPod("start", node, address)

	// A crash sends no DEL; a reboot sends one with no namespace.
	for _, fault := range []string{"crash", "crash", "crash", "reboot", "crash"} {
		c.bed(fault, node)
		address = c.awaitPod(name, node, address)
		c.checkPod(fault, node, address)
	}

	c.kubectl("delete", "pod", name, "--timeout", timeout.String())
	c.checkState("delete", node, state{})
	if answer, err := c.fetch(node, 80); err == nil {
		c.t.Errorf("after delete: %q answered, want nobody", answer)
	}
}

// createWebPod makes the pod of testdata/web.yaml with another name and node, and with annotations in YAML's flow style.
func (c *cluster) createWebPod(name, node, annotations string) {
	c.t.Helper()
	text, err := os.ReadFile("testdata/web.yaml")
	c.require(err)
	metadata := "\n  name: " + name + "\n  annotations: {" + annotations + "}"
	c.create(strings.NewReplacer("nodeName: n1", "nodeName: "+node, "\n  name: web", metadata).Replace(string(text)))
}

func (c *cluster) useNativeType(node string) {
	c.t.Helper()
	podCIDR := c.bed("kubectl", "get", "node", node, "-o", "jsonpath={.spec.podCIDR}")
	c.on(node, fmt.Sprintf(`echo '{"cniVersion": "1.0.0", "name": "native", "plugins": [
		{"type": "cleat", "subnets": [%q], "capabilities": {"portMappings": true, "bandwidth": true}}
	]}' >/etc/cni/net.d/10-bed.conflist`, podCIDR))
	// containerd would notice the change, but does not say when it has.
	c.bed("reboot", node)
}

// awaitPod waits until the pod listens in a new sandbox, and returns its
// address. host-local hands out addresses in turn, so that is a new one too.
func (c *cluster) awaitPod(name, node, old string) (address string) {
	c.t.Helper()
	// Most of the wait is spent on this look through the node's processes, which costs far less than kubectl.
	c.awaitOn(node, "the pod's new sandbox", fmt.Sprintf("cat /proc/[0-9]*/root/tmp/listening 2>/dev/null | grep -qvxF %q", old))
	c.await("the pod", func() (err error) {
		address, err = c.try("kubectl", "exec", name, "--", "cat", "/tmp/listening")
		if err == nil && (address == "" || address == old) {
			err = fmt.Errorf("its address is %q, and was %q", address, old)
		}
		return err
	})
	return address
}

// checkPod requires that the pod at address has the host ports, and that nothing is left of any other.
func (c *cluster) checkPod(after, node, address string) {
	c.t.Helper()
	for _, hostPort := range []int{80, 443} {
		want := fmt.Sprintf("%s:%d", address, hostPort)
		if got, err := c.fetch(node, hostPort); got != want {
			c.t.Fatalf("after %s: port %d: got an answer from %q (%v), want %q", after, hostPort, got, err, want)
		}
	}
	c.checkState(after, node, state{
		Attachments: []attachment{{"alive", []string{address + "/24"}, []port{{"tcp", 80, 80}, {"tcp", 443, 443}}}},
		Leases:      []string{address},
		Mappings:    []string{"tcp 443 " + address, "tcp 80 " + address},
		InRules:     []string{address},
		Veths:       1,
	})
}

func (c *cluster) checkState(after, node string, want state) {
	c.t.Helper()
	if diff := cmp.Diff(want, c.state(node), cmpopts.EquateEmpty()); diff != "" {
		c.t.Fatalf("after %s (-want +got):\n%s", after, diff)
	}
}

// fetch connects once, from the control plane, to a host port of a node.
func (c *cluster) fetch(node string, hostPort int) (string, error) {
	return c.try("node-exec", "cp", "busybox", "nc", "-w", "10", nodeAddresses[node][0], strconv.Itoa(hostPort))
}
