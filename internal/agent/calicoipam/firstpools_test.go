package calicoipam

import (
	"encoding/json"
	"fmt"
	"io"
	"net/netip"
	"strings"
	"testing"

	"github.com/cleatnet/cleat/internal/agent"
	"github.com/cleatnet/cleat/internal/cluster/calico"
	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/testkit/expect"
)

func parse(args string) (*firstPools, error) {
	f := new(feature)
	_, err := agent.New(strings.Fields(args), io.Discard, f)
	return &f.firstPools, err
}

func TestBadFlags(t *testing.T) {
	for args, want := range map[string]string{
		"--calico-pool=10.0.0.1/16":                                "first address",
		"--calico-pool=169.254.0.0/16":                             "cannot have such addresses",
		"--calico-pool=10.0.0.0/16 --calico-pool=10.1.0.0/16":      "given already",
		"--calico-pool=10.0.0.0/28":                                "26 is not between 28 and 32",
		"--calico-pool=fd00::/48 --calico-pool-ipv6-block-size=64": "64 is not between 116 and 128",
		"--calico-pool-encapsulation=gre":                          "is not one of VXLAN",
		"--calico-reclaim=0s":                                      "is not between",
	} {
		_, err := parse(args)
		expect.Contains(t, fmt.Sprint(err), want)
	}
}

func TestFirstPools(t *testing.T) {
	p, err := parse("--calico-pool=10.0.0.0/16 --calico-pool=fd00::/48 --calico-pool-encapsulation=IPIPCrossSubnet")
	if err != nil {
		t.Fatal(err)
	}
	var made []calico.Object[calico.Pool]
	if err := json.Unmarshal(cni.JSON([]any{p.object(p.cidrs[0]), p.object(p.cidrs[1])}), &made); err != nil {
		t.Fatal(err)
	}
	for i, want := range []string{"default-ipv4-ippool 26 ipip true true", "default-ipv6-ippool 122 vxlan true true"} {
		pool := made[i].Spec
		got := fmt.Sprintln(made[i].Meta.Name, pool.BlockSize, pool.Encapsulation, pool.CrossSubnet, pool.NATOutgoing)
		expect.Equal(t, "the pool", got, want+"\n")
	}
	expect.Equal(t, "missing from an empty cluster", fmt.Sprint(p.missing(nil)), "[10.0.0.0/16 fd00::/48]")
	expect.Equal(t, "missing after another node's first write", fmt.Sprint(p.missing(made[:1])), "[fd00::/48]")
	made[0].Spec.CIDR = netip.MustParsePrefix("192.168.0.0/16")
	expect.Equal(t, "missing beside Calico's own pool", len(p.missing(made[:1])), 0)
}
