//go:build e2e

package e2e

import (
	"bytes"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"testing"
	"time"

	"github.com/cleatnet/cleat/internal/nettest"
)

// cluster is a running bed whose only plugins are Cleat's.
type cluster struct {
	t   *testing.T
	env []string
}

func newCluster(t *testing.T) *cluster {
	t.Helper()
	c := &cluster{t, append(os.Environ(), "BED_DIR="+t.TempDir(), "BED_CNI="+nettest.Plugins)}
	// A test that times out runs no clean-up, so the bed must stop by itself.
	if deadline, ok := t.Deadline(); ok {
		c.env = append(c.env, fmt.Sprintf("BED_TTL=%.0f", time.Until(deadline).Seconds()+1))
	}
	t.Cleanup(func() {
		if t.Failed() {
			c.logState()
		}
		c.bed("down")
	})
	c.bed("up")
	return c
}

// try runs a verb of the bed and returns its trimmed output.
func (c *cluster) try(args ...string) (string, error) {
	var stderr bytes.Buffer
	cmd := exec.Command("../bed/cluster.sh", args...)
	cmd.Env, cmd.Stderr = c.env, &stderr
	out, err := cmd.Output()
	if err != nil {
		err = fmt.Errorf("%s: %w: %s", cmd, err, &stderr)
	}
	return strings.TrimSpace(string(out)), err
}

// bed is try, and fails the test on an error.
func (c *cluster) bed(args ...string) string {
	c.t.Helper()
	out, err := c.try(args...)
	if err != nil {
		c.t.Fatal(err)
	}
	return out
}

// on runs a shell script on a node.
func (c *cluster) on(node, script string) string {
	c.t.Helper()
	return c.bed("node-exec", node, "sh", "-ec", script)
}

// await polls until check passes, and fails the test if it never does.
func (c *cluster) await(what string, check func() error) {
	c.t.Helper()
	deadline := time.Now().Add(3 * time.Minute)
	for err := check(); err != nil; err = check() {
		if time.Now().After(deadline) {
			c.t.Fatalf("timed out waiting for %s: %v", what, err)
		}
		time.Sleep(500 * time.Millisecond)
	}
}

func (c *cluster) logState() {
	for _, script := range []string{
		"kubectl events --for pod/web", "/opt/cni/bin/cleat events", "nft list table inet cleat",
	} {
		out, err := c.try("node-exec", "n1", "sh", "-c", script)
		c.t.Logf("%s (error: %v):\n%s", script, err, out)
	}
}
