// Package iptableswrapper replaces the iptables programs where both back ends are installed, as in a container image.
// It runs the back end that the host uses.
package iptableswrapper

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"github.com/cleatnet/cleat/internal/base/program"
	"github.com/cleatnet/cleat/internal/engine/delegate"
	"github.com/cleatnet/cleat/internal/host/firewall"
	"github.com/cleatnet/cleat/internal/host/install"
	"github.com/cleatnet/cleat/internal/ledger"
)

const ownName = "iptables-wrapper"

var iptablesNames = []string{"iptables", "iptables-save", "iptables-restore", "ip6tables", "ip6tables-save", "ip6tables-restore"}

// Handles reports whether name is one of the program names that the wrapper provides.
func Handles(name string) bool { return name == ownName || slices.Contains(iptablesNames, name) }

// Main replaces this process with the real iptables program. It returns an exit code only after installing the links,
// or on a failure.
func Main(argv []string) int {
	name := filepath.Base(argv[0])
	// The real programs are looked for first in the directory that the wrapper was started from, without following
	// links.
	started, _ := exec.LookPath(argv[0])
	dirs := program.SystemDirs()
	if started != "" {
		dirs = append([]string{filepath.Dir(started)}, dirs...)
	}
	var err error
	if name == ownName && slices.Equal(argv[1:], []string{"install"}) {
		err = link(started, dirs)
	} else {
		err = execBackend(strings.TrimSuffix(name, "-wrapper"), argv[1:], dirs)
	}
	if err != nil {
		fmt.Fprintf(os.Stderr, "%s: %v\n", ownName, err)
		return 1
	}
	return 0
}

// execBackend detects the host's back end and executes its program. It detects again on each call, and rewrites no
// link. So the choice follows the host, calls cannot race, and a read-only root file system works.
func execBackend(name string, args, dirs []string) error {
	var hostFirewall firewall.Firewall
	choice, err := hostFirewall.Detect()
	if hostFirewall.Close(); errors.Is(err, fs.ErrPermission) {
		choice.Driver = ledger.IPTablesNFT // Without privileges, both back ends can only print their version.
	} else if err != nil {
		return fmt.Errorf("find out which back end the host uses: %w", err)
	}
	path, err := find(choice.Driver, dirs)
	if err != nil {
		return fmt.Errorf("the host uses %s: %w", choice, err)
	}
	return fmt.Errorf("run %s: %w", path, syscall.Exec(path, append([]string{name}, args...), os.Environ()))
}

// find returns the path of a back end's multi-call program, which decides what to do from argv[0].
func find(backend ledger.Driver, dirs []string) (string, error) {
	name := "x" + strings.TrimPrefix(string(backend), "ip") + "-multi"
	path, found := program.Find(name, dirs...)
	if !found || delegate.IsSelf(path) {
		return "", fmt.Errorf("%s is not installed; the wrapper needs both back ends of iptables 1.8.4 or later", name)
	}
	return path, nil
}

func link(started string, dirs []string) error {
	if started == "" {
		return errors.New("cannot tell which directory it is in; start it by its path")
	}
	for _, backend := range []ledger.Driver{ledger.IPTablesLegacy, ledger.IPTablesNFT} {
		if _, err := find(backend, dirs); err != nil {
			return err
		}
	}
	for _, name := range iptablesNames {
		if err := install.Symlink(ownName, filepath.Join(filepath.Dir(started), name)); err != nil {
			return err
		}
	}
	return nil
}
