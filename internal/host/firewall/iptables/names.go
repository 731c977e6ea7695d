package iptables

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/base/program"
)

// The kernel's list of legacy tables belongs to whoever was root when the network namespace was made.
// RootlessKit makes that together with the user namespace, before anybody is root there, so the list
// is closed to it for good. The tables are then asked for by name. That makes them, empty, but only
// in the user's own namespace.
var usualTables = []string{"filter", "nat", "mangle", "raw"}

// legacyNames lists the family's tables. If hidden, they are only those that may exist.
func legacyNames(family kernel.Family) (names []string, hidden bool, _ error) {
	list, err := os.ReadFile("/proc/thread-self/net/" + kernel.Pick(family, "ip", "ip6") + "_tables_names")
	if errors.Is(err, fs.ErrPermission) {
		return usualTables, true, nil
	} else if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, false, fmt.Errorf("list the tables of iptables-legacy: %w", err)
	}
	return strings.Fields(string(list)), false, nil
}

// saveByName is Save for an iptables-legacy that has failed to read that list. Any other failure stands.
func (t Tool) saveByName(failure error) (Saved, error) {
	family := kernel.IPv4
	if strings.HasPrefix(filepath.Base(t.save), "ip6") {
		family = kernel.IPv6
	}
	if _, hidden, _ := legacyNames(family); !hidden || !strings.Contains(failure.Error(), "_tables_names") {
		return nil, failure
	}
	tables, err := new(Legacy).Peek(family)
	if err != nil {
		return nil, err
	}
	var all []byte
	for name := range tables {
		out, err := program.Command{Path: t.save, Args: []string{"-t", name}, Timeout: toolTimeout}.Run()
		if err != nil {
			return nil, err
		}
		all = append(all, out...)
	}
	return Parse(string(all)), nil
}
