//go:build e2e

package e2e

import (
	"cmp"
	"encoding/json"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

// state is all that a node holds for its pods.
type state struct {
	Attachments []attachment
	Leases      []string
	// Mappings has "PROTOCOL PORT ADDRESS" for each host port in the kernel.
	Mappings []string
	// InRules has each pod address that Cleat's table mentions anywhere.
	InRules []string
	Veths   int
}

// attachment is a row of `cleat ps --json`.
type attachment struct {
	State     string
	Addresses []string
	Ports     []port
}

type port struct {
	Protocol                string
	HostPort, ContainerPort int
}

var (
	portMap       = regexp.MustCompile(`(?s)map any_address4 \{.*?\n\t\}`)
	mapping       = regexp.MustCompile(`(tcp|udp|sctp) \. (\d+)(?: comment "[^"]*")? : (10\.244\.\d+\.\d+)`)
	legacyMapping = regexp.MustCompile(`-A CLEAT.* -p (tcp|udp|sctp) .*--dport (\d+) .*--to-destination (10\.244\.\d+\.\d+)`)
	// A subnet ends in 0 and a gateway in 1.
	podAddress = regexp.MustCompile(`\b10\.244\.\d+\.(?:[2-9]|\d\d+)\b`)
)

func (c *cluster) state(node string) state {
	c.t.Helper()
	var s state
	if err := json.Unmarshal([]byte(c.on(node, "/opt/cni/bin/cleat ps --json")), &s.Attachments); err != nil {
		c.t.Fatalf("cleat ps: %v", err)
	}
	for _, a := range s.Attachments {
		slices.SortFunc(a.Ports, func(a, b port) int { return cmp.Compare(a.HostPort, b.HostPort) })
	}
	s.Leases = c.leases(node)
	s.Veths = strings.Count(c.on(node, "ip -brief link show type veth"), "\n") // all but eth0

	// The table goes with the last pod.
	table := c.on(node, "if nft list tables | grep -qx 'table inet cleat'; then nft list table inet cleat; fi")
	for _, match := range slices.Concat(
		mapping.FindAllStringSubmatch(portMap.FindString(table), -1), legacyMapping.FindAllStringSubmatch(c.on(node, "iptables-legacy-save"), -1),
	) {
		s.Mappings = append(s.Mappings, strings.Join(match[1:], " "))
	}
	slices.Sort(s.Mappings)
	s.InRules = podAddress.FindAllString(table, -1)
	slices.Sort(s.InRules)
	s.InRules = slices.Compact(s.InRules)
	return s
}

// nftButPolicy lists nftables without NetworkPolicy, which is there whichever driver has the other rules.
const nftButPolicy = `rules=$(nft list ruleset); echo "$rules" | sed '/^table [a-z]* cleat_policy {/,/^}/d'`

func (c *cluster) leases(node string) []string {
	c.t.Helper()
	return sorted(strings.Fields(c.on(node,
		`find /var/lib/cni/networks -ignore_readdir_race -type f ! -name lock ! -name 'last_reserved_ip*' -printf '%f\n'`)))
}

// awaitOnly waits until a node has leases, links and rules for these pods and no others.
func (c *cluster) awaitOnly(node string, pods ...pod) {
	c.t.Helper()
	var want []string
	for _, p := range pods {
		want = append(want, p.addresses...)
	}
	c.await("what other pods had on "+node+" to go", func() error {
		got := c.state(node)
		stranger := func(address string) bool { return !slices.Contains(want, address) }
		dead := func(a attachment) bool { return a.State != "alive" }
		if !slices.Equal(got.Leases, sorted(want)) || got.Veths != len(pods) || len(got.Attachments) > len(pods) ||
			slices.ContainsFunc(got.InRules, stranger) || slices.ContainsFunc(got.Attachments, dead) {
			return fmt.Errorf("got %+v, want only %v", got, want)
		}
		return nil
	})
}

// snapshot lists, a fact to a line, all of a node that Cleat could change.
func (c *cluster) snapshot(node string) []string {
	c.t.Helper()
	return sorted(strings.Split(c.on(node, "testdata/snapshot.sh"), "\n"))
}

// unchanged fails the test unless a node is as in the snapshot.
func (c *cluster) unchanged(node string, before []string) {
	c.t.Helper()
	if changes := strings.Join(nettest.Diff(before, c.snapshot(node)), "\n"); changes != "" {
		c.t.Errorf("%s has changed (-before +now):\n%s", node, changes)
	}
}

func sorted(values []string) []string { return slices.Sorted(slices.Values(values)) }
