package nft

import (
	"errors"
	"fmt"
	"net"

	"github.com/google/nftables"
	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/host/firewall/nft/stmt"
)

// SpoofChecks is one look at the table Spoof, against which any number of ports can be checked.
type SpoofChecks struct {
	hasRule bool
	ports   map[string]bool
	// sources has the keys of each port's pairs.
	sources map[string]map[string]bool
}

func (c *Conn) hasSpoofRule() (bool, error) {
	rules, err := c.ask(unix.NFT_MSG_GETRULE, netlink.Dump, Spoof.Family, named(unix.NFTA_RULE_TABLE, Spoof.Name), named(unix.NFTA_RULE_CHAIN, spoofChain))
	return len(rules) == 1, err
}

// SpoofChecks reads the table.
func (c *Conn) SpoofChecks() (SpoofChecks, error) {
	state, err := c.spoofState("")
	checks := SpoofChecks{hasRule: state.hasRule, ports: map[string]bool{}, sources: map[string]map[string]bool{}}
	for _, key := range state.ports {
		checks.ports[string(key)] = true
	}
	for _, key := range state.pairs {
		name := string(key[:min(len(key), unix.IFNAMSIZ)])
		if checks.sources[name] == nil {
			checks.sources[name] = map[string]bool{}
		}
		checks.sources[name][string(key)] = true
	}
	return checks, err
}

// Has reports whether a port passes only frames from that address.
func (g SpoofChecks) Has(port string, mac net.HardwareAddr) bool {
	name := stmt.LinkName(port)
	sources := g.sources[string(name)]
	return g.hasRule && g.ports[string(name)] && len(sources) == 1 && sources[string(stmt.Concat(name, mac))]
}

// RestoreSpoofCheck is AddSpoofCheck for one of many ports. It reads no set again, unless the port had an address in them.
func (c *Conn) RestoreSpoofCheck(seen SpoofChecks, port string, mac net.HardwareAddr) error {
	name := stmt.LinkName(port)
	if len(seen.sources[string(name)]) > 0 {
		return c.AddSpoofCheck(port, mac, nil)
	}
	hasRule, err := c.hasSpoofRule()
	if err := errors.Join(err, c.Commit(func(batch *nftables.Conn) error {
		return spoofState{hasRule: hasRule}.queue(batch, name, stmt.Concat(name, mac))
	})); err != nil {
		return fmt.Errorf("macspoofchk: write nftables table %s: %w", Spoof, err)
	}
	return nil
}
