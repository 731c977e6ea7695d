//go:build e2e

// Package e2e runs Cleat under real Kubernetes, on the cluster of ../bed.
package e2e

import (
	"os"
	"testing"

	"github.com/cleatnet/cleat/internal/nettest"
)

func TestMain(m *testing.M) { os.Exit(nettest.Main(m.Run)) }
