//go:build linux

package agentapi

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"syscall"
	"time"

	"github.com/cleatnet/cleat/internal/base/program"
	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/ledger"
)

// The requests that `dhcp daemon` answers too.
const (
	// PingDHCP has no body and no answer but an error.
	PingDHCP Op = "dhcp-ping"
	// AdvanceDHCP takes an Attempt, and is answered with a Progress.
	AdvanceDHCP Op = "dhcp-advance"
)

// Attempt asks for the next exchange of a lease that an ADD has recorded.
type Attempt struct {
	Key ledger.Key `json:"key"`
	// Failures counts the exchanges that have failed.
	Failures int `json:"failures,omitempty"`
}

// Progress is the lease after an exchange.
type Progress struct {
	Lease ledger.DHCP `json:"lease"`
	// Trouble says why the exchange failed. The next may follow after Pause, unless it is time to GiveUp.
	Trouble string        `json:"trouble,omitempty"`
	Pause   time.Duration `json:"pause,omitempty"`
	GiveUp  bool          `json:"giveUp,omitempty"`
}

// MaxExchange is the longest that one exchange may take.
const MaxExchange = 50 * time.Second

// A daemon that systemd starts on demand needs a moment.
const pingTimeout = 5 * time.Second

// Renewer is the socket of a process that gets and renews DHCP leases.
type Renewer string

// Ping fails with ErrForeign if the reference daemon has the socket.
func (r Renewer) Ping() error {
	_, err := askAt[struct{}](string(r), PingDHCP, nil, pingTimeout)
	return err
}

// Advance asks for one DHCP exchange.
func (r Renewer) Advance(attempt Attempt) (Progress, error) {
	return askAt[Progress](string(r), AdvanceDHCP, attempt, MaxExchange+5*time.Second)
}

// FindRenewer returns whoever can renew leases. It prefers the daemon, whose flags the user may have set, to the agent.
func FindRenewer(daemonSocket, runDir string) (Renewer, error) {
	daemon, agent := Renewer(daemonSocket), Renewer(SocketPath(runDir))
	daemonErr := daemon.Ping()
	if daemonErr == nil {
		return daemon, nil
	}
	const nobody = "nobody would renew a DHCP lease: "
	switch agentErr := agent.Ping(); {
	case agentErr == nil:
		return agent, nil
	case errors.Is(daemonErr, ErrForeign):
		return "", cni.TryAgainLater.Errorf(nobody+"%s is still the reference plugin's daemon's; "+
			"restart that, so that it runs Cleat's: systemctl restart cni-dhcp", daemon)
	case !errors.Is(daemonErr, ErrNoAgent):
		return "", cni.TryAgainLater.Errorf(nobody+"on %s: %w; restart `dhcp daemon`", daemon, daemonErr)
	case !errors.Is(agentErr, ErrNoAgent):
		return "", cni.TryAgainLater.Errorf(nobody+"%w; restart it", agentErr)
	}
	return "", cni.TryAgainLater.Errorf(nobody+"cleatd is not running, and no daemon listens on %s; "+
		"start `cleatd --standalone` or `dhcp daemon`", daemon)
}

// DHCPCommand is the first argument that makes cleatd `dhcp daemon`.
const DHCPCommand = "dhcp-daemon"

// BecomeDHCPDaemon replaces this process with cleatd, so that the process ID and systemd's socket stay. It returns only if it fails.
func BecomeDHCPDaemon(flags []string) error {
	self, err := os.Executable()
	if err != nil {
		return err
	}
	agent, found := program.Find("cleatd", append([]string{filepath.Dir(self)}, program.SystemDirs()...)...)
	if !found {
		return fmt.Errorf("the daemon is a part of cleatd, which is neither in %s nor in PATH; install it there", filepath.Dir(self))
	}
	return fmt.Errorf("run %s: %w", agent, syscall.Exec(agent, append([]string{agent, DHCPCommand}, flags...), os.Environ()))
}
