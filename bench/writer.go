package main

import "github.com/google/nftables"

// writeOtherTable changes an nftables table of its own, as kube-proxy, Docker and fail2ban do all the time.
// No stack can then take the ruleset to be as its last call left it.
func (h *host) writeOtherTable() {
	h.Must(func() error {
		var conn nftables.Conn
		other := conn.AddTable(&nftables.Table{Family: nftables.TableFamilyIPv4, Name: "other"})
		conn.DelTable(other)
		return conn.Flush()
	})
}
