//go:build vm

package differential

import "testing"

func TestKeysThatNeedModules(t *testing.T) { compareAll(t, inGuest) }

func TestRandomChainsThatNeedModules(t *testing.T) {
	compareAll(t, randomCases(*seed, *randomCount/8, linkKeys{
		"ipvlan": func(d dice) []string {
			return []string{vlanMaster, d.maybe(`"mode":"l2"`, `"mode":"l3"`, `"mode":"l3s"`), d.mtu()}
		},
		"vlan": func(d dice) []string { return []string{vlanMaster, d.pick(`"vlanId":1`, `"vlanId":4094`), d.mtu()} },
	}))
}
