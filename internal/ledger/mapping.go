package ledger

import (
	"fmt"
	"net/netip"
	"slices"
	"strconv"
	"strings"
)

// Span is a host port, or a range of them, in one family. HostIP may be that family's wildcard.
type Span struct {
	Protocol    Protocol
	HostIP      netip.Addr
	First, Last uint16
}

// Overlaps reports whether some packet is meant for both.
func (s Span) Overlaps(other Span) bool {
	return s.First <= other.Last && other.First <= s.Last && s.Protocol == other.Protocol && s.HostIP.Is4() == other.HostIP.Is4() &&
		(s.HostIP == other.HostIP || s.HostIP.IsUnspecified() || other.HostIP.IsUnspecified())
}

// Ports spells the ports as 80 or 80-89.
func (s Span) Ports() string {
	if s.First == s.Last {
		return strconv.Itoa(int(s.First))
	}
	return fmt.Sprintf("%d-%d", s.First, s.Last)
}

// ParsePorts is the inverse of Ports.
func ParsePorts(text string) (first, last uint16, ok bool) {
	from, to, isRange := strings.Cut(text, "-")
	if !isRange {
		to = from
	}
	low, lowErr := strconv.ParseUint(from, 10, 16)
	high, highErr := strconv.ParseUint(to, 10, 16)
	return uint16(low), uint16(high), lowErr == nil && highErr == nil && 0 < low && low <= high
}

// Mapping leads the host ports of a Span to as many of the container's, in order.
type Mapping struct {
	Protocol Protocol   `json:"protocol"`
	HostIP   netip.Addr `json:"hostIP"`
	HostPort uint16     `json:"hostPort"`
	// HostPortEnd is the last port of a range, and zero for a single port.
	HostPortEnd   uint16 `json:"hostPortEnd,omitempty"`
	ContainerPort uint16 `json:"containerPort"`
	// Sources, if there are any, are the only clients that may use the mapping.
	Sources []netip.Prefix `json:"allowedSources,omitempty"`
}

// Span returns the mapping's host ports.
func (m Mapping) Span() Span {
	return Span{m.Protocol, m.HostIP, m.HostPort, max(m.HostPort, m.HostPortEnd)}
}

// IsRange reports whether it has more than one port.
func (m Mapping) IsRange() bool { return m.HostPortEnd != 0 }

// Shift is what a container's port is greater than its host port.
func (m Mapping) Shift() int { return int(m.ContainerPort) - int(m.HostPort) }

// PortFor returns the container's port that one of the host ports leads to.
func (m Mapping) PortFor(hostPort uint16) uint16 { return uint16(int(hostPort) + m.Shift()) }

// ContainerPorts spells them as Span.Ports does.
func (m Mapping) ContainerPorts() string {
	return Span{First: m.ContainerPort, Last: m.PortFor(m.Span().Last)}.Ports()
}

// Over returns the mapping for other host ports, with the same shift.
func (m Mapping) Over(first, last uint16) Mapping {
	m.ContainerPort, m.HostPort, m.HostPortEnd = m.PortFor(first), first, 0
	if last > first {
		m.HostPortEnd = last
	}
	return m
}

// Admits reports whether a client may use the mapping.
func (m Mapping) Admits(client netip.Addr) bool {
	return len(m.Sources) == 0 || slices.ContainsFunc(m.Sources, func(source netip.Prefix) bool { return source.Contains(client) })
}

func (m Mapping) String() string {
	text := netip.AddrPortFrom(m.HostIP, m.HostPort).String()
	if m.IsRange() {
		text += "-" + strconv.Itoa(int(m.HostPortEnd))
	}
	return text + "/" + string(m.Protocol)
}
