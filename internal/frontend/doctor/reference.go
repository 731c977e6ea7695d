package doctor

import (
	"cmp"
	"encoding/json"
	"maps"
	"net/netip"
	"path/filepath"
	"slices"
	"strings"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cluster/multinet"
	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/cni/conflist"
	"github.com/cleatnet/cleat/internal/cni/resultcache"
	"github.com/cleatnet/cleat/internal/engine/attach"
	"github.com/cleatnet/cleat/internal/engine/migrate"
	"github.com/cleatnet/cleat/internal/host/firewall"
	"github.com/cleatnet/cleat/internal/host/link"
	"github.com/cleatnet/cleat/internal/ledger"
)

// flushedReferenceRules reports the running containers whose rules of the reference plugins are gone. Those plugins keep no
// record, so only the runtime's cache tells what a container asked for.
func (d *doctor) flushedReferenceRules(cached map[string]resultcache.Entry, items []attach.Item) {
	const topic, fix = "drift", "restart the container; Cleat puts back the rules of the containers that it has attached"
	view, err := d.engine.Firewall.View()
	if err != nil {
		return // The check of the firewall has reported it.
	}
	reported := map[string]bool{}
	for _, path := range slices.Sorted(maps.Keys(cached)) {
		entry := cached[path]
		asked := requestsOf(entry)
		if len(asked.ports) == 0 && !asked.masquerade || reported[entry.ContainerID] {
			continue
		}
		var held referenceRules
		for _, item := range items {
			held.add(item, entry.ContainerID, asked.addresses, view)
		}
		lost := held.lacking(asked)
		if len(lost) > 0 && runs(entry, asked.addresses) {
			reported[entry.ContainerID] = true
			d.add(Problem, topic, fix,
				"container %s on network %s has lost the reference plugins' rules for %s, probably in a firewall flush",
				entry.ContainerID, entry.Network, strings.Join(lost[:min(len(lost), 10)], ", "))
		}
	}
}

// cachedResults returns the finished attachments in the caches of the runtime and of Multus, by their paths.
func cachedResults() map[string]resultcache.Entry {
	cached := maps.Collect(resultcache.All(resultcache.RuntimeDir))
	maps.Insert(cached, resultcache.All(filepath.Join(string(multinet.DefaultCache), "results")))
	return cached
}

// requests is what an attachment has asked of the firewall.
type requests struct {
	addresses  []netip.Addr
	ports      []ledger.Mapping
	masquerade bool
}

// requestsOf leaves out whatever it cannot read, and the ports that portmap passes over.
func requestsOf(entry resultcache.Entry) (asked requests) {
	list, err := conflist.Parse(entry.Config)
	result, resultErr := entry.DecodeResult()
	if err != nil || resultErr != nil {
		return asked
	}
	for _, address := range result.Addresses(entry.IfName) {
		asked.addresses = append(asked.addresses, address.Addr())
	}
	var mappings []struct {
		HostPort         uint16
		Protocol, HostIP string
	}
	for _, plugin := range list.Plugins {
		var keys struct{ IPMasq bool }
		switch {
		case plugin.Type == "portmap" && plugin.Capabilities["portMappings"]:
			_ = json.Unmarshal(cni.JSON(entry.Capabilities["portMappings"]), &mappings)
		case (plugin.Type == "bridge" || plugin.Type == "ptp") && json.Unmarshal(plugin.Raw, &keys) == nil:
			asked.masquerade = keys.IPMasq
		}
	}
	for _, mapping := range mappings {
		host, _ := netip.ParseAddr(mapping.HostIP)
		for _, family := range kernel.Families {
			inFamily := func(addr netip.Addr) bool { return kernel.FamilyOf(addr.Unmap()) == family }
			if mapping.HostPort == 0 || host.IsValid() && !inFamily(host) || !slices.ContainsFunc(asked.addresses, inFamily) {
				continue
			}
			asked.ports = append(asked.ports, ledger.Mapping{
				Protocol: ledger.Protocol(strings.ToLower(cmp.Or(mapping.Protocol, "tcp"))),
				HostIP:   cmp.Or(host.Unmap(), family.Any()), HostPort: mapping.HostPort,
			})
		}
	}
	return asked
}

// referenceRules is what the firewall still has for an attachment.
type referenceRules struct {
	ports       []ledger.Mapping
	masqueraded []netip.Addr
	// recordedPorts and recordedMasquerade say that those rules are Cleat's, and so are compared with their record.
	recordedPorts, recordedMasquerade bool
}

func (r *referenceRules) add(item attach.Item, id string, addresses []netip.Addr, view firewall.View) {
	ownAddress := slices.ContainsFunc(item.Addresses, func(addr netip.Addr) bool { return slices.Contains(addresses, addr) })
	switch {
	case item.Record != nil && item.ID == id:
		for _, part := range item.Record.Firewalls() {
			r.recordedPorts = r.recordedPorts || part.Ports != nil
			r.recordedMasquerade = r.recordedMasquerade || len(part.Masquerade) > 0
		}
	case item.Kind == attach.AttachmentItem && item.Record == nil && ownAddress:
		r.recordedPorts, r.recordedMasquerade = true, true // The lost record has been reported.
	case item.Kind == string(migrate.Masquerade) && ownAddress:
		r.masqueraded = append(r.masqueraded, item.Addresses...)
	case item.Kind == string(migrate.Ports) && (ownAddress || item.ID == id):
		if len(item.Things) > 0 && migrate.ReachesPorts(view, item.Things[0].Where) {
			r.ports = append(r.ports, item.Ports...)
		}
	}
}

// lacking names what is missing. A flush often takes only one family's rules.
func (r *referenceRules) lacking(asked requests) (lost []string) {
	for _, port := range asked.ports {
		if !r.recordedPorts && !slices.ContainsFunc(r.ports, func(m ledger.Mapping) bool { return m.Span().Overlaps(port.Span()) }) {
			lost = append(lost, "host port "+port.String())
		}
	}
	for _, addr := range asked.addresses {
		if asked.masquerade && !r.recordedMasquerade && !slices.Contains(r.masqueraded, addr) {
			lost = append(lost, "the masquerade of "+addr.String())
		}
	}
	return lost
}

// runs reports whether an entry's namespace still has one of its addresses. The cache outlasts containers, and even reboots.
func runs(entry resultcache.Entry, addresses []netip.Addr) bool {
	ns, err := kernel.OpenNamespace(entry.Namespace())
	if err != nil {
		return false
	}
	defer ns.Close()
	have, _ := link.ContainerAddresses(ns)
	return slices.ContainsFunc(slices.Concat(have...), func(addr netip.Addr) bool { return slices.Contains(addresses, addr) })
}
