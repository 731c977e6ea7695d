package iptables

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/host/firewall/model"
	"github.com/cleatnet/cleat/internal/ledger"
)

var (
	masqueradeChain   = chain{"nat", model.OwnPrefix + "MASQUERADE"}
	portsChain        = chain{"nat", model.OwnPrefix + "PORTS"}
	boundChain        = chain{"nat", model.OwnPrefix + "BOUND-PORTS"}
	localnetDropChain = chain{"mangle", model.OwnPrefix + "GUARD"}
	repliesChain      = chain{"mangle", model.OwnPrefix + "LOCALNET"}
	denyChain         = chain{"filter", model.DenyChain}
	isolatedChain     = chain{"filter", model.OwnPrefix + "ISOLATED"}
	acceptChain       = chain{"filter", model.AcceptChain}
	otherBackendChain = chain{"filter", model.OtherBackendChain}
	vpnChain          = chain{"filter", model.OwnPrefix + "VPN"}
	gateMarkChain     = chain{"filter", model.OwnPrefix + "GATE-MARK"}
	gateSetChain      = chain{"filter", model.OwnPrefix + "GATE-SET"}
	gateChain         = chain{"filter", model.OwnPrefix + "GATE"}
	forwardChain      = chain{"filter", "FORWARD"}

	denyHook         = forwardChain.rule(first, "", "-j", denyChain.name)
	boundHook        = portsChain.rule(first, "", "-j", boundChain.name)
	otherBackendHook = acceptChain.rule(last, "", "-j", otherBackendChain.name)
)

// Render implements model.Backend. Apart from a rule's position, first or last
// in its chain, order never matters, so each rule can come and go by itself.
func (b *Backend) Render(rules model.Rules) (items []model.Item) {
	if rules.Node != nil {
		return b.cluster(*rules.Node)
	}
	own := rules.Driver == b.Driver
	if forward := rules.Forward; forward != nil && forward.AdminChain != "" && b.accepts(own) {
		for _, address := range kernel.OfFamily(forward.Addresses, b.Family) {
			items = append(items, jumpToAdminChain(forward.AdminChain)...)
			// An accept would overrule the zone that the address is put in.
			if !b.Zoned || forward.Zone == "" {
				items = append(items, b.accept(address.Addr(), own, rules.Owner)...)
			}
		}
	}
	if !own {
		return items
	}
	for _, address := range kernel.OfFamily(rules.Masquerade, b.Family) {
		target, exemptions := exemptTarget(kernel.OfFamily(rules.Exempt, b.Family))
		items = slices.Concat(items, b.masqueradeHook(), exemptions, b.confine(address, rules.Owner))
		items = append(items, masqueradeChain.rule(last, rules.Owner,
			"-s", address.Addr().String(), "!", "-d", address.Masked().String(), "-j", target))
	}
	if ports := rules.Ports; ports != nil {
		for _, target := range ports.Targets {
			if kernel.FamilyOf(target.Address.Addr()) == b.Family {
				items = append(items, b.publish(*ports, target, rules.Owner)...)
			}
		}
		if ports.Localnet != "" && b.Family == kernel.IPv4 {
			items = append(items, localnetRules(ports.Localnet)...)
		}
	}
	if rules.Isolation != nil && slices.Contains(rules.Isolation.Families, b.Family) {
		items = append(items, isolate(*rules.Isolation)...)
	}
	return items
}

// accepts reports whether forwarded addresses get an accept here. own says that their NAT is here.
func (b *Backend) accepts(own bool) bool { return b.Blocks || own && !b.Native }

func jumpToAdminChain(adminChain string) []model.Item {
	admin := denyChain.rule(last, "", "-j", adminChain)
	admin.needs = adminChain
	return []model.Item{denyChain, denyHook, admin}
}

func (b *Backend) masqueradeHook() []model.Item {
	return []model.Item{
		masqueradeChain,
		chain{"nat", "POSTROUTING"}.rule(last, "", "!", "-d", b.Family.Multicast().String(), "-j", masqueradeChain.name),
	}
}

// exemptTarget returns a target that masquerades all but some destinations, and the items that it depends on.
func exemptTarget(exempt []netip.Prefix) (target string, items []model.Item) {
	if len(exempt) == 0 {
		return "MASQUERADE", nil
	}
	own := chain{"nat", model.OwnPrefix + "EXEMPT-" + model.Hash(exempt)}
	for _, destination := range exempt {
		items = append(items, own.rule(first, "", "-d", destination.String(), "-j", "RETURN"))
	}
	return own.name, append(items, own, own.rule(last, "", "-j", "MASQUERADE"))
}

