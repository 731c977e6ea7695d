package main

import (
	"slices"

	"github.com/google/nftables"

	"github.com/cleatnet/cleat/internal/base/kernel"
)

// addressesInRules asks the kernel which IPv4 addresses are masqueraded or
// behind a port, since the machine may have no nft program.
func (d *demo) addressesInRules() (addresses []string) {
	d.host.Must(func() error {
		var conn nftables.Conn
		tables, err := conn.ListTables()
		for _, table := range tables {
			sets, err := conn.GetSets(table)
			if err != nil {
				return err
			}
			for _, set := range sets {
				if set.Name != "masquerade4" && set.Name != "any_address4" {
					continue
				}
				elements, err := conn.GetSetElements(set)
				if err != nil {
					return err
				}
				for _, element := range elements {
					if set.Name == "masquerade4" {
						element.Val = element.Key
					}
					addresses = append(addresses, kernel.Addr(element.Val).String())
				}
			}
		}
		return err
	})
	slices.Sort(addresses)
	return slices.Compact(addresses)
}
