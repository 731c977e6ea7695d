package nettest

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
)

// The tests take thousands of snapshots. So a snapshot starts as few programs as it can, with no shell
// around them, and filters their output here.

// Rules lists the rules of nftables (which holds those of iptables-nft) and of
// iptables-legacy, without counters.
func (h *Host) Rules() (text string) {
	h.t.Helper()
	h.Must(func() (err error) {
		text, err = listRules()
		return err
	})
	return text
}

// Snapshot lists, a fact to a line, all that a plugin could leave on the host.
// It omits what comes and goes with a bridge's carrier.
func (h *Host) Snapshot() (facts []string) {
	h.t.Helper()
	h.Must(func() error {
		rules, err := listRules()
		facts = slices.Concat(strings.Split(rules, "\n"), localnetFacts(), fileFacts())
		for _, list := range []func() ([]string, error){linkFacts, routeFacts, qdiscFacts} {
			more, listErr := list()
			facts, err = append(facts, more...), errors.Join(err, listErr)
		}
		return err
	})
	for i, fact := range facts {
		facts[i] = strings.TrimSpace(fact)
	}
	slices.Sort(facts)
	return facts
}

// Leases lists the addresses that host-local holds for a network.
func (h *Host) Leases(network string) []string {
	h.t.Helper()
	leases := []string{}
	h.Must(func() error {
		entries, _ := os.ReadDir("/var/lib/cni/networks/" + network) // A network that was never used has no directory.
		for _, entry := range entries {
			if name := entry.Name(); name != "lock" && name[0] != '.' && !strings.HasPrefix(name, "last_reserved_ip") {
				leases = append(leases, name)
			}
		}
		return nil
	})
	return leases
}

// output runs a program of the system inside Do, and returns the lines that it printed.
func output(input, program string, args ...string) ([]string, error) {
	for _, dir := range filepath.SplitList(systemDirs) {
		if path, err := exec.LookPath(filepath.Join(dir, program)); err == nil {
			program = path
			break
		}
	}
	ctx, cancel := context.WithTimeout(context.Background(), commandTimeout)
	defer cancel()
	var stderr bytes.Buffer
	cmd := exec.CommandContext(ctx, program, args...)
	if cmd.Env, cmd.Stderr = []string{systemPath}, &stderr; input != "" {
		cmd.Stdin = strings.NewReader(input)
	}
	out, err := cmd.Output()
	if err != nil {
		err = fmt.Errorf("%s: %w: %s", cmd, err, bytes.TrimSpace(stderr.Bytes()))
	}
	return slices.Collect(strings.Lines(string(out))), err
}

var chainCounters = regexp.MustCompile(`(?m) \[\d+:\d+\]$`)

func listRules() (string, error) {
	lines, err := output("", "nft", "--stateless", "list", "ruleset")
	for _, family := range []string{"ip", "ip6"} {
		// iptables-legacy-save prints the tables that this file names.
		if tables, _ := os.ReadFile("/proc/thread-self/net/" + family + "_tables_names"); len(tables) == 0 {
			continue
		}
		saved, _ := output("", family+"tables-legacy-save") // Some tests break this program on purpose.
		for _, line := range saved {
			if line[0] != '#' {
				lines = append(lines, chainCounters.ReplaceAllString(line, ""))
			}
		}
	}
	return strings.TrimSpace(strings.Join(lines, "")), err
}

// routeFacts lists the main table's routes in both families, and the permanent neighbours.
func routeFacts() (facts []string, err error) {
	// Only "table all" lists both families at once. It names each route's table, except for the main one.
	lines, err := output("route show table all\nneigh show nud permanent\n", "ip", "-oneline", "-batch", "-")
	for _, line := range lines {
		if strings.Contains(line, " PERMANENT") {
			facts = append(facts, line)
		} else if !strings.Contains(line, " table ") && !strings.HasPrefix(line, "fe80") {
			facts = append(facts, "route "+strings.ReplaceAll(line, " linkdown", ""))
		}
	}
	return facts, err
}

// qdiscFacts lists the qdiscs, and the BPF filters on the ingress of each clsact.
func qdiscFacts() (facts []string, err error) {
	qdiscs, err := output("", "tc", "qdisc", "show")
	for _, qdisc := range qdiscs {
		if !strings.Contains(qdisc, "noqueue") {
			facts = append(facts, qdisc)
		}
		// As in "qdisc clsact ffff: dev br0 parent ffff:fff1".
		if words := strings.Fields(qdisc); len(words) > 4 && words[1] == "clsact" {
			filters, _ := output("", "tc", "filter", "show", "dev", words[4], "ingress") // The link may have gone meanwhile.
			for _, filter := range filters {
				if strings.Contains(filter, " bpf ") {
					facts = append(facts, words[4]+" "+filter)
				}
			}
		}
	}
	return facts, err
}

// localnetFacts lists the links that have route_localnet on.
func localnetFacts() (facts []string) {
	links, _ := filepath.Glob("/proc/sys/net/ipv4/conf/*")
	for _, link := range links {
		if value, _ := os.ReadFile(link + "/route_localnet"); bytes.HasPrefix(value, []byte("1")) {
			facts = append(facts, link+"/route_localnet:1")
		}
	}
	return facts
}

// fileFacts lists the plugins' files, except the event log and the readiness marks.
func fileFacts() (paths []string) {
	_ = filepath.WalkDir("/var/lib/cni", func(path string, entry fs.DirEntry, err error) error {
		// A call that is still running may remove a directory during the walk.
		if err == nil && !entry.IsDir() && !strings.HasPrefix(entry.Name(), "events.log") && !strings.Contains(path, "/cleat/ready/") {
			paths = append(paths, path)
		}
		return nil
	})
	return paths
}
