package overlay

import (
	"log/slog"
	"net/netip"
	"slices"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/host/conntrack"
)

// keepMasqueraded returns a function that lets the masqueraded connections to some peers' subnets, such as those through a node
// port, outlast the move of their routes. It is called before the move, and after it for the connections that began meanwhile.
//
// It takes only those whose source has become an address in the node's own subnets, since every back end carries that. One that
// has the node's public address would hang in WireGuard, and is better ended.
func keepMasqueraded(own, moving []netip.Prefix) func() {
	kept := map[[2]netip.AddrPort]bool{}
	return func() {
		if len(moving) == 0 || conntrack.Empty() {
			return
		}
		found, err := conntrack.Select(conntrack.Filter{SourceTranslated: true}, func(e conntrack.Entry) bool {
			ends := [2]netip.AddrPort{e.ClientAsSeen, e.Server}
			toMoving := func(subnet netip.Prefix) bool { return subnet.Contains(e.Server.Addr()) }
			return e.ClientAsSeen != e.Client && !kept[ends] &&
				kernel.Covers(own, kernel.SingleIP(e.ClientAsSeen.Addr())) && slices.ContainsFunc(moving, toMoving)
		})
		if err == nil {
			for _, e := range found {
				kept[[2]netip.AddrPort{e.ClientAsSeen, e.Server}] = true
			}
			err = found.Unbind()
		}
		if err != nil {
			slog.Warn("connections through node ports may end with the change of back end", "error", err)
		}
	}
}
