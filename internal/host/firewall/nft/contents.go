package nft

import (
	"github.com/google/nftables"
	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
)

// SetElement is an element of a set or of a verdict map.
type SetElement struct {
	Key string
	// End marks the key that follows an interval.
	End bool
	// Chain is where a map sends the packet.
	Chain string
}

// Elements lists the elements of a set. A set that does not exist has none.
func (c *Conn) Elements(id TableID, set string) (all []SetElement, err error) {
	runs, err := c.dumpElements(id, set)
	for _, run := range runs {
		for _, found := range run.At(unix.NFTA_SET_ELEM_LIST_ELEMENTS).All() {
			all = append(all, SetElement{
				Key:   string(found.At(unix.NFTA_SET_ELEM_KEY, unix.NFTA_DATA_VALUE)),
				End:   found.At(unix.NFTA_SET_ELEM_FLAGS).Number()&unix.NFT_SET_ELEM_INTERVAL_END != 0,
				Chain: verdictOf(found.At(unix.NFTA_SET_ELEM_DATA, unix.NFTA_DATA_VERDICT)),
			})
		}
	}
	return all, err
}

// ChainOutline is what a chain can do with a packet.
type ChainOutline struct {
	Hooked, PolicyDrop bool
	// Verdicts has each rule's, as in model.Rule.
	Verdicts []string
}

// Chains outlines the chains of a table, with three requests however many there are. A dormant table has none.
func (c *Conn) Chains(id TableID) (map[string]*ChainOutline, error) {
	const dormant = 1
	all := map[string]*ChainOutline{}
	tables, err := c.ask(unix.NFT_MSG_GETTABLE, 0, id.Family, named(unix.NFTA_TABLE_NAME, id.Name))
	if len(tables) == 0 || tables[0].At(unix.NFTA_TABLE_FLAGS).Number()&dormant != 0 {
		return all, err
	}
	chains, err := c.ask(unix.NFT_MSG_GETCHAIN, netlink.Dump, id.Family)
	if err != nil {
		return nil, err
	}
	for _, chain := range chains {
		if hooked := chain.At(unix.NFTA_CHAIN_HOOK) != nil; chain.At(unix.NFTA_CHAIN_TABLE).Text() == id.Name {
			all[chain.At(unix.NFTA_CHAIN_NAME).Text()] = &ChainOutline{
				Hooked: hooked, PolicyDrop: hooked && chain.At(unix.NFTA_CHAIN_POLICY).Number() == uint32(nftables.ChainPolicyDrop),
			}
		}
	}
	rules, err := c.ask(unix.NFT_MSG_GETRULE, netlink.Dump, id.Family, named(unix.NFTA_RULE_TABLE, id.Name))
	for _, rule := range rules {
		if chain := all[rule.At(unix.NFTA_RULE_CHAIN).Text()]; chain != nil {
			chain.Verdicts = append(chain.Verdicts, outline(rule).Verdict)
		}
	}
	return all, err
}
