package enforce

import (
	"net/netip"

	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/host/conntrack"
	"github.com/cleatnet/cleat/internal/policy/nft"
)

// Connection is a conntrack entry. Its Flow has the client's address before any NAT, and the server's after it.
type Connection struct {
	agentapi.Flow
	// Client and Dialled are the ends of its first packet, before translation.
	Client, Dialled netip.AddrPort
}

// Server is the end that answers.
func (c Connection) Server() netip.AddrPort { return netip.AddrPortFrom(c.To.Address, c.Port) }

// DeleteFlows deletes the entries whose flows are selected.
func DeleteFlows(selected func(agentapi.Flow) bool) error {
	entries, err := Select(func(c Connection) bool { return selected(c.Flow) })
	if err != nil {
		return err
	}
	return entries.Delete()
}

// Select returns the entries that are to be deleted.
func Select(selected func(Connection) bool) (conntrack.Selection, error) {
	return conntrack.Select(conntrack.Filter{}, func(entry conntrack.Entry) bool {
		c := Connection{Client: entry.Client, Dialled: entry.Dialled}
		c.From.Address, c.To.Address, c.Port, c.Protocol = entry.Client.Addr(), entry.Server.Addr(), entry.Server.Port(), entry.Protocol
		c.SourcePort, c.ICMPType, c.ICMPCode = entry.Client.Port(), entry.ICMPType, entry.ICMPCode
		return !nft.IsSeparateZone(entry.Zone) && selected(c)
	})
}
