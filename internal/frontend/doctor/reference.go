package doctor

import (
	"cmp"
	"encoding/json"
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
	"github.com/cleatnet/cleat/internal/host/link"
	"github.com/cleatnet/cleat/internal/ledger"
)

// flushedReferenceRules reports the running containers whose rules of the reference plugins are gone. Those plugins keep no
// record, so only the runtime's cache tells what a container asked for.
func (d *doctor) flushedReferenceRules(items []attach.Item) {
	const topic, fix = "drift", "restart the container; Cleat puts back the rules of the containers that it has attached"
	view, err := d.engine.Firewall.View()
	if err != nil {
		return // The check of the firewall has reported it.
	}
	reported := map[string]bool{}
	for _, dir := range []string{resultcache.RuntimeDir, filepath.Join(string(multinet.DefaultCache), "results")} {
		for _, entry := range resultcache.All(dir) {
			asked := requestsOf(entry)
			if len(asked.ports) == 0 && !asked.masquerade || reported[entry.ContainerID] {
				continue
			}
			held := referenceRules{masquerade: len(asked.addresses) == 0}
			for _, item := range items {
				held.add(item, entry.ContainerID, asked.addresses, func(where string) bool { return migrate.ReachesPorts(view, where) })
			}
			var lost []string
			for _, port := range asked.ports {
				if !held.recordedPorts && !slices.ContainsFunc(held.ports, func(m ledger.Mapping) bool {
					return m.Protocol == port.Protocol && m.HostPort == port.HostPort
				}) {
					lost = append(lost, "host port "+port.String())
				}
			}
			if asked.masquerade && !held.masquerade {
				lost = append(lost, "masquerade")
			}
			if len(lost) > 0 && runs(entry, asked.addresses) {
				reported[entry.ContainerID] = true
				d.add(Problem, topic, fix, "container %s on network %s has lost the reference plugins' rules for %s, probably in a firewall flush",
					entry.ContainerID, entry.Network, strings.Join(lost[:min(len(lost), 10)], ", "))
			}
		}
	}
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
		i := slices.IndexFunc(asked.addresses, func(addr netip.Addr) bool { return !host.IsValid() || host.Unmap().Is4() == addr.Is4() })
		if i >= 0 && mapping.HostPort != 0 {
			asked.ports = append(asked.ports, ledger.Mapping{
				Protocol: ledger.Protocol(strings.ToLower(cmp.Or(mapping.Protocol, "tcp"))),
				HostIP:   cmp.Or(host, kernel.FamilyOf(asked.addresses[i]).Any()), HostPort: mapping.HostPort,
			})
		}
	}
	return asked
}

// referenceRules is what the firewall still has for an attachment.
type referenceRules struct {
	ports []ledger.Mapping
	// recordedPorts says that the ports are Cleat's, and so are compared with their record. masquerade is set for Cleat's too.
	recordedPorts, masquerade bool
}

func (r *referenceRules) add(item attach.Item, id string, addresses []netip.Addr, reached func(where string) bool) {
	ownAddress := slices.ContainsFunc(item.Addresses, func(addr netip.Addr) bool { return slices.Contains(addresses, addr) })
	switch {
	case item.Record != nil && item.ID == id:
		for _, part := range item.Record.Firewalls() {
			r.recordedPorts = r.recordedPorts || part.Ports != nil
			r.masquerade = r.masquerade || len(part.Masquerade) > 0
		}
	case item.Kind == attach.AttachmentItem && item.Record == nil && ownAddress:
		r.recordedPorts, r.masquerade = true, true // The lost record has been reported.
	case item.Kind == string(migrate.Masquerade) && ownAddress:
		r.masquerade = true
	case item.Kind == string(migrate.Ports) && (ownAddress || item.ID == id) && len(item.Things) > 0 && reached(item.Things[0].Where):
		r.ports = append(r.ports, item.Ports...)
	}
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
