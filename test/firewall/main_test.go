// Package firewall sends real packets through the rules that the built plugins make.
package firewall

import (
	"flag"
	"os"
	"testing"

	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

func TestMain(m *testing.M) {
	// The tests mostly wait: for the kernel, or for an answer that must not come.
	_ = flag.Set("test.parallel", "8")
	os.Exit(nettest.MainWithAgent(m.Run))
}
