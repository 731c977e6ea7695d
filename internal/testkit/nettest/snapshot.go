package nettest

import (
	"net"
	"slices"
	"strings"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Rules lists the rules of nftables (which holds those of iptables-nft) and of
// iptables-legacy, without counters.
func (h *Host) Rules() string {
	h.t.Helper()
	return h.Sh(`nft --stateless list ruleset 2>/dev/null
		{ iptables-legacy-save; ip6tables-legacy-save; } | sed -E '/^#/d; s/ \[[0-9]+:[0-9]+\]$//'`)
}

// Snapshot lists, a fact to a line, all that a plugin could leave on the host.
// It omits what comes and goes with a bridge's carrier.
func (h *Host) Snapshot() []string {
	h.t.Helper()
	lines := strings.Split(h.Rules()+"\n"+h.Sh(`
		ip -brief link | awk '{sub(/@.*/, "", $1); print "link", $1}'
		ip -oneline addr show scope global | awk '{print "address", $2, $4}'
		{ ip route; ip -6 route; } | sed '/^fe80/d; s/ linkdown//; s/^/route /'
		ip neigh show nud permanent
		tc qdisc show | sed '/noqueue/d'
		for dev in $(tc qdisc show | awk '$2 == "clsact" {print $5}'); do tc filter show dev $dev ingress 2>/dev/null | sed -n "/ bpf /s/^/$dev /p"; done
		grep -H 1 /proc/sys/net/ipv4/conf/*/route_localnet || true
		find /var/lib/cni ! -type d ! -name 'events.log*' ! -path '*/cleat/ready/*' 2>/dev/null || true`), "\n")
	for i, line := range lines {
		lines[i] = strings.TrimSpace(line)
	}
	lines = append(lines, h.tcxPrograms()...)
	slices.Sort(lines)
	return lines
}

// tcxPrograms has a line for each link with an eBPF program on its ingress, which no installed tool lists.
func (h *Host) tcxPrograms() (lines []string) {
	h.Must(func() error {
		links, err := net.Interfaces()
		for _, link := range links {
			// This is the part of union bpf_attr for BPF_PROG_QUERY. A kernel with no tcx leaves the count at zero.
			const count = 6
			query := [16]uint32{uint32(link.Index), unix.BPF_TCX_INGRESS}
			_, _, _ = unix.Syscall(unix.SYS_BPF, unix.BPF_PROG_QUERY, uintptr(unsafe.Pointer(&query)), unsafe.Sizeof(query))
			if query[count] > 0 {
				lines = append(lines, "tcx "+link.Name)
			}
		}
		return err
	})
	return lines
}

// Leases lists the addresses that host-local holds for a network.
func (h *Host) Leases(network string) []string {
	h.t.Helper()
	return strings.Fields(h.Sh("ls /var/lib/cni/networks/%s 2>/dev/null | sed '/^lock$/d; /^last_reserved_ip/d'", network))
}
