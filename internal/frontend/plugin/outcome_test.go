package plugin

import (
	"errors"
	"fmt"
	"net"
	"path/filepath"
	"testing"
	"time"

	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/base/filelock"
	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/ledger"
)

// These causes all reach the runtime with one code, most of them through the agent's socket.
func TestCausesOfTryAgainLater(t *testing.T) {
	ask := func(answer error) error {
		dir := t.TempDir()
		if answer != nil {
			listener, err := net.Listen("unix", filepath.Join(dir, "agent.sock"))
			if err != nil {
				t.Fatal(err)
			}
			defer listener.Close()
			go func() {
				if conn, err := listener.Accept(); err == nil {
					defer conn.Close()
					_, _ = conn.Read(make([]byte, 1024))
					_, _ = conn.Write(cni.JSON(agentapi.Reply(nil, answer)))
				}
			}()
		}
		_, err := agentapi.Ask[struct{}](dir, agentapi.Ping, nil, time.Minute)
		return cni.TryAgainLater.Errorf("network a: %w", err)
	}
	for want, err := range map[ledger.Cause]error{
		ledger.CauseAgent:     ask(nil),
		ledger.CauseNoAddress: ask(cni.NoAddress.Errorf("full")),
		ledger.CauseAPIServer: ask(cni.TryAgainLater.Errorf("%w: refused", agentapi.ErrAPIServer)),
		ledger.CauseNotReady:  ask(errors.New("not yet")),
		ledger.CauseTimeout:   fmt.Errorf("lock: %w", filelock.ErrTimeout),
	} {
		if got := causeOf(err); got != want {
			t.Errorf("%v has the cause %q, want %q", err, got, want)
		}
	}
}
