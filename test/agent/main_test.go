// Package agent tests cleatd on hosts that share a LAN and Debian's etcd.
package agent

import (
	"flag"
	"os"
	"testing"

	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

func TestMain(m *testing.M) {
	// The tests mostly wait: for the agent, or for an answer that must not come.
	_ = flag.Set("test.parallel", "8")
	os.Exit(nettest.MainWithAgent(m.Run))
}
