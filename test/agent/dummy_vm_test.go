//go:build vm

package agent

import "testing"

func TestAddressOnADummyLink(t *testing.T) {
	testDetachedAddress(t, "node0", "ip link add node0 mtu 9000 up type dummy")
}
