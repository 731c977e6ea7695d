// Package agent tests cleatd on hosts that share a LAN and Debian's etcd.
package agent

import (
	"os"
	"testing"

	"github.com/cleatnet/cleat/internal/nettest"
)

func TestMain(m *testing.M) { os.Exit(nettest.MainWithAgent(m.Run)) }
