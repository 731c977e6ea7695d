package netpol

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"

	"github.com/cleatnet/cleat/internal/agent"
	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/host/link"
	"github.com/cleatnet/cleat/internal/ledger"
	"github.com/cleatnet/cleat/internal/policy"
)

// localOf describes the pod of a record. covered is false unless the record has a veth on the pod network.
func localOf(record *ledger.Record, networks []netip.Prefix) (l policy.Local, covered bool) {
	if record == nil || record.Veth() == nil || !record.Veth().OnPodNetwork(networks) {
		return l, false
	}
	veth := record.Veth()
	l = policy.Local{Link: veth.Host.Name, Bridged: veth.Routed == nil, Created: record.Created}
	// Podman gives its containers a pod name too, but no namespace.
	if record.Pod.Namespace != "" {
		l.Pod = record.Pod
	}
	for _, address := range veth.Addresses {
		l.Addresses = append(l.Addresses, address.Addr())
	}
	l.MACs = macsOf(record)
	return l, true
}

// macsOf returns the address that a record's veth was given, and any that a later plugin gave it.
func macsOf(record *ledger.Record) (macs []net.HardwareAddr) {
	for _, step := range record.Steps {
		if step.Veth != nil {
			macs = appendMAC(macs, step.Veth.MAC)
		} else if step.Tuning != nil {
			macs = appendMAC(macs, step.Tuning.Wanted.MAC)
		}
	}
	return macs
}

func appendMAC(macs []net.HardwareAddr, text string) []net.HardwareAddr {
	if mac, _ := net.ParseMAC(text); len(mac) == macBytes {
		return append(macs, mac)
	}
	return macs
}

// syncPods is a round of the job policy-pods. It finds the attachments that have ended, and those from before the agent's start.
func (e *enforcer) syncPods(context.Context) error {
	node := e.node()
	if node == nil {
		return agent.Blocked("the node's subnet")
	}
	gateways, gatewaysErr := link.FormerGateways(node.Networks, nil)
	host, err := kernel.OwnIdentity()
	if err := errors.Join(gatewaysErr, err, e.readFirstInterfaces()); err != nil {
		return err
	}
	// A record is written before its link is made, so the links are listed first.
	var links []link.ContainerLink
	due := e.unrecorded.due()
	if due {
		links, err = link.ContainerLinks()
	}
	recorded, recordsErr := e.followRecords(node, host)
	if err := errors.Join(err, recordsErr); err != nil {
		e.unrecorded.changed.Store(true)
		return err
	}
	var bridges []string
	for _, gateway := range gateways {
		if gateway.ForPods || slices.Contains(node.Subnets, gateway.Address.Masked()) {
			bridges = append(bridges, gateway.Bridge)
		}
	}
	var others []policy.Local
	if due {
		links = slices.DeleteFunc(links, func(l link.ContainerLink) bool { return recorded[l.Name] })
		if others, err = e.unrecorded.update(links, slices.Concat(node.Subnets, node.Former)); err != nil {
			e.unrecorded.changed.Store(true)
			return err
		}
	}

	e.mu.Lock()
	defer e.mu.Unlock()
	if due {
		e.cluster.SetUnrecorded(others)
	}
	before := e.hostErr
	e.podsRead, e.hostErr = true, e.prepareBridges(bridges)
	if e.cluster.Changed() || e.compiler == nil || fmt.Sprint(before) != fmt.Sprint(e.hostErr) {
		e.rules.Wake()
	}
	return nil
}

// followRecords gives the cluster the ledger's attachments, and returns the names of all recorded links.
func (e *enforcer) followRecords(node *ledger.Node, host kernel.Identity) (links map[string]bool, _ error) {
	// A plugin writes its record before it asks for admission, so reading the records under the lock cannot miss an admitted one.
	e.mu.Lock()
	defer e.mu.Unlock()
	tags, err := e.ledger.Tags()
	if err != nil {
		return nil, err
	}
	gone, links := e.cluster.Attached(), map[string]bool{}
	for _, tag := range tags {
		if known, attached := gone[tag]; attached {
			links[known.Link] = true
		} else if record, _ := e.ledger.Load(tag); record != nil && record.Veth() != nil && record.Epoch.Host.Matches(host) {
			// If a record cannot be read, its pod is known by the addresses in its status.
			links[record.Veth().Host.Name] = true
			if l, covered := localOf(record, node.Networks); covered {
				e.cluster.Attach(tag, l)
			}
		}
		delete(gone, tag)
	}
	for tag, l := range gone {
		// A pod whose record was lost keeps its rules for as long as it has its link.
		if links[l.Link] || !link.Exists(l.Link) {
			e.cluster.Detach(tag)
			e.markReleased(l.Addresses)
			delete(gone, tag)
		}
	}
	for _, l := range gone {
		links[l.Link] = true
	}
	return links, nil
}

// prepareBridges makes the pods' bridges pass all traffic between their ports through netfilter,
// and stops them from learning MAC addresses from frames that netfilter does not see.
func (e *enforcer) prepareBridges(bridges []string) error {
	if len(bridges) == 0 {
		return nil
	} else if !e.bridges() {
		return errors.New("NetworkPolicy on a bridge needs nftables' bridge family; load the kernel module nf_tables_bridge")
	}
	for _, bridge := range bridges {
		if err := link.StopLinkLocalLearning(bridge, e.ledger); err != nil {
			return err
		}
	}
	for _, family := range e.cluster.Families(e.node().Networks) {
		sysctl := kernel.Pick[kernel.Sysctl](family, "net/bridge/bridge-nf-call-iptables", "net/bridge/bridge-nf-call-ip6tables")
		if value, _ := sysctl.Get(); value == "1" {
			continue
		} else if err := sysctl.Set("1"); err != nil {
			return fmt.Errorf("NetworkPolicy on a bridge needs the kernel module br_netfilter; load it: %w", err)
		}
		e.ledger.NoteShared(ledger.Shared{Sysctl: sysctl})
	}
	return nil
}
