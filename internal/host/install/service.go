package install

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/cleatnet/cleat/deploy/systemd"
	programs "github.com/cleatnet/cleat/internal/base/program"
)

const (
	// Unit is the agent's systemd service.
	Unit = "cleatd.service"

	unitPath     = "/etc/systemd/system/" + Unit
	unitMark     = "# Written by cleat install, which overwrites it. Put your settings in /etc/default/cleatd.\n"
	unitDefaults = "/etc/default/cleatd"

	binDirVariable = "FLANNELD_CNI_BIN_DIR"

	// driverAgent is the agent's path on a host that has only the Podman driver. It cannot be beside the driver, since
	// Podman lists every file there as a driver.
	driverAgent = "/usr/local/libexec/cleat/" + agent
)

// ErrNoSystemd means that the host has another init system, or that the caller is in a container.
var ErrNoSystemd = errors.New("systemd is not running here")

func systemctl(args ...string) (string, error) {
	// The agent has 90 s to become ready.
	out, err := programs.Command{Path: "systemctl", Args: args, Timeout: 2 * time.Minute}.Run()
	return string(out), err
}

// Service is what systemd knows of the agent's unit.
type Service struct {
	exists, masked, enabled bool
	// written is set for the unit that `cleat install` wrote, and not for a package's or the operator's.
	written bool
	// Active is set while the unit is running or starting, and Running only once it has started. A unit that keeps
	// failing is always starting.
	Active, Running bool
	// Standalone is set unless the operator has configured the agent to do more than healing.
	Standalone bool
}

// FindService asks systemd.
func FindService() (Service, error) {
	if _, err := os.Stat("/run/systemd/system"); err != nil {
		return Service{}, ErrNoSystemd
	}
	out, err := systemctl("show", "--property=LoadState,ActiveState,UnitFileState,ExecStart,Environment", Unit)
	if err != nil {
		return Service{}, fmt.Errorf("ask systemd about %s: %w", Unit, err)
	}
	property := map[string]string{}
	for line := range strings.Lines(out) {
		name, value, _ := strings.Cut(strings.TrimSpace(line), "=")
		property[name] = value
	}
	service := Service{
		exists:  property["LoadState"] != "not-found",
		masked:  property["LoadState"] == "masked",
		enabled: property["UnitFileState"] == "enabled",
		written: writtenUnit() != "",
		Active:  property["ActiveState"] == "active" || property["ActiveState"] == "activating",
		Running: property["ActiveState"] == "active",
	}
	arguments := property["ExecStart"]
	if !service.exists {
		arguments = configuredArguments("--standalone")
	} else if strings.Contains(arguments, "$CLEATD_ARGS") {
		arguments = configuredArguments(property["Environment"])
	}
	service.Standalone = strings.Contains(arguments, "-standalone")
	return service, nil
}

// configuredArguments returns text that contains the value of CLEATD_ARGS. A value in /etc/default/cleatd
// overrides the unit's environment.
func configuredArguments(environment string) string {
	defaults, _ := os.ReadFile(unitDefaults)
	for line := range strings.Lines(string(defaults)) {
		if value, found := strings.CutPrefix(strings.TrimSpace(line), "CLEATD_ARGS="); found {
			environment = value
		}
	}
	return environment
}

// writtenUnit returns the unit that `cleat install` wrote, or "" if there is none.
func writtenUnit() string {
	if text, _ := os.ReadFile(unitPath); strings.HasPrefix(string(text), unitMark) {
		return string(text)
	}
	return ""
}