// portsHooks go last, since kube-proxy puts its own first.
func (b *Backend) portsHooks() []model.Item {
	notLoopback := []string{"!", "-d", b.Family.Loopback().String()}
	toHost := []string{"-m", "addrtype", "--dst-type", "LOCAL", "-j", portsChain.name}
	return []model.Item{
		portsChain,
		chain{"nat", "PREROUTING"}.rule(last, "", append(notLoopback, toHost...)...),
		// Linux cannot route from ::1, so translating it would hang the client.
		chain{"nat", "OUTPUT"}.rule(last, "", append(kernel.Pick(b.Family, nil, notLoopback), toHost...)...),
	}
}

func (b *Backend) publish(ports ledger.Ports, target ledger.Target, owner ledger.Tag) (items []model.Item) {
	marks, markItems := b.marks(ports, target)
	alternatives := expand(target.Conditions)
	for _, mapping := range ports.Mappings {
		if kernel.FamilyOf(mapping.HostIP) != b.Family {
			continue
		}
		in := portsChain
		port := []string{"-p", string(mapping.Protocol), "--dport", strings.Replace(mapping.Span().Ports(), "-", ":", 1)}
		if !mapping.HostIP.IsUnspecified() {
			// A rule has one -d, which the conditions may need.
			in, port = boundChain, append(port, "-m", "conntrack", "--ctorigdst", mapping.HostIP.String())
			items = append(items, boundChain, boundHook)
		}
		to := destination(target.Address.Addr(), mapping)
		for _, client := range clients(mapping) {
			for _, conditions := range alternatives {
				add := func(at position, action ...string) {
					r := in.rule(at, owner, slices.Concat(port, client, conditions, action)...)
					r.conditional = len(conditions) > 0
					items = append(items, r)
				}
				add(last, "-j", "DNAT", "--to-destination", to)
				if ports.SNAT != "" {
					add(first, "-j", marks.name)
				}
				if len(b.Uplinks) > 0 {
					add(first, "-j", arrivalsChain.name)
				}
			}
		}
	}
	if len(items) == 0 {
		return nil
	}
	return slices.Concat(items, b.portsHooks(), markItems, uplinkChains(b.Uplinks))
}

// destination spells where a mapping leads. Without the base after the slash, the kernel would pick any port of a range.
func destination(addr netip.Addr, mapping ledger.Mapping) string {
	start := netip.AddrPortFrom(addr, mapping.ContainerPort)
	switch {
	case !mapping.IsRange():
		return start.String()
	case mapping.Shift() == 0:
		return addr.String()
	}
	return fmt.Sprintf("%s-%d/%d", start, mapping.PortFor(mapping.HostPortEnd), mapping.HostPort)
}

// clients returns a match for each allowed source. That is part of the rule which translates, so the loss of a rule never
// opens a port to other clients. It leaves -s to the conditions.
func clients(mapping ledger.Mapping) (matches [][]string) {
	if len(mapping.Sources) == 0 {
		return [][]string{nil}
	}
	for _, source := range mapping.Sources {
		matches = append(matches, []string{"-m", "conntrack", "--ctorigsrc", source.String()})
	}
	return matches
}

var addressOptions = []string{"-s", "--source", "--src", "-d", "--destination", "--dst"}

// expand makes a match for each address of a list such as "-s a,b". If that
// were left to iptables, its rules would share a comment and look like repeats.
func expand(words []string) [][]string {
	for i := 1; i < len(words); i++ {
		negated := i > 1 && words[i-2] == "!"
		if negated || !slices.Contains(addressOptions, words[i-1]) || !strings.Contains(words[i], ",") {
			continue
		}
		var matches [][]string
		for address := range strings.SplitSeq(words[i], ",") {
			matches = append(matches, expand(slices.Concat(words[:i], []string{address}, words[i+1:]))...)
		}
		return matches
	}
	return [][]string{words}
}

const marksPrefix = model.OwnPrefix + "MARK-"

