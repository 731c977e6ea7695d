//go:build e2e

package e2e

import (
	"cmp"
	"encoding/json"
	"regexp"
	"slices"
	"strings"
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
	mapping = regexp.MustCompile(`(tcp|udp|sctp) \. (\d+)(?: comment "[^"]*")? : (10\.244\.\d+\.\d+)`)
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
	s.Leases = strings.Fields(c.on(node,
		`find /var/lib/cni/networks -type f ! -name lock ! -name 'last_reserved_ip*' -printf '%f\n'`))
	s.Veths = strings.Count(c.on(node, "ip -brief link show type veth"), "\n") // all but eth0

	// The table goes with the last pod.
	list := func(what string) string {
		return c.on(node, "if nft list tables | grep -q 'inet cleat'; then nft list "+what+"; fi")
	}
	for _, match := range mapping.FindAllStringSubmatch(list("map inet cleat any_address4"), -1) {
		s.Mappings = append(s.Mappings, strings.Join(match[1:], " "))
	}
	slices.Sort(s.Mappings)
	s.InRules = podAddress.FindAllString(list("table inet cleat"), -1)
	slices.Sort(s.InRules)
	s.InRules = slices.Compact(s.InRules)
	return s
}