// StartAgent has systemd run the standalone agent, now and at every boot. It writes a unit unless a package or the
// operator has provided one. binDir is the plugin directory, or "" if only the Podman driver is installed. agentRuns says
// that a standalone agent is already running, which may be the unit's.
func StartAgent(binDir string, agentRuns bool) error {
	service, err := FindService()
	switch {
	case err != nil:
		return err
	case service.masked:
		return fmt.Errorf("%s is masked", Unit)
	case !service.Standalone && !service.Active:
		return fmt.Errorf("%s is stopped, and is set up to do more than heal, so starting it is left to you", Unit)
	case agentRuns && !service.Active:
		// A second agent would exit at once, and systemd would restart it every second.
		return fmt.Errorf("a standalone agent runs outside %s", Unit)
	case os.Geteuid() != 0:
		return errors.New("only root can set up the agent")
	}
	start := "start"
	// An agent that is set up for a plugin directory serves the Podman driver too, so installing the
	// driver leaves its unit alone.
	if !service.exists || service.written && (binDir != "" || !strings.Contains(writtenUnit(), binDirVariable)) {
		if err := writeUnit(binDir); err != nil {
			return err
		}
		start = "restart" // The agent's program may have been replaced.
	}
	if service.Standalone && !service.enabled {
		if _, err := systemctl("enable", Unit); err != nil {
			return err
		}
	}
	_, err = systemctl(start, Unit)
	return err
}

func writeUnit(binDir string) error {
	original, found := agentBeside()
	if !found {
		return fmt.Errorf("%s, which is built with this program, is not beside it", agent)
	}
	// The agent must use the same ledger as the plugins.
	environment := slices.DeleteFunc(os.Environ(), func(variable string) bool {
		return !strings.HasPrefix(variable, "CLEAT_STATE_DIR=") && !strings.HasPrefix(variable, "CLEAT_RUN_DIR=")
	})
	path := driverAgent
	if binDir == "" {
		if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
			return fmt.Errorf("make the agent's directory: %w", err)
		} else if err := put(path, copyOf(original)); err != nil {
			return err
		}
	} else {
		binDir, _ = filepath.Abs(binDir)
		path, environment = filepath.Join(binDir, agent), append(environment, binDirVariable+"="+binDir)
	}
	if strings.ContainsFunc(path, func(r rune) bool { return r < ' ' || strings.ContainsRune(`"'\$`, r) }) {
		return fmt.Errorf("systemd cannot run %q, whose path has a special character", path)
	}
	if _, err := WriteFile(unitPath, []byte(renderUnit(path, environment)), 0o644); err != nil {
		return err
	}
	_, err := systemctl("daemon-reload")
	return err
}

// renderUnit returns the packages' unit, changed to run the program at path. If that program is deleted, systemd
// stops trying to start it.
func renderUnit(path string, environment []string) string {
	path = strings.ReplaceAll(path, "%", "%%")
	var settings strings.Builder
	for _, variable := range environment {
		fmt.Fprintf(&settings, "Environment=%q\n", strings.ReplaceAll(variable, "%", "%%"))
	}
	return unitMark + strings.NewReplacer(
		"[Unit]\n", "[Unit]\nConditionFileIsExecutable="+path+"\n",
		"ExecStart=/usr/local/bin/"+agent, settings.String()+"ExecStart="+strconv.Quote(path),
	).Replace(systemd.AgentUnit)
}

// PlanRemoval lists the steps that stop and remove the service. It leaves alone an agent that the operator
// runs for more than healing.
func (s Service) PlanRemoval() (plan []Step) {
	if !s.exists || s.masked || s.Active && !s.Standalone {
		return nil
	}
	if s.Active || s.enabled {
		plan = append(plan, Step{Text: "stop and disable " + Unit, Do: func() error {
			_, err := systemctl("disable", "--now", Unit)
			return err
		}})
	}
	if !s.written {
		return plan
	}
	if IsCleat(driverAgent) {
		plan = append(plan, Step{Text: "remove " + driverAgent, Do: func() error {
			err := os.Remove(driverAgent)
			// ErrExist means that the directory holds something else.
			if dirErr := os.Remove(filepath.Dir(driverAgent)); !errors.Is(dirErr, fs.ErrExist) {
				err = errors.Join(err, dirErr)
			}
			return err
		}})
	}
	return append(plan, Step{Text: "remove " + unitPath, Do: func() error {
		if err := os.Remove(unitPath); err != nil {
			return err
		}
		_, err := systemctl("daemon-reload")
		return err
	}})
}
