// Package doctor examines a host, and leaves it as it was.
package doctor

import (
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/engine/attach"
	"github.com/cleatnet/cleat/internal/engine/cniconf"
	"github.com/cleatnet/cleat/internal/engine/reclaim"
	"github.com/cleatnet/cleat/internal/host/firewall/uplink"
	"github.com/cleatnet/cleat/internal/host/link"
	"github.com/cleatnet/cleat/internal/ledger"
)

// Level says how much a finding matters.
type Level string

// The levels. Only a problem makes the host unhealthy.
const (
	OK      Level = "ok"
	Note    Level = "note"
	Problem Level = "problem"
)

// Finding is one thing that the doctor saw.
type Finding struct {
	Level   Level  `json:"level"`
	Topic   string `json:"topic"`
	Message string `json:"message"`
	Fix     string `json:"fix,omitempty"`
	// Probe is set for a step of ProbeNetworks.
	Probe *Probe `json:"probe,omitempty"`
}

type doctor struct {
	engine   *attach.Engine
	setup    cniconf.Setup
	findings []Finding
	// overlays has what the agent of each said of itself.
	overlays [ledger.Slots]answer
	// agentRuns says that one serves the host's socket.
	agentRuns bool
	// living are Cleat's attachments, and adopted what the reference plugins hold for living containers.
	living, adopted []attach.Item
	// drifted are the living that differ from the ledger. unsteered only lack Cleat's way round a routing rule that came later.
	drifted, unsteered map[ledger.Tag]bool

	// survey sets these.
	host           *router
	routes         kernel.PerFamily[[]netlink.Route]
	containerLinks map[int]bool
	containerAddrs map[netip.Addr]bool
	// bySource has the addresses that the host routes by source.
	bySource  uplink.Host
	bySandbox map[kernel.NamespaceID][]*ledger.Record
	// blamed are the routes that have been named as a problem.
	blamed []string
}

// Examine runs every check. One that cannot run is a problem too.
func Examine(engine *attach.Engine, setup cniconf.Setup) []Finding {
	d := &doctor{engine: engine, setup: setup, drifted: map[ledger.Tag]bool{}, unsteered: map[ledger.Tag]bool{}}
	d.askOverlays()
	d.firewall()
	d.kernel()
	d.configuration()
	d.ranges()
	d.holdings()
	if !d.failed(routingTopic, d.survey()) {
		defer d.host.close()
		d.routing()
	}
	d.listeners()
	d.conntrack()
	d.cluster()
	d.installation()
	d.healing()
	if engine.Ledger.ReportOnly() {
		d.add(Note, "reaper", "run `cleat reaper on` once you trust its reports", "it only reports; `cleat events` shows what it would have removed")
	}
	return d.findings
}

func (d *doctor) add(level Level, topic, fix, format string, args ...any) {
	d.findings = append(d.findings, Finding{Level: level, Topic: topic, Message: fmt.Sprintf(format, args...), Fix: fix})
}

func (d *doctor) failed(topic string, err error) bool {
	if err != nil {
		d.add(Problem, topic, "run the doctor as root, in the host's namespaces, with iptables installed if the host uses it", "could not check: %v", err)
	}
	return err != nil
}

func count(n int, noun string) string {
	if n == 1 {
		return "1 " + noun
	}
	return fmt.Sprintf("%d %ss", n, noun)
}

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
			d.add(Note, topic, fix, "%s ends by dropping forwarded traffic, and Cleat leaves it so, since that table limits the host's own too, as a kill switch does", chain.Name)
		default:
			d.add(Problem, topic, fix, "%s ends by dropping forwarded traffic", chain.Name)
		}
	}
	for _, found := range view.KillSwitches() {
		if found.Certain {
			d.add(OK, topic, "", "%s is a VPN's kill switch, so containers leave by %s only", found.Name, found.Links)
		} else {
			d.add(Note, topic, "if it is none, accept there what comes from the containers' subnets and leaves by the uplink",
				"%s looks like a VPN's kill switch, so containers leave by %s only", found.Name, found.Links)
		}
	}
	for _, place := range d.engine.Firewall.SkippedMarks(view) {
		d.add(Note, topic, "load the modules nf_tables and nft_ct, or have that rule return, as Calico's does with iptablesMangleAllowAction: Return",
			"if a rule in mangle PREROUTING of %s accepts replies, published ports do not answer on a second uplink", place)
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
		shut := 0
		for _, network := range d.setup.Networks {
			if slices.ContainsFunc(network.Reviews, func(r cniconf.Review) bool { return r.Routes }) &&
				!slices.ContainsFunc(network.Reviews, func(r cniconf.Review) bool { return r.Opens }) {
				shut++
				d.add(Problem, topic, `add {"type": "firewall"} to the plugins of `+network.File+", and restart its containers",
					"%s has a DROP for forwarded traffic, and network %s does not ask to be let through", dropper, network.Name)
			}
		}
		if shut == 0 {
			d.add(OK, topic, "", "%s has a DROP for forwarded traffic; Cleat lets its containers through it", dropper)
		}
	}
}

