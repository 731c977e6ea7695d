package doctor

import (
	"slices"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/host/firewall"
	"github.com/cleatnet/cleat/internal/ledger"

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
	d.copiedKillSwitches(topic, view.CopiedKillSwitches())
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

// copiedKillSwitches reports the kill switches that filter only the host's own traffic, and the containers that pass them.
func (d *doctor) copiedKillSwitches(topic string, copied []firewall.KillSwitch) {
	if len(copied) == 0 {
		return
	}
	for _, found := range copied {
		const effect = "so Cleat lets masqueraded containers leave by %s only, with the same exceptions"
		if found.Certain {
			d.add(OK, topic, "", "%s has a VPN's kill switch for the host, "+effect, found.Name, found.Links)
		} else {
			d.add(Note, topic, "if it is not one, add a rule at the top of that output chain that accepts the containers' subnets as sources",
				"%s seems to have a VPN's kill switch for the host, "+effect, found.Name, found.Links)
		}
	}
	records, _ := d.engine.Ledger.Records() // The check of attachments reports the error.
	nodes, _ := d.engine.Ledger.WholeNodes()
	masquerades := func(part ledger.Firewall) bool { return len(part.Masquerade) > 0 }
	for _, record := range records {
		veth := record.Veth()
		if veth == nil || veth.Routed == nil && len(veth.Bridge.Gateways) == 0 || len(veth.Addresses) == 0 ||
			(&container{Record: record}).internal() || slices.ContainsFunc(record.Firewalls(), masquerades) ||
			slices.ContainsFunc(nodes, func(n *ledger.Node) bool { return n.Masquerade && kernel.Covers(n.Networks, veth.Addresses[0]) }) {
			continue
		}
		d.add(Note, topic, `set "ipMasq": true on that network, or deny its traffic in a forward chain`,
			"Cleat does not masquerade network %s, so its containers leave by the uplink if the VPN fails", record.Network)
		return
	}
}