// marks returns the chain that marks clients whose replies would bypass the host.
func (b *Backend) marks(ports ledger.Ports, target ledger.Target) (marks chain, items []model.Item) {
	if ports.SNAT == "" {
		return chain{}, nil
	}
	action := []string{"-j", ports.MarkChain}
	if ports.MarkChain == "" {
		bit := fmt.Sprintf("%#[1]x/%#[1]x", uint32(1)<<ports.MarkBit)
		action = []string{"-j", "MARK", "--set-xmark", bit}
		// A tunnel's outer packet inherits the mark, and must not be masqueraded. So the rule also requires a translated
		// connection.
		items = append(b.masqueradeHook(), masqueradeChain.rule(last, "",
			"-m", "mark", "--mark", bit, "-m", "conntrack", "--ctstate", "DNAT", "-j", "MASQUERADE"))
	}
	sources := append([]netip.Prefix{target.Address.Masked(), b.Family.Loopback()}, target.Bypassing...)
	if ports.SNAT == ledger.SNATAll {
		sources = []netip.Prefix{netip.PrefixFrom(b.Family.Any(), 0)}
	}
	marks = chain{"nat", marksPrefix + model.Hash(sources, action)}
	items = append(items, marks)
	for _, source := range sources {
		mark := marks.rule(last, "", append([]string{"-s", source.String()}, action...)...)
		mark.needs = ports.MarkChain // A flush takes it too, and its owner may be slower to come back.
		items = append(items, mark)
	}
	return marks, items
}

// localnetRules returns the rules that drop what route_localnet would let in. The mangle table runs before NAT gives replies
// their loopback address back.
func localnetRules(link string) []model.Item {
	loopback := kernel.IPv4.Loopback().String()
	return []model.Item{
		localnetDropChain,
		chain{"mangle", "PREROUTING"}.rule(first, "", "-d", loopback, "-j", localnetDropChain.name),
		chain{"mangle", "PREROUTING"}.rule(first, "", "-s", loopback, "-j", localnetDropChain.name),
		localnetDropRule(link),
		// Those replies may pass the link's localnet filter.
		repliesChain,
		chain{"mangle", "PREROUTING"}.rule(first, "", "-m", "conntrack", "--ctstate", "DNAT",
			"--ctorigsrc", loopback, "--ctdir", "REPLY", "-j", repliesChain.name),
		repliesChain.rule(last, "", "-j", "MARK", "--set-xmark", fmt.Sprintf("%#x/%#[1]x", 1<<ledger.LocalnetMarkBit)),
	}
}

func localnetDropRule(link string) rule {
	return localnetDropChain.rule(last, "", "-i", link, "-j", "DROP")
}

// Unused implements model.Pruner. It compares comments, because a rule that was read over netlink does not name its link.
func (b *Backend) Unused(kept []model.Item, usage model.Usage) (unused []model.Item) {
	needed, targets := map[string]bool{}, map[string]bool{}
	for _, link := range usage.LocalnetLinks {
		needed[localnetDropRule(link).comment] = true
	}
	rules := model.Only[rule](kept)
	for _, r := range rules {
		targets[Line{r.text}.Target()] = true
	}
	// A container whose address has no subnet has a marking chain of its own.
	idle := func(c chain) bool { return strings.HasPrefix(c.name, marksPrefix) && !targets[c.name] }
	for _, r := range rules {
		if r.chain == localnetDropChain && !needed[r.comment] || idle(r.chain) {
			unused = append(unused, r)
		}
	}
	for _, c := range model.Only[chain](kept) {
		if idle(c) {
			unused = append(unused, c)
		}
	}
	return unused
}

func isolate(isolation ledger.Isolation) []model.Item {
	if isolation.Closed {
		return []model.Item{
			denyChain, denyHook,
			denyChain.rule(first, "", "-i", isolation.Bridge, "!", "-o", isolation.Bridge, "-j", "DROP"),
			denyChain.rule(first, "", "!", "-i", isolation.Bridge, "-o", isolation.Bridge, "-j", "DROP"),
		}
	}
	match := []string{"-i", isolation.Bridge}
	if !isolation.Within {
		match = append(match, "!", "-o", isolation.Bridge)
	}
	return []model.Item{
		denyChain, denyHook, isolatedChain,
		denyChain.rule(first, "", append(match, "-j", isolatedChain.name)...),
		isolatedChain.rule(last, "", "-o", isolation.Bridge, "-j", "DROP"),
	}
}
