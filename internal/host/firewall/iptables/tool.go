package iptables

import (
	"bytes"
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/cleatnet/cleat/internal/base/filelock"
	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/base/program"
	"github.com/cleatnet/cleat/internal/ledger"
)

const (
	lockFile    = "/run/xtables.lock"
	lockWait    = 30 * time.Second
	toolTimeout = lockWait + 20*time.Second
)

// Tool is the host's programs for one back end and family.
type Tool struct {
	save, restore string
	// waits is false before iptables 1.6.2, whose restore ignores the xtables lock.
	waits bool
}

// PlainTool returns the programs that others get by running iptables, whichever back end that is.
func PlainTool(family kernel.Family) (Tool, error) {
	name := kernel.Pick(family, "iptables", "ip6tables")
	tool, found := toolNamed(name)
	if !found {
		return Tool{}, fmt.Errorf("%s-restore is not installed; install iptables", name)
	}
	// Some releases exit with a failure after their usage.
	usage, _ := program.Command{Path: tool.restore, Args: []string{"--help"}, Timeout: toolTimeout, WithStderr: true}.Run()
	tool.waits = bytes.Contains(usage, []byte("--wait"))
	return tool, nil
}

// FindTool looks for the programs under the back end's own name, and then
// under the plain one, which is all that iptables before 1.8 has.
func FindTool(backend ledger.Driver, family kernel.Family) (Tool, error) {
	plain := kernel.Pick(family, "iptables", "ip6tables")
	specific := plain + strings.TrimPrefix(string(backend), "iptables")
	if tool, found := toolNamed(specific); found {
		return tool, nil
	}
	if tool, err := PlainTool(family); err == nil {
		version, _ := program.Command{Path: strings.TrimSuffix(tool.save, "-save"),
			Args: []string{"--version"}, Timeout: toolTimeout}.Run()
		if bytes.Contains(version, []byte("nf_tables")) == (backend == ledger.IPTablesNFT) {
			return tool, nil
		}
	}
	return Tool{}, fmt.Errorf("neither %[1]s-restore nor an %[2]s-restore for that back end is installed; install iptables",
		specific, plain)
}

func toolNamed(name string) (Tool, bool) {
	save, hasSave := program.Find(name+"-save", program.SystemDirs()...)
	restore, hasRestore := program.Find(name+"-restore", program.SystemDirs()...)
	return Tool{save, restore, true}, hasSave && hasRestore
}

// RandomPorts reports whether MASQUERADE has --random-fully, which came with iptables 1.6.2.
func (t Tool) RandomPorts() bool { return t.offers("MASQUERADE", "--random-fully") }

// ShiftsPorts reports whether DNAT can add an offset to a port. The target's help text shows the option only if the kernel
// supports it too.
func (t Tool) ShiftsPorts() bool { return t.offers("DNAT", "[/port]") }

func (t Tool) offers(target, option string) bool {
	usage, _ := program.Command{Path: strings.TrimSuffix(t.save, "-save"),
		Args: []string{"-j", target, "-h"}, Timeout: toolTimeout}.Run()
	return bytes.Contains(usage, []byte(option))
}

// Save lists every table that exists. It names no table, because that would create it.
func (t Tool) Save() (Saved, error) {
	out, err := program.Command{Path: t.save, Timeout: toolTimeout}.Run()
	if unparsed(err) {
		return t.saveParsable()
	} else if err != nil {
		return t.saveByName(err)
	}
	return Parse(string(out)), nil
}

// unparsed reports whether iptables-nft has given up at a rule that nft wrote.
func unparsed(err error) bool {
	return err != nil && strings.Contains(err.Error(), "Parsing nftables rule failed")
}

// saveParsable leaves out the tables with such a rule, as iptables-save itself does for other kinds of them.
func (t Tool) saveParsable() (Saved, error) {
	var all []byte
	for _, name := range usualTables {
		out, err := program.Command{Path: t.save, Args: []string{"-t", name}, Timeout: toolTimeout}.Run()
		if err == nil {
			all = append(all, out...)
		} else if !unparsed(err) {
			return nil, err
		}
	}
	return Parse(string(all)), nil
}

// Script is commands for iptables-restore, by table.
type Script map[string][]string

// Add appends a command.
func (s Script) Add(table string, command ...string) {
	s[table] = append(s[table], strings.Join(command, " "))
}

// Restore runs a script. Each table changes at once, and all else in it stays.
func (t Tool) Restore(script Script) error {
	var text bytes.Buffer
	for table, commands := range script {
		fmt.Fprintf(&text, "*%s\n%s\nCOMMIT\n", table, strings.Join(commands, "\n"))
	}
	args := []string{"--noflush"}
	if t.waits {
		args = append(args, "--wait", strconv.Itoa(int(lockWait.Seconds())))
	} else {
		lock, err := filelock.Whole(lockFile, 0o600)
		if err != nil {
			return err
		}
		defer lock.Release()
	}
	_, err := program.Command{Path: t.restore, Args: args, Stdin: text.Bytes(), Timeout: toolTimeout}.Run()
	if err != nil && strings.Contains(err.Error(), "holding the xtables lock") {
		return fmt.Errorf("%w (%s: %s)", err, lockFile, filelock.Holders(lockFile))
	}
	return err
}
