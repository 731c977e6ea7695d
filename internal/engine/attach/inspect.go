package attach

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"path/filepath"
	"slices"
	"time"

	"github.com/cleatnet/cleat/internal/engine/reclaim"
	"github.com/cleatnet/cleat/internal/host/firewall"
	"github.com/cleatnet/cleat/internal/ledger"
)

// Thing is one link, route, lease, rule or setting.
type Thing struct {
	Kind  string `json:"kind"`
	Where string `json:"where,omitempty"`
	Text  string `json:"text"`
}

// Report is all that belongs to an attachment, and how the host differs from it.
type Report struct {
	Things []Thing  `json:"things"`
	Drift  []string `json:"drift,omitempty"`
}

// Inspect reports on each of the records. With them all, strays has the rules
// of Cleat's that none of them needs.
func (e *Engine) Inspect(records []*ledger.Record) (reports map[ledger.Tag]Report, orphans map[ledger.Tag][]firewall.Entry, err error) {
	audit, err := e.Firewall.Audit(records)
	reports = inspectHost(records)
	for _, record := range records {
		report := reports[record.Tag()]
		report.Things = []Thing{{Kind: "record", Text: e.Ledger.RecordPath(record.Tag())}}
		for _, step := range record.Steps {
			report.Things = append(report.Things, describe(record, step.Parts)...)
		}
		var missing []firewall.Entry
		for _, entry := range audit.Needed[record.Tag()] {
			if !entry.Shared {
				report.Things = append(report.Things, Thing{"rule", entry.Backend, entry.Text})
			}
			if entry.Missing {
				missing = append(missing, entry)
			}
		}
		if len(missing) > 0 {
			report.Drift = append(report.Drift, fmt.Sprintf("the firewall lacks %d of its entries, such as %s in %s", len(missing), missing[0].Text, missing[0].Backend))
		}
		reports[record.Tag()] = report
	}
	return reports, audit.Others, err
}

// inspectHost finds the drift in all but the firewall.
func inspectHost(records []*ledger.Record) map[ledger.Tag]Report {
	reports, host := map[ledger.Tag]Report{}, newHostSnapshot()
	for _, record := range records {
		var report Report
		for _, step := range record.Steps {
			if step.Done {
				report.Drift = append(report.Drift, flatten(checkHost(record, step.Parts, host))...)
			}
		}
		if veth := record.Veth(); veth != nil && len(report.Drift) > 1 && !reclaim.HasLink(record) {
			report.Drift = flatten(host.links.Check(*veth)) // All else follows from that.
		}
		reports[record.Tag()] = report
	}
	return reports
}

func flatten(err error) (texts []string) {
	if joined, ok := errors.AsType[interface {
		error
		Unwrap() []error
	}](err); ok {
		for _, one := range joined.Unwrap() {
			texts = append(texts, flatten(one)...)
		}
	} else if err != nil {
		texts = append(texts, err.Error())
	}
	return texts
}