func (d *doctor) kernel() {
	const topic = "kernel"
	before := len(d.findings)
	for _, need := range []struct {
		module, use string
		level       Level
	}{{"veth", "attach containers", Problem}, {"bridge", "make bridges", Problem}, {"ifb", "limit containers' egress", Note}} {
		if err := link.Probe(need.module); errors.Is(err, unix.EOPNOTSUPP) {
			d.add(need.level, topic, "modprobe "+need.module, "without the module %s, Cleat cannot %s", need.module, need.use)
		} else if d.failed(topic, err) {
			return
		}
	}
	if identity, err := kernel.OwnIdentity(); !d.failed(topic, err) && identity.Cookie == 0 {
		d.add(Note, topic, "nothing needs doing; Linux 5.14 has them",
			"it has no namespace cookies, so a container that another plugin attached may be reaped later than it could be")
	}
	if len(d.findings) == before {
		d.add(OK, topic, "", "it has veth, bridge, ifb and namespace cookies")
	}
}

func (d *doctor) holdings() {
	items, err := d.engine.Inventory(d.setup.Stores())
	d.failed("attachments", err)
	var records, living []*ledger.Record
	adopted, gone := map[string]bool{}, map[string][]attach.Item{}
	for _, item := range items {
		topic := "leftovers"
		if item.Record != nil || item.Kind == attach.AttachmentItem {
			topic = "attachments"
		}
		if item.Record != nil {
			records = append(records, item.Record)
		}
		switch item.State {
		case reclaim.Dead:
			if topic == "leftovers" {
				gone[item.ID] = append(gone[item.ID], item)
			} else {
				d.add(Problem, topic, "cleat gc", "%s is dead: %s", item, item.Evidence)
			}
		case reclaim.Broken:
			d.add(Problem, topic, "restart the container", "%s is broken: %s", item, item.Evidence)
		case reclaim.Unknown:
			level := Note
			if item.Kind == attach.AttachmentItem && item.Record == nil {
				level = Problem
			}
			d.add(level, topic, "if its container is gone, run: cleat gc --force "+item.ID, "%s cannot be judged: %s", item, item.Evidence)
		case reclaim.Alive:
			switch {
			case item.Record != nil:
				living, d.living = append(living, item.Record), append(d.living, item)
			case item.Kind == attach.AttachmentItem:
				d.add(Problem, topic, "cleat repair; if the record stays lost, restart the container when it suits you",
					"%s is running, but its rules would not come back after a flush: %s", item, item.Evidence)
			default:
				adopted[item.ID], d.adopted = true, append(d.adopted, item)
			}
		}
	}
	for _, id := range slices.Sorted(maps.Keys(gone)) {
		var kinds []string
		for _, item := range gone[id] {
			kinds = append(kinds, item.Kind)
		}
		slices.Sort(kinds)
		d.add(Problem, "leftovers", "cleat gc", "container %s is gone, but the reference plugins' entries for it are not (%s): %s",
			id, strings.Join(slices.Compact(kinds), ", "), gone[id][0].Evidence)
	}
	if len(adopted) > 0 {
		d.add(OK, "leftovers", "", "the reference plugins' rules or leases serve %s, until DEL", count(len(adopted), "living container"))
	}
	d.drift(items, records, living)
}

func (d *doctor) drift(items []attach.Item, records, living []*ledger.Record) {
	reports, strays, err := d.engine.Inspect(records)
	if d.failed("drift", err) {
		return
	}
	before := len(d.findings)
	if fault := d.engine.PolicyDrift(); fault != "" && !d.engine.Ledger.Policed() {
		d.add(Problem, "drift", "", "%s", fault) // It names its own fix.
	} else if fault != "" {
		d.add(Problem, "drift", "start cleatd, or run `cleat repair`", "%s", fault)
	}
	for _, record := range living {
		for _, fault := range reports[record.Tag()].Drift {
			// Whether that rule does any harm is for the kernel to say.
			if strings.HasPrefix(fault, "the routing rule ") {
				d.unsteered[record.Tag()] = true
				continue
			}
			d.drifted[record.Tag()] = true
			d.add(Problem, "drift", "cleat repair", "%s: %s", record, fault)
		}
	}
	for owner, entries := range strays {
		// An attachment with no readable record has its tag for an ID, and has been reported.
		if owner != "" && !slices.ContainsFunc(items, func(item attach.Item) bool { return item.ID == string(owner) }) {
			d.add(Problem, "drift", "run `cleat repair`, which keeps them only while their container's link exists",
				"the firewall has %s that no record accounts for, such as %s", count(len(entries), "rule"), entries[0].Text)
		}
	}
	if len(d.findings) == before {
		d.add(OK, "drift", "", "the host matches the ledger for %s", count(len(living), "living attachment"))
	}
}
