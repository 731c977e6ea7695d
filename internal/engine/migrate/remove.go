package migrate

import (
	"errors"
	"slices"

	"github.com/cleatnet/cleat/internal/host/firewall"
	"github.com/cleatnet/cleat/internal/host/firewall/iptables"
	"github.com/cleatnet/cleat/internal/host/firewall/nft"
)

// removal says how a leftover is removed. Those in one iptables back end or nftables table can go in one write.
type removal struct {
	tool   iptables.Tool
	script iptables.Script

	table  nft.TableID
	rules  []nft.ForeignRule
	chains []string

	// alone removes a leftover that is in neither iptables nor nftables.
	alone func() error
}

// Remove removes leftovers. It is no error if another program has removed one meanwhile.
func Remove(wall *firewall.Firewall, leftovers []Leftover) error {
	err := removeTogether(wall, leftovers)
	if err != nil {
		// A leftover that has gone fails the whole write, so try again with those that are still there.
		type identity struct{ where, name string }
		wanted := map[identity]bool{}
		for _, leftover := range leftovers {
			wanted[identity{leftover.Where, leftover.Name}] = true
		}
		now, findErr := Find(wall, Query{Kinds: Kinds})
		if findErr != nil {
			return err
		}
		err = removeTogether(wall, slices.DeleteFunc(now, func(l Leftover) bool { return !wanted[identity{l.Where, l.Name}] }))
	}
	for _, leftover := range leftovers {
		wall.ForgetFlows(leftover.Ports) // A client's next packet then finds the port's next holder.
	}
	return err
}

func removeTogether(wall *firewall.Firewall, leftovers []Leftover) (err error) {
	scripts, tables := map[iptables.Tool]iptables.Script{}, map[nft.TableID]removal{}
	var alone []func() error
	for _, leftover := range leftovers {
		switch one := leftover.removal; {
		case one.alone != nil:
			alone = append(alone, one.alone)
		case one.script == nil:
			tables[one.table] = removal{
				rules: append(tables[one.table].rules, one.rules...), chains: append(tables[one.table].chains, one.chains...),
			}
		default:
			if scripts[one.tool] == nil {
				scripts[one.tool] = iptables.Script{}
			}
			for table, lines := range one.script {
				scripts[one.tool][table] = append(scripts[one.tool][table], lines...)
			}
		}
	}
	for tool, script := range scripts {
		err = errors.Join(err, tool.Restore(script))
	}
	for table, all := range tables {
		err = errors.Join(err, wall.DeleteForeign(table, all.rules, all.chains))
	}
	for _, remove := range alone {
		err = errors.Join(err, remove())
	}
	return err
}