// describe lists the parts, other than rules, as they were recorded.
func describe(record *ledger.Record, parts ledger.Parts) (things []Thing) {
	add := func(kind, where, format string, args ...any) {
		things = append(things, Thing{kind, where, fmt.Sprintf(format, args...)})
	}
	if leases := parts.Leases; leases != nil {
		for _, address := range leases.Addresses {
			add("lease", "", "%s", filepath.Join(leases.Dir, address.Addr().String()))
		}
	}
	if parts.File != nil {
		add("file", "", "%s", parts.File.Path)
	}
	if parts.Delegate != nil {
		add(map[bool]string{false: "lease", true: "call"}[parts.Delegate.Chained], "", "held by the plugin %s", parts.Delegate.Type)
	}
	if parts.DHCP != nil {
		add("lease", "", "%s", parts.DHCP)
	}
	if parts.Pooled != nil {
		add("lease", "cluster", "%v in the pools of %v", parts.Pooled.Addresses, parts.Pooled.Subnets)
	}
	for _, member := range cmp.Or(parts.Group, new(ledger.Group)).Members {
		add("network", "", "%s on %s", cmp.Or(member.Name, member.Network), member.IfName)
	}
	if sub := parts.Sublink; sub != nil {
		what := "a " + string(sub.Kind)
		if sub.Device != nil {
			what = "the host's " + sub.Device.Name
		} else if sub.Master != "" {
			what += " on " + sub.Master
		}
		add("link", "container", "%s %v, %s, in %s", record.IfName, sub.Addresses, what, record.Sandbox.Path)
	}
	for _, rule := range cmp.Or(parts.SourceRouting, new(ledger.SourceRouting)).Rules {
		add("route", "container", "from %s lookup %d", rule.From, rule.Table)
	}
	if vrf := parts.VRF; vrf != nil {
		add("setting", "container", "%s is in the VRF %s, with table %d", record.IfName, vrf.Name, vrf.Table)
	}
	if parts.Loopback {
		add("link", "container", "lo")
	}
	if veth := parts.Veth; veth != nil {
		add("link", "container", "%s %s %v in %s", record.IfName, veth.MAC, veth.Addresses, record.Sandbox.Path)
		if veth.Routed == nil {
			add("link", "host", "%s %s on bridge %s", veth.Host.Name, veth.Host.MAC, veth.Bridge.Name)
		} else {
			add("link", "host", "%s %s", veth.Host.Name, veth.HostMAC())
		}
		if vlans := veth.VLANs; vlans != nil {
			add("setting", "host", "%s is in VLAN %d", veth.Host.Name, vlans.Native)
			for _, tagged := range vlans.Tagged {
				add("setting", "host", "%s carries VLANs %d to %d", veth.Host.Name, tagged.First, tagged.Last)
			}
		}
		if port, mac := spoofCheckOf(record); port != "" {
			add("rule", "nftables", "%s passes only frames from %s", port, mac)
		}
		for _, gateway := range veth.Bridge.Gateways {
			add("route", "host", "%s dev %s src %s", gateway.Masked(), veth.Bridge.GatewayLink(), gateway.Addr())
		}
		for _, address := range veth.Addresses {
			if veth.Routed == nil {
				add("route", "container", "%s dev %s", address.Masked(), record.IfName)
			} else {
				add("route", "host", "%s dev %s", address.Addr(), veth.Host.Name)
			}
		}
		for _, route := range veth.Routes {
			via := ""
			if route.Gateway.IsValid() {
				via = " via " + route.Gateway.String()
			}
			add("route", "container", "%s%s dev %s", route.Dst, via, record.IfName)
		}
	}
	if limit := parts.Limit; limit != nil {
		if limit.Ingress != (ledger.Bucket{}) {
			add("limit", "host", "%s into the container, on %s", limit.Ingress, limit.Link.Name)
		}
		if limit.Egress != (ledger.Bucket{}) {
			add("link", "host", "%s %s, an ifb fed by %s", limit.IFB.Name, limit.IFB.MAC, limit.Link.Name)
			add("limit", "host", "%s out of the container, on %s", limit.Egress, limit.IFB.Name)
		}
	}
	if tuning := parts.Tuning; tuning != nil {
		for _, sysctl := range slices.Sorted(maps.Keys(tuning.Sysctls)) {
			add("setting", "container", "%s = %s", sysctl, tuning.Sysctls[sysctl])
		}
		if tuning.Index != 0 {
			add("setting", "container", "%s on %s", tuning.Wanted, record.IfName)
		}
	}
	if parts.IsolatedPort != nil {
		add("setting", "host", "%s is isolated", parts.IsolatedPort.Name)
	}
	return things
}

// Summary is an attachment as an operator sees it.
type Summary struct {
	ledger.Key
	Pod       ledger.Pod     `json:"pod,omitzero"`
	Addresses []netip.Prefix `json:"addresses"`
	// Ports are those that it holds now.
	Ports []ledger.Mapping `json:"ports"`
	// Unanswered are those of them that are of no use, as the container's routes and rp_filter stand.
	Unanswered []Unanswered  `json:"unanswered,omitempty"`
	Created    time.Time     `json:"created,omitzero"`
	State      reclaim.State `json:"state"`
	Evidence   string        `json:"evidence,omitempty"`

	Tag ledger.Tag `json:"-"`
	// Record is nil if it cannot be read.
	Record *ledger.Record `json:"-"`
}

// List returns the attachments, oldest first. A bare loopback is not one to an operator, nor is the head of a family.
func (e *Engine) List() ([]Summary, error) {
	e.Refresh()
	entries, err := e.Entries()
	if err != nil {
		return nil, err
	}
	list := []Summary{}
	for _, entry := range entries {
		if entry.Record != nil && !slices.ContainsFunc(entry.Record.Steps, func(step ledger.Step) bool { return !step.Loopback && (step.Group == nil || !step.Done) }) {
			continue
		}
		summary, err := e.summarize(entry.Tag, entry.Record)
		if err != nil {
			return nil, err
		}
		if entry.Record != nil {
			summary.State, summary.Evidence = e.Verdict(entry.Record, "")
		} else {
			summary.State, summary.Evidence = reclaim.Unknown, entry.Err.Error()
		}
		list = append(list, summary)
	}
	slices.SortFunc(list, func(a, b Summary) int { return cmp.Or(a.Created.Compare(b.Created), cmp.Compare(a.Tag, b.Tag)) })
	return list, nil
}

// ListAnswering is List with Unanswered, for which it enters each container that has ports.
func (e *Engine) ListAnswering() ([]Summary, error) {
	list, err := e.List()
	paths := e.replyPaths()
	for i, one := range list {
		list[i].Unanswered = paths.unanswered(one.Record, one.Ports)
	}
	return list, err
}

// summarize leaves out the verdict. The record may be nil.
func (e *Engine) summarize(tag ledger.Tag, record *ledger.Record) (Summary, error) {
	summary := Summary{Tag: tag, Record: record, Addresses: []netip.Prefix{}, Ports: []ledger.Mapping{}}
	if record == nil {
		return summary, nil
	}
	ports, err := e.Firewall.Held(record)
	summary.Key, summary.Pod, summary.Created = record.Key, record.Pod, record.Created
	summary.Addresses, summary.Ports = append(summary.Addresses, record.Addresses()...), append(summary.Ports, ports...)
	if len(summary.Addresses) == 0 {
		summary.Addresses = append(summary.Addresses, e.resultAddresses(record)...)
	}
	return summary, err
}
