//go:build e2e

package e2e

import (
	"fmt"
	"strconv"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"

	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

func TestHostPortPod(t *testing.T) {
	t.Parallel()
	t.Run("chain", func(t *testing.T) { testHostPortPod(newCluster(t, "BED_CNI="+nettest.Plugins)) })
	t.Run("native", func(t *testing.T) {
		c := newCluster(t, "BED_CNI="+nettest.Plugins)
		c.useNativeType("n1")
		testHostPortPod(c)
		if got := c.on("n1", "ls /var/lib/cni/networks"); got != "native" {
			t.Errorf("networks with leases: got %q, want only the native one", got)
		}
	})
}

func testHostPortPod(c *cluster) {
	c.bed("kubectl", "create", "-f", "testdata/web.yaml")
	address := c.awaitPod("web", "")
	c.checkPod("start", address)

	// A crash sends no DEL; a reboot sends one with no namespace.
	for _, fault := range []string{"crash", "crash", "crash", "reboot", "crash"} {
		c.bed(fault, "n1")
		address = c.awaitPod("web", address)
		c.checkPod(fault, address)
	}

	c.bed("kubectl", "delete", "pod", "web", "--timeout=3m")
	c.checkState("delete", state{})
	if answer, err := c.fetch("n1", 80); err == nil {
		c.t.Errorf("after delete: %q answered, want nobody", answer)
	}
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
func (c *cluster) awaitPod(name, old string) (address string) {
	c.t.Helper()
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
func (c *cluster) checkPod(after, address string) {
	c.t.Helper()
	for _, hostPort := range []int{80, 443} {
		want := fmt.Sprintf("%s:%d", address, hostPort)
		if got, err := c.fetch("n1", hostPort); got != want {
			c.t.Fatalf("after %s: port %d: got an answer from %q (%v), want %q", after, hostPort, got, err, want)
		}
	}
	c.checkState(after, state{
		Attachments: []attachment{{"alive", []string{address + "/24"}, []port{{"tcp", 80, 80}, {"tcp", 443, 443}}}},
		Leases:      []string{address},
		Mappings:    []string{"tcp 443 " + address, "tcp 80 " + address},
		InRules:     []string{address},
		Veths:       1,
	})
}

func (c *cluster) checkState(after string, want state) {
	c.t.Helper()
	if diff := cmp.Diff(want, c.state("n1"), cmpopts.EquateEmpty()); diff != "" {
		c.t.Fatalf("after %s (-want +got):\n%s", after, diff)
	}
}

// fetch connects once, from the control plane, to a host port of a node.
func (c *cluster) fetch(node string, hostPort int) (string, error) {
	return c.try("node-exec", "cp", "busybox", "nc", "-w", "10", nodeAddresses[node][0], strconv.Itoa(hostPort))
}
