package attach

import (
	"cmp"
	"errors"

	"github.com/vishvananda/netlink"

	"github.com/cleatnet/cleat/internal/engine/reclaim"
	"github.com/cleatnet/cleat/internal/host/link"
	"github.com/cleatnet/cleat/internal/ledger"
)

// vethKind is the container's interface, with its other end on a bridge or routed.
func vethKind() kind {
	return kind{
		in:      func(p ledger.Parts) bool { return p.Veth != nil },
		prepare: (*making).prepareVeth,
		make:    (*making).connectVeth,
		remove: func(r *removal, p ledger.Parts) error {
			return errors.Join(link.Unsteer(*p.Veth, r.record.Tag()), link.DeleteVeth(*p.Veth))
		},
		stage: hostLinks,
		check: func(host *hostSnapshot, record *ledger.Record, p ledger.Parts) error {
			return errors.Join(host.links.Check(*p.Veth), host.checkSpoofCheck(record))
		},
		repair:       (*repairer).repairVeth,
		repairLocked: (*repairer).repairSpoofCheck,
		hostLink:     func(p ledger.Parts) ledger.HostLink { return p.Veth.Host },
		describe:     (*description).veth,
	}
}

// prepareVeth creates the veth while it sets up the bridge, since a new veth passes no packet until it is connected.
func (m *making) prepareVeth(parts ledger.Parts) (err error) {
	veth := *parts.Veth
	var port netlink.Link
	created := start(func() (err error) {
		port, err = link.EnsureVeth(veth, m.Namespace, m.record.IfName)
		return err
	})
	m.createdVeth = func() (netlink.Link, error) {
		err := created()
		return port, err
	}
	if veth.Routed != nil {
		err = cmp.Or(link.Forward(veth.Addresses, m.Ledger), created()) // Rules may name the host's end.
	} else {
		m.Bridge, err = link.EnsureBridge(veth.Bridge, veth.MTU, m.Ledger)
	}
	if err != nil {
		return err
	}
	return m.addSpoofCheck(m.record)
}

func (m *making) connectVeth(parts ledger.Parts) error {
	port, err := m.createdVeth()
	if err != nil {
		return err
	}
	if err := link.ConnectVeth(*parts.Veth, port, m.Bridge, m.Namespace, m.record.IfName); err != nil {
		return err
	}
	first, err := link.Steer(*parts.Veth, m.Tag(), m.Ledger)
	if first {
		m.steerOthers()
	}
	return err
}

// FreeLinkName reports whether a name is free for a new link. It first reaps the attachment that has the name, if that
// is dead.
func (a *Attachment) FreeLinkName(name string) bool {
	if link.Exists(name) {
		records, _ := a.Ledger.Records()
		for _, record := range records {
			if record.Veth() != nil && record.Veth().Host.Name == name {
				a.outside(func() { a.reapHolders([]ledger.Tag{record.Tag()}, endTime) })
			}
		}
	}
	return !link.Exists(name)
}

// steerOthers adds the older attachments to Cleat's routing table, once this ADD has been the first to meet a VPN's
// rule. With no agent, nothing else would.
func (a *Attachment) steerOthers() {
	entries, _ := a.Ledger.All()
	for _, entry := range entries {
		if entry.Tag == a.Tag() || entry.Record == nil || entry.Record.Veth() == nil || !a.Sees(entry.Record) {
			continue
		}
		// The lock keeps a route from being added after its attachment's DEL. A call that is in flight adds its own.
		lock, err := a.Ledger.Lock(entry.Tag, ledger.Try)
		if err != nil {
			continue
		}
		if record, _ := a.Ledger.Load(entry.Tag); record != nil && record.Veth() != nil && reclaim.HasLink(record) {
			if _, err := link.Steer(*record.Veth(), entry.Tag, a.Ledger); err != nil {
				a.Report(ledger.Warned, record, err.Error())
			}
		}
		lock.Release()
	}
}

func (r *repairer) repairVeth(record *ledger.Record, parts ledger.Parts) error {
	err := r.links.Veth(*parts.Veth)
	_, steerErr := link.Steer(*parts.Veth, record.Tag(), r.Ledger)
	return errors.Join(err, steerErr)
}

func (d *description) veth(parts ledger.Parts) {
	veth, ifName := parts.Veth, d.record.IfName
	d.add("link", "container", "%s %s %v in %s", ifName, veth.MAC, veth.Addresses, d.record.Sandbox.Path)
	if veth.Routed == nil {
		d.add("link", "host", "%s %s on bridge %s", veth.Host.Name, veth.Host.MAC, veth.Bridge.Name)
	} else {
		d.add("link", "host", "%s %s", veth.Host.Name, veth.HostMAC())
	}
	if vlans := veth.VLANs; vlans != nil {
		d.add("setting", "host", "%s is in VLAN %d", veth.Host.Name, vlans.Native)
		for _, tagged := range vlans.Tagged {
			d.add("setting", "host", "%s carries VLANs %d to %d", veth.Host.Name, tagged.First, tagged.Last)
		}
	}
	if port, mac := spoofCheckOf(d.record); port != "" {
		d.add("rule", "nftables", "%s passes only frames from %s", port, mac)
	}
	for _, gateway := range veth.Bridge.Gateways {
		d.add("route", "host", "%s dev %s src %s", gateway.Masked(), veth.Bridge.GatewayLink(), gateway.Addr())
	}
	for _, address := range veth.Addresses {
		if veth.Routed == nil {
			d.add("route", "container", "%s dev %s", address.Masked(), ifName)
		} else {
			d.add("route", "host", "%s dev %s", address.Addr(), veth.Host.Name)
		}
	}
	for _, route := range veth.Routes {
		via := ""
		if route.Gateway.IsValid() {
			via = " via " + route.Gateway.String()
		}
		d.add("route", "container", "%s%s dev %s", route.Dst, via, ifName)
	}
}
