//go:build e2e

// Package e2e runs Cleat under real Kubernetes, on the cluster of ../bed. It
// needs what `make e2e` gives it: dist/cleat-image.tar, bin/kubectl-cleat, bin/conformance, and helm's path in $HELM.
package e2e

import (
	"flag"
	"os"
	"testing"
	"time"

	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

var timeout time.Duration

func TestMain(m *testing.M) {
	flag.DurationVar(&timeout, "wait", 3*time.Minute, "how long to wait for any one thing to happen")
	os.Exit(nettest.Main(m.Run))
}
