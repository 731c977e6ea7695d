//go:build e2e

package e2e

import (
	"bytes"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"sync"
	"testing"
	"time"
)

// The bed's workers, and their addresses with IPv4 first.
var (
	workers       = []string{"n1", "n2"}
	nodeAddresses = map[string][]string{"n1": {"172.30.0.11", "fd00:30::11"}, "n2": {"172.30.0.12", "fd00:30::12"}}
)

// cluster is a running bed. Its methods fail the test, except those that return an error.
type cluster struct {
	t   *testing.T
	dir string
	env []string
}

// newCluster starts a bed with settings such as "BED_DUAL=1". A test mostly waits for its kubelets, so several run at once.
func newCluster(t *testing.T, settings ...string) *cluster {
	t.Helper()
	t.Parallel()
	c := &cluster{t: t, dir: t.TempDir()}
	c.env = append(append(os.Environ(), "BED_DIR="+c.dir, pluginPath()), settings...)
	// A test that times out runs no clean-up, so the bed must stop by itself.
	if deadline, ok := t.Deadline(); ok {
		c.env = append(c.env, fmt.Sprintf("BED_TTL=%.0f", time.Until(deadline).Seconds()+1))
	}
	t.Cleanup(func() { c.bed("down") })
	c.bed("up")
	t.Cleanup(func() {
		if t.Failed() {
			c.logState()
		}
	})
	return c
}

func (c *cluster) subtest(test func(c *cluster)) func(*testing.T) {
	return func(t *testing.T) { test(&cluster{t, c.dir, c.env}) }
}

// step runs a subtest on the cluster. Later steps build on it, so its failure ends the test.
func (c *cluster) step(name string, test func(c *cluster)) {
	c.t.Helper()
	if !c.t.Run(name, c.subtest(test)) {
		c.t.FailNow()
	}
}

// onEachWorker runs a subtest for each, all at once.
func (c *cluster) onEachWorker(name string, test func(c *cluster, node string)) {
	c.t.Helper()
	c.step(name, func(c *cluster) {
		// Parallel subtests would queue behind the other clusters.
		var running sync.WaitGroup
		for _, node := range workers {
			running.Go(func() { c.t.Run(node, c.subtest(func(c *cluster) { test(c, node) })) })
		}
		running.Wait()
	})
}

// together runs some subtests at once.
func (c *cluster) together(tests ...func(c *cluster)) {
	var running sync.WaitGroup
	for i, test := range tests {
		running.Go(func() { c.t.Run(fmt.Sprint(i), c.subtest(test)) })
	}
	running.Wait()
}

// try runs a verb of the bed and returns its trimmed output.
func (c *cluster) try(args ...string) (string, error) {
	return c.feed("", args...)
}

func (c *cluster) feed(input string, args ...string) (string, error) {
	var stderr bytes.Buffer
	cmd := exec.Command("../bed/cluster.sh", args...)
	cmd.Env, cmd.Stdin, cmd.Stderr = c.env, strings.NewReader(input), &stderr
	out, err := cmd.Output()
	if err != nil {
		err = fmt.Errorf("%s: %w: %s%s", cmd, err, out, &stderr)
	}
	return strings.TrimSpace(string(out)), err
}

// bed is try, and fails the test on an error.
func (c *cluster) bed(args ...string) string {
	c.t.Helper()
	out, err := c.try(args...)
	c.require(err)
	return out
}

func (c *cluster) kubectl(args ...string) string {
	c.t.Helper()
	return c.bed(append([]string{"kubectl"}, args...)...)
}

// create makes the objects of a YAML text.
func (c *cluster) create(objects string) {
	c.t.Helper()
	_, err := c.feed(objects, "kubectl", "create", "--validate=false", "-f", "-")
	c.require(err)
}

// tryOn runs a shell script on a node, in this package's directory.
func (c *cluster) tryOn(node, script string) (string, error) {
	return c.try("node-exec", node, "sh", "-ec", script)
}

// on is tryOn, and fails the test on an error.
func (c *cluster) on(node, script string) string {
	c.t.Helper()
	return c.bed("node-exec", node, "sh", "-ec", script)
}

func (c *cluster) require(err error) {
	c.t.Helper()
	if err != nil {
		c.t.Fatal(err)
	}
}

// await polls until check passes, and fails the test if it never does.
func (c *cluster) await(what string, check func() error) {
	c.t.Helper()
	deadline := time.Now().Add(timeout)
	pause := 20 * time.Millisecond
	for err := check(); err != nil; err = check() {
		if time.Now().After(deadline) {
			c.t.Fatalf("timed out waiting for %s: %v", what, err)
		}
		time.Sleep(pause)
		pause = min(2*pause, 500*time.Millisecond)
	}
}

// awaitOn polls until a script succeeds on a node, and returns its output.
func (c *cluster) awaitOn(node, what, script string) (out string) {
	c.t.Helper()
	c.await(what, func() (err error) {
		out, err = c.tryOn(node, script)
		return err
	})
	return out
}

func (c *cluster) logState() {
	for _, look := range [][2]string{
		{"cp", "kubectl get pods -A -o wide; kubectl events -A --types Warning | tail -n 15"},
		{"n1", "tail -n 25 /var/log/pods/*_cleat-*/cleatd/*.log; /opt/cni/bin/cleat events | tail -n 20"},
		{"n2", "tail -n 25 /var/log/pods/*_cleat-*/cleatd/*.log; /opt/cni/bin/cleat events | tail -n 20"},
		{"n1", "ip route; nft list table inet cleat"},
	} {
		out, _ := c.try("node-exec", look[0], "sh", "-c", "exec 2>&1; "+look[1])
		c.t.Logf("%s: %s\n%s", look[0], look[1], out)
	}
}
