package doctor

import (
	"slices"
	"strings"

	"github.com/cleatnet/cleat/internal/engine/cniconf"
)

func (d *doctor) firewall() {
	const topic = "firewall"
	if choice, err := d.engine.Firewall.Choose(""); err != nil {
		d.add(Problem, topic, "install iptables, or load the modules named", "%v", err)
	} else {
		d.add(OK, topic, "", "new rules go to %s", choice)
	}
	view, err := d.engine.Firewall.View()
	if d.failed(topic, err) {
		return
	}
	for _, chain := range view.Obstacles() {
		const fix = "no other table can overrule it: make sure that it accepts traffic from and to the containers' subnets"
		switch {
		case chain.OfVPN:
			d.add(OK, topic, "", "%s is a VPN's kill switch, which holds for containers too", chain.Name)
		case chain.LimitsHost:
			d.add(Note, topic, fix,
				"%s ends by dropping forwarded traffic, and Cleat leaves it so, since that table also limits the host's own traffic, as a kill switch does",
				chain.Name)
		default:
			d.add(Problem, topic, fix, "%s ends by dropping forwarded traffic", chain.Name)
		}
	}
	for _, found := range view.KillSwitches() {
		if found.Certain {
			d.add(OK, topic, "", "%s is a VPN's kill switch, so containers leave by %s only", found.Name, found.Links)
		} else {
			d.add(Note, topic, "if it is not one, add a rule there that accepts traffic from the containers' subnets to the uplink",
				"%s looks like a VPN's kill switch, so containers leave by %s only", found.Name, found.Links)
		}
	}
	if tunnels := view.HostOnlyKillSwitch(); len(tunnels) > 0 {
		d.add(Note, topic, "run `iptables -P FORWARD DROP; ip6tables -P FORWARD DROP; cleat repair`, and add that to the VPN's script",
			"a kill switch keeps the host to %s, but no chain drops forwarded IPv4 or none drops forwarded IPv6, "+
				"so containers leave by the uplink if the VPN fails",
			strings.Join(tunnels, ", "))
	}
	for _, place := range d.engine.Firewall.SkippedMarks(view) {
		d.add(Note, topic,
			"load the modules nf_tables and nft_ct, or have that rule return, as Calico's does with iptablesMangleAllowAction: Return",
			"if a rule in mangle PREROUTING of %s accepts replies, published ports do not answer on a second uplink", place)
	}
	if d.engine.Firewall.OverwrittenMarks(view) {
		d.add(Note, topic, "use a kernel with nftables and conntrack labels, or keep that rule off the bits 0x1f7f with --mask",
			"if another program's rule overwrites connection marks, published ports do not answer on a second uplink")
	}
	droppers := view.NativeDrops()
	for _, place := range view.IPTables {
		if _, drops := place.Filter.CatchAll("FORWARD"); drops {
			droppers = append(droppers, place.String())
		}
	}
	if view.Firewalld {
		droppers = append(droppers, "firewalld")
	}
	for _, dropper := range droppers {
		blocked := 0
		for _, network := range d.setup.Networks {
			if slices.ContainsFunc(network.Reviews, func(r cniconf.Review) bool { return r.Routes }) &&
				!slices.ContainsFunc(network.Reviews, func(r cniconf.Review) bool { return r.Opens }) {
				blocked++
				d.add(Problem, topic, `add {"type": "firewall"} to the plugins of `+network.File+", and restart its containers",
					"%s has a DROP for forwarded traffic, and network %s does not ask to be let through", dropper, network.Name)
			}
		}
		if blocked == 0 {
			d.add(OK, topic, "", "%s has a DROP for forwarded traffic; Cleat lets its containers through it", dropper)
		}
	}
}
