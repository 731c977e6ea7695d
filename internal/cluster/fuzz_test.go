package cluster

import (
	"errors"
	"testing"
)

func FuzzParseConfig(f *testing.F) {
	f.Add([]byte(`{"Network":"10.244.0.0/16","SubnetLen":25,"SubnetMin":"10.244.2.0","SubnetMax":"10.244.9.128","Backend":{"Type":"vxlan","VNI":1}}`))
	f.Add([]byte("\ufeff" + `{"enableipv4":false,"EnableIPv6":true,"IPv6Network":"fd00::/48","IPv6SubnetLen":64,"EnableNFTables":true}`))
	f.Fuzz(func(t *testing.T, text []byte) {
		config, err := ParseConfig(text)
		var pools []Pool
		if err == nil {
			pools, err = config.Pools()
		}
		if _, invalid := errors.AsType[Invalid](err); err != nil && !invalid {
			t.Errorf("the agent would try again after %q", err)
		}
		for _, pool := range pools {
			for subnet := range pool.Free(nil) {
				if !pool.Has(subnet) || subnet != pool.First {
					t.Errorf("%s begins with %s", pool, subnet)
				}
				break
			}
		}
	})
}
