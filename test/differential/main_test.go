// Package differential sends the same calls through Debian's reference plugins and through
// Cleat, on twin hosts, and allows only the differences that the manual lists (see docs/reference/compatibility.md).
package differential

import (
	"flag"
	"os"
	"slices"
	"testing"

	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

func TestMain(m *testing.M) {
	// The reference plugins mostly wait: for duplicate address detection, or for the kernel.
	_ = flag.Set("test.parallel", "12")
	os.Exit(nettest.MainWithAgent(m.Run))
}

// everywhere needs no more than the build machine's kernel has.
var everywhere = slices.Concat(bridgeCases, ptpCases, macvlanCases, loopbackCases, hostLocalCases, staticCases,
	portmapCases, bandwidthCases, firewallCases, tuningCases, hostDeviceCases, sbrCases, dhcpCases, lifeCases, routeCases, formCases, mixedCases())

func TestKeys(t *testing.T) { compareAll(t, everywhere) }

func TestRandomChains(t *testing.T) { compareAll(t, randomCases(*seed, *randomCount, commonLinks)) }

func compareAll(t *testing.T, scenarios []scenario) {
	t.Parallel()
	for _, s := range scenarios {
		t.Run(s.name, func(t *testing.T) {
			t.Parallel()
			compare(t, s)
		})
	}
}
