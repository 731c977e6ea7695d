//go:build e2e

package calico

import "testing"

func TestStarts(t *testing.T) {
	c := newCluster(t)
	c.create("IPPool", "plain", `{"cidr": "10.10.0.0/16", "natOutgoing": true}`)
	n := c.startNodes(1)[0]
	if got, want := n.annotation("IPv4Address"), n.V4+"/24"; got != want {
		t.Errorf("the node has published %q, want %q", got, want)
	}
}
