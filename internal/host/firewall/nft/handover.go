package nft

import (
	"fmt"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"

	"github.com/cleatnet/cleat/internal/host/firewall/nft/stmt"
)

// Handover is the table that stands in for the policy of new pods, while no agent is there to write any.
var Handover = TableID{nftables.TableFamilyINet, "cleat_handover"}

// DropNewLinks makes the table Handover. It drops the traffic of each link whose name has the prefix, except the known ones.
func (c *Conn) DropNewLinks(prefix string, known []string) error {
	err := c.Commit(func(batch *nftables.Conn) error {
		into := batch.AddTable(Handover.library())
		links := &nftables.Set{Table: into, Name: "known_links", KeyType: nftables.TypeIFName}
		elements := make([]nftables.SetElement, len(known))
		for i, name := range known {
			elements[i].Key = stmt.LinkName(name)
		}
		if err := batch.AddSet(links, elements); err != nil {
			return err
		}
		drop := func(chain *nftables.Chain, link stmt.Field) {
			rule := append(link.Compare(expr.CmpOpEq, []byte(prefix)), stmt.NotMemberOf(links.Name, link)...)
			batch.AddRule(&nftables.Rule{Table: into, Chain: chain, Exprs: append(rule, stmt.Drop...)})
		}
		hooked := func(name string, hook *nftables.ChainHook) *nftables.Chain {
			return batch.AddChain(&nftables.Chain{
				Table: into, Name: name, Type: nftables.ChainTypeFilter, Hooknum: hook, Priority: nftables.ChainPriorityFilter,
			})
		}
		forward := hooked("forward", nftables.ChainHookForward)
		drop(forward, stmt.InputLink)
		drop(forward, stmt.OutputLink)
		drop(hooked("input", nftables.ChainHookInput), stmt.InputLink)
		return nil
	})
	if err != nil {
		return fmt.Errorf("write nftables table %s: %w", Handover, err)
	}
	return nil
}
