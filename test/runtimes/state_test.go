package runtimes

import (
	"encoding/json"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
)

// attachment is a row of `cleat ps --json`.
type attachment struct {
	Network, ContainerID, State string
	Addresses                   []string
	Ports                       []port
}

type port struct {
	Protocol, HostIP        string
	HostPort, ContainerPort int
}

// alive describes a living attachment with no ports.
func alive(network, id string, addresses ...string) attachment {
	return attachment{Network: network, ContainerID: id, State: "alive", Addresses: addresses}
}

// published returns the attachment as the holder of hostPort, in each of its families.
func (a attachment) published() attachment {
	for _, address := range a.Addresses {
		wildcard := "0.0.0.0"
		if strings.Contains(address, ":") {
			wildcard = "::"
		}
		a.Ports = append(a.Ports, port{"tcp", wildcard, hostPort, 80})
	}
	return a
}

// inspect runs a script where the plugins run.
func (h *host) inspect(script string) string {
	h.t.Helper()
	return h.Sh("%s sh -e <<'END'\n%s\nEND", h.enter, script)
}

func (h *host) attachments() []attachment {
	h.t.Helper()
	var list []attachment
	if err := json.Unmarshal([]byte(h.inspect("/opt/cni/bin/cleat ps --json")), &list); err != nil {
		h.t.Fatalf("cleat ps: %v", err)
	}
	return list
}

// holdsOnly fails the test unless the records, leases, links and rules are
// those of these attachments, with nothing left of any earlier one.
func (h *host) holdsOnly(want ...attachment) {
	h.t.Helper()
	var addresses []string
	published := false
	for _, a := range want {
		published = published || len(a.Ports) > 0
		for _, cidr := range a.Addresses {
			address, _, _ := strings.Cut(cidr, "/")
			addresses = append(addresses, address)
		}
	}
	h.seen = append(h.seen, addresses...)

	h.same("cleat ps", want, h.attachments())
	h.same("leases", addresses, strings.Fields(h.inspect(
		`find /var/lib/cni -path '*/networks/*' -type f ! -name lock ! -name 'last_reserved_ip*' -printf '%f\n'`)))
	h.same("number of veths", strconv.Itoa(len(want)),
		h.inspect(`ip -oneline link show type veth | sed '/ uplink@/d' | wc -l`))

	rules := h.inspect("nft --stateless list ruleset; iptables-legacy -t nat -S; ip6tables-legacy -t nat -S")
	for _, address := range h.seen {
		if !slices.Contains(addresses, address) && mentions(rules, address) {
			h.t.Errorf("the rules still mention %s:\n%s", address, rules)
		}
	}
	if got := mentions(rules, strconv.Itoa(hostPort)); got != published {
		h.t.Errorf("the rules mention port %d: %t, want %t:\n%s", hostPort, got, published, rules)
	}
}

// same compares two values, whatever the order of their lists.
func (h *host) same(what string, want, got any) {
	h.t.Helper()
	diff := cmp.Diff(want, got, cmpopts.EquateEmpty(), cmpopts.SortSlices(strings.Compare),
		cmpopts.SortSlices(func(a, b attachment) bool { return a.Network+a.ContainerID < b.Network+b.ContainerID }))
	if diff != "" {
		h.t.Errorf("%s (-want +got):\n%s", what, diff)
	}
}

func mentions(text, word string) bool {
	return regexp.MustCompile(`\b` + regexp.QuoteMeta(word) + `\b`).MatchString(text)
}
