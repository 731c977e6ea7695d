package netpol

import (
	"cmp"
	"maps"
	"net/netip"
	"slices"
	"strings"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cluster/multinet"
	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/engine/reclaim"
	"github.com/cleatnet/cleat/internal/host/firewall/ruleset"
	"github.com/cleatnet/cleat/internal/host/link"
	"github.com/cleatnet/cleat/internal/ledger"
	"github.com/cleatnet/cleat/internal/policy"
)

// sandbox is a pod's namespace and its interfaces on secondary networks. It is stored in a cache, so the names of its fields are
// keys there.
type sandbox struct {
	Namespace  ledger.Sandbox
	Interfaces []policy.Interface
	// Unreachable says that the namespace's path no longer leads there. Its rules then stay as they are.
	Unreachable bool
}

// sandboxes has them by their containers' IDs.
type sandboxes map[string]sandbox

const sandboxesCache = "secondary-interfaces"

func (all sandboxes) add(namespace ledger.Sandbox, i policy.Interface) {
	interfaces := all[i.Sandbox].Interfaces
	if !slices.ContainsFunc(interfaces, func(other policy.Interface) bool { return other.Name == i.Name }) {
		all[i.Sandbox] = sandbox{Namespace: namespace, Interfaces: append(interfaces, i)}
	}
}

// interfaces returns those of all sandboxes, in an order that does not vary.
func (all sandboxes) interfaces() (list []policy.Interface) {
	for _, id := range slices.Sorted(maps.Keys(all)) {
		list = append(list, all[id].Interfaces...)
	}
	return list
}

// findSandboxes reads the ledger. An interface that was known before and has no record stays for as long as it exists.
func findSandboxes(book *ledger.Ledger, before sandboxes) (sandboxes, error) {
	host, err := kernel.OwnIdentity()
	if err != nil {
		return nil, err
	}
	entries, err := book.All()
	if err != nil {
		return nil, err
	}
	found := recordedSandboxes(ledger.Readable(entries), host)
	for id := range joinKeys(found, before) {
		namespace := cmp.Or(found[id].Namespace, before[id].Namespace)
		ns := ruleset.EnterPod(namespace)
		for _, i := range before[id].Interfaces {
			recorded := slices.ContainsFunc(found[id].Interfaces, func(other policy.Interface) bool { return other.Name == i.Name })
			if !recorded && before[id].Namespace == namespace &&
				(i.HostLink != "" && link.Exists(i.HostLink) || ns != nil && link.ExistsInside(ns, i.Name)) {
				found.add(namespace, i)
			}
		}
		if ns != nil {
			ns.Close()
			continue
		}
		// Only a veth shows that such a sandbox lives. A dead one must not keep its addresses from their next holders.
		living := slices.DeleteFunc(found[id].Interfaces,
			func(i policy.Interface) bool { return i.HostLink == "" || !link.Exists(i.HostLink) })
		if found[id] = (sandbox{namespace, living, true}); len(living) == 0 {
			delete(found, id)
		}
	}
	found.reviewBridges()
	return found, nil
}

// reviewBridges finds the bridges that are no longer separate, since the host has been given an address there.
func (all sandboxes) reviewBridges() {
	separate := map[string]bool{}
	for _, found := range all {
		for at, i := range found.Interfaces {
			if !i.Separate {
				continue
			} else if _, known := separate[i.Bridges[0]]; !known {
				separate[i.Bridges[0]] = link.Unaddressed(i.Bridges[0])
			}
			found.Interfaces[at].Separate = separate[i.Bridges[0]]
		}
	}
}

func joinKeys(a, b sandboxes) sandboxes {
	both := sandboxes{}
	maps.Copy(both, a)
	maps.Copy(both, b)
	return both
}

