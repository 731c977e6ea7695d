package agent

import (
	"fmt"
	"net/netip"
	"regexp"
	"strings"

	"github.com/cleatnet/cleat/internal/agent/mesh"
	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cluster"
)

// maxExempt limits --masquerade-exempt, since each network is a rule that every new connection passes.
const maxExempt = 256

// NetworkOptions are the flags of every kind of pod network. Most are flanneld's.
type NetworkOptions struct {
	Selection                                     mesh.Selection
	WriteConflist, MarkReady, Forward, FixedPorts bool
	Exempt                                        []netip.Prefix
}

func (o *NetworkOptions) declare(flags *Flags) {
	o.declareUnderlay(flags)
	flags.Check(o.check)
	flags.BoolVar(&o.FixedPorts, "ip-masq-fully-random-disable", false, "keep source ports where masquerade can")
	flags.BoolVar(&o.MarkReady, "set-node-network-unavailable", true, "once ready, set the node's condition NetworkUnavailable to false")
	flags.BoolVar(&o.Forward, "iptables-forward-rules", true, "let the network through a firewall that drops forwarded traffic")
	flags.BoolVar(&o.WriteConflist, "write-conflist", false, "once ready, write 10-cleat.conflist unless the node has another primary network")
	flags.Func("masquerade-exempt", "`networks` that see pods' own addresses; may repeat", func(text string) error {
		for _, word := range SplitList(text) {
			network, err := netip.ParsePrefix(word)
			if err != nil || network.Addr().Is4In6() || network.Bits() == 0 {
				return fmt.Errorf("%.80q is not a network such as 192.168.0.0/16; to exempt everything, leave --ip-masq out", word)
			}
			o.Exempt = append(o.Exempt, network.Masked())
		}
		return nil
	})
}

func (o *NetworkOptions) declareUnderlay(flags *Flags) {
	flags.Func("iface", "the link between the nodes, by `name` or address; may repeat", func(name string) error {
		if name != "" {
			o.Selection.Names = append(o.Selection.Names, name)
		}
		return nil
	})
	flags.Func("iface-regex", "the same, by a `pattern`; may repeat", func(text string) error {
		pattern, err := regexp.Compile(text)
		if text != "" {
			o.Selection.Patterns = append(o.Selection.Patterns, pattern)
		}
		return err
	})
	flags.TextVar(&o.Selection.CanReach, "iface-can-reach", netip.Addr{}, "the same, by an `address` that it leads to")
	flags.TextVar(&o.Selection.Public.V4, "public-ip", netip.Addr{}, "the IPv4 `address` that other nodes send to")
	flags.TextVar(&o.Selection.Public.V6, "public-ipv6", netip.Addr{}, "the IPv6 `address` that other nodes send to")
}

// SplitList splits a flag's value at commas and blanks.
func SplitList(text string) []string {
	return strings.FieldsFunc(text, func(r rune) bool { return r == ',' || r == ' ' })
}

func (o *NetworkOptions) check() error {
	for _, family := range kernel.Families {
		addr := *o.Selection.Public.Of(family)
		if addr.IsValid() && (kernel.FamilyOf(addr) != family || addr.Is4In6() || !addr.IsGlobalUnicast() || addr.Zone() != "") {
			flag := kernel.Pick(family, "--public-ip", "--public-ipv6")
			return cluster.Errorf(flag, "%s is not an %s address that another host can send to", addr, family)
		}
	}
	if len(o.Exempt) > maxExempt {
		return cluster.Errorf("--masquerade-exempt", "%d networks are more than the limit of %d; merge some", len(o.Exempt), maxExempt)
	}
	return nil
}
