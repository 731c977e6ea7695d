package iptables

import (
	"cmp"
	"net/netip"
	"strings"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/host/firewall/model"
	"github.com/cleatnet/cleat/internal/ledger"
)

// ReadWithMatches runs iptables-save, and returns Cleat's rules with their matches, which Read leaves out for iptables-nft.
func (b *Backend) ReadWithMatches() (items []model.Item, err error) {
	if err := b.findTool(); err != nil {
		return nil, err
	}
	saved, err := b.tool.Save()
	for table, chains := range saved {
		for name, found := range chains {
			for _, line := range found.Rules {
				if model.Own(name) {
					items = append(items, ruleOf(chain{table, name}, line))
				}
			}
		}
	}
	return items, err
}

// Claims implements model.Claimer.
func (r rule) Claims() []ledger.Claim {
	line := Line{r.text}
	source := addressIn(line.Option("-s"))
	switch {
	case r.chain == masqueradeChain && source.IsValid():
		return []ledger.Claim{ledger.Masqueraded.Claim(source)}
	case r.chain.table == forwardChain.table && source.IsValid():
		return []ledger.Claim{ledger.Forwarded.Claim(source)}
	}
	target := addressIn(line.Option("--to-destination"))
	span := ledger.Span{Protocol: ledger.Protocol(line.Option("-p"))}
	var ok bool
	if span.First, span.Last, ok = ledger.ParsePorts(strings.Replace(line.Option("--dport"), ":", "-", 1)); !ok ||
		!target.IsValid() || span.Protocol.Number() == 0 {
		return nil
	}
	span.HostIP = cmp.Or(addressIn(line.Option("--ctorigdst")), kernel.FamilyOf(target).Any())
	return []ledger.Claim{span.Claim(), ledger.Published.Claim(target)}
}

// addressIn returns the address of a prefix, or of a destination that may have ports.
func addressIn(text string) netip.Addr {
	text, _, _ = strings.Cut(text, "/")
	text, _, _ = strings.Cut(text, "-")
	if withPort, err := netip.ParseAddrPort(text); err == nil {
		return withPort.Addr()
	}
	addr, _ := netip.ParseAddr(strings.Trim(text, "[]"))
	return addr
}