// recordedSandboxes returns the interfaces that the parents' records list, with those that are about to be made.
func recordedSandboxes(records []*ledger.Record, host kernel.Identity) sandboxes {
	byKey, found := map[ledger.Key]*ledger.Record{}, sandboxes{}
	for _, record := range records {
		byKey[record.Key] = record
	}
	for _, parent := range records {
		group := parent.Group()
		if group == nil || parent.Sandbox == nil || parent.Pod.Namespace == "" || !parent.Epoch.Host.Matches(host) ||
			parent.Sandbox.Matches(host) {
			continue
		}
		for index, member := range group.Members {
			// A member that has a result and no record has been deleted.
			if record := byKey[member.Key]; group.Secondary(index) && (record != nil || member.Result == nil) {
				found.add(*parent.Sandbox, interfaceOf(parent.Pod, member, record))
			}
		}
	}
	return found
}

// interfaceOf describes a member. Its record is nil until its first plugin runs.
func interfaceOf(pod ledger.Pod, member ledger.Member, record *ledger.Record) policy.Interface {
	i := policy.Interface{Pod: pod, Sandbox: member.ContainerID, Name: member.IfName, Network: member.Name}
	var addresses []netip.Prefix
	if record != nil {
		addresses, i.NodeLocal, i.Created = record.Addresses(), record.Leases() != nil, record.Created
	}
	if len(addresses) == 0 && member.Result != nil {
		addresses = member.Result.Addresses(member.IfName)
	}
	i.Addresses = addressesOf(addresses)
	if record == nil || record.Veth() == nil {
		return i
	}
	veth := record.Veth()
	if i.HostLink = veth.Host.Name; veth.Routed != nil {
		i.Gateways = veth.Routed.Gateways
	} else {
		i.Gateways, i.Separate = addressesOf(veth.Bridge.Gateways), veth.Separate
		i.Bridges = slices.Compact([]string{veth.Bridge.Name, veth.Bridge.GatewayLink()})
		i.MACs = macsOf(record)
		// A third party's plugin may have changed it.
		for _, in := range cmp.Or(member.Result, new(cni.Result)).Interfaces {
			if in.Name == member.IfName && in.Sandbox != "" {
				i.MACs = appendMAC(i.MACs, in.MAC)
			}
		}
	}
	return i
}

func addressesOf(prefixes []netip.Prefix) (all []netip.Addr) {
	for _, prefix := range prefixes {
		all = append(all, prefix.Addr())
	}
	return all
}

// addCached adds the interfaces that Multus itself attached, from its cache.
func (all sandboxes) addCached(cache multinet.Cache) {
	host, _ := kernel.OwnIdentity()
	for _, id := range cache.Containers() {
		for index, member := range cache.Members(id, multinet.PodInterface) {
			if index == 0 || !strings.Contains(member.Name, "/") || member.Result == nil {
				continue
			}
			if namespace, found := namespaceOf(member); found && !namespace.Matches(host) && podOf(member).Namespace != "" {
				i := interfaceOf(podOf(member), member, nil)
				all.add(cmp.Or(all[id].Namespace, namespace), i)
			}
		}
	}
}

// namespaceOf finds the namespace that still has the interface in a member's result.
func namespaceOf(member ledger.Member) (_ ledger.Sandbox, found bool) {
	for _, in := range member.Result.Interfaces {
		if in.Name != member.IfName || in.Sandbox == "" {
			continue
		} else if ns, namespace := reclaim.Look(in.Sandbox); ns != nil {
			mac, err := link.MACOf(ns, in.Name)
			ns.Close()
			// Only a path by a process's number can have passed to another container.
			return namespace, err == nil && (!strings.HasPrefix(in.Sandbox, "/proc/") || strings.EqualFold(mac, in.MAC))
		}
	}
	return ledger.Sandbox{}, false
}

func podOf(member ledger.Member) ledger.Pod {
	args := map[string]string{}
	for _, arg := range member.Args {
		args[arg[0]] = arg[1]
	}
	return ledger.Pod{Namespace: args["K8S_POD_NAMESPACE"], Name: args["K8S_POD_NAME"], UID: args["K8S_POD_UID"]}
}
