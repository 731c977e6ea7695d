package attach

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"sync"

	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/engine/migrate"
	"github.com/cleatnet/cleat/internal/engine/reclaim"
	"github.com/cleatnet/cleat/internal/host/firewall"
	"github.com/cleatnet/cleat/internal/ledger"
)

// firewallKind is masquerade, published ports, forwarding and isolation. The firewall checks, repairs and describes
// the rules of all attachments in one pass, which is cheaper than part by part.
func firewallKind() kind {
	return kind{
		in:     func(p ledger.Parts) bool { return p.Firewall != nil },
		make:   func(m *making, p ledger.Parts) error { return m.ensureFirewall(*p.Firewall, m.linked) },
		remove: (*removal).removeRules,
		stage:  rules,
	}
}

// removeRules removes the rules of all the selected steps in one write, when it is called for the first of them.
func (r *removal) removeRules(parts ledger.Parts) error {
	first := slices.IndexFunc(r.steps, func(step ledger.Step) bool { return step.Firewall != nil })
	if r.steps[first].Firewall != parts.Firewall {
		return nil
	}
	return r.Firewall.Remove(r.remaining(), (&ledger.Record{Steps: r.steps}).Firewalls())
}

// Driver picks the firewall driver for this step's rules.
func (a *Attachment) Driver(preference firewall.Preference) (_ ledger.Driver, err error) {
	a.choice, err = a.Firewall.Choose(preference)
	return a.choice.Driver, err
}

// standing says whether the holder of a port keeps it, shares it or yields it to this ADD. For one that yields, it
// gives the reason.
func (a *Attachment) standing(holder *ledger.Record) (firewall.Outcome, string) {
	if holder == nil {
		return firewall.Keeps, ""
	}
	switch death := a.Death(holder, ""); {
	case death == "" && holder.Sandbox != nil && holder.Sandbox.Same(*a.Arriving) && holder.ContainerID == a.record.ContainerID:
		return firewall.Shares, ""
	case death != "" && !a.Ledger.ReportOnly():
		return firewall.Yields, "it is dead: " + death
	case holder.Pod.Same(a.record.Pod) && !holder.Follows(a.record):
		return firewall.Yields, "it is an earlier sandbox of the same pod"
	case a.CutOff(holder) && !a.Ledger.ReportOnly():
		return firewall.Yields, "its link is gone"
	}
	return firewall.Keeps, ""
}

// portHolder is the attachment that has a port which the ADD wants.
type portHolder struct {
	// record is nil if it cannot be read.
	record   *ledger.Record
	standing firewall.Outcome
	reason   string
}

func (a *Attachment) describe(tag ledger.Tag, holder portHolder) string {
	if holder.record == nil {
		return fmt.Sprintf("an attachment whose record is lost or corrupt (see `cleat inspect %s`)", tag)
	}
	if a.Ledger.ReportOnly() && a.Death(holder.record, "") != "" {
		return holder.record.String() + ", which is dead and waits for `cleat gc`"
	}
	return holder.record.String()
}

// ensureFirewall puts a part's rules in force. It takes a port from another attachment only once linked has said that
// the container can use it.
func (a *Attachment) ensureFirewall(part ledger.Firewall, linked func() error) error {
	if part.Ports != nil {
		if err := a.takeReferencePorts(part.Ports, linked); err != nil {
			return err
		}
	}
	a.Refresh()
	holders := map[ledger.Tag]portHolder{}
	won, err := a.Firewall.Ensure(a.record, part, func(tag ledger.Tag) firewall.Outcome {
		if _, known := holders[tag]; !known && linked() == nil {
			holder, _ := a.Ledger.Load(tag)
			standing, reason := a.standing(holder)
			holders[tag] = portHolder{holder, standing, reason}
		}
		return holders[tag].standing
	})
	for tag, ports := range byHolder(won) {
		a.Report(ledger.TookOver, a.record, fmt.Sprintf("took %v from %s, since %s",
			ports, a.describe(tag, holders[tag]), holders[tag].reason))
		a.foundDead = append(a.foundDead, tag)
	}
	if errors.Is(err, ledger.ErrUnverified) {
		return &conflict{error: cni.TryAgainLater.Errorf("the claims: %w", err), over: overFiles, unrecorded: true}
	}
	taken, contested := errors.AsType[*firewall.TakenError](err)
	if !contested {
		return err
	}
	first := taken.Conflicts[0]
	c := &conflict{over: overPorts, error: cni.PortTaken.Errorf("host port %s is held by %s; stop that container, or publish another port",
		first.Mapping, a.describe(first.Holder, holders[first.Holder]))}
	for tag := range byHolder(taken.Conflicts) {
		if holders[tag].record != nil {
			c.holders = append(c.holders, tag)
		} else {
			c.unrecorded = true
		}
	}
	return c
}

// takeReferencePorts removes the reference portmap plugin's rules for the wanted ports, which would take the traffic.
// Their container keeps or yields a port on the same terms as a recorded holder.
func (a *Attachment) takeReferencePorts(ports *ledger.Ports, linked func() error) error {
	leftovers, err := migrate.Find(a.Firewall, migrate.Query{Kinds: []migrate.Kind{migrate.Ports}})
	if err != nil {
		a.Warn("could not look for the reference plugins' host ports: %v", err)
	}
	pods := sync.OnceValue(migrate.Pods)
	for _, leftover := range leftovers {
		contested, found := ports.Clash(leftover.Ports)
		var reason string
		switch {
		case !found:
			continue
		case linked() != nil:
			return linked()
		case leftover.BelongsTo(a.record.Key, nil):
			reason = "it is this container"
		case leftover.ContainerID == a.record.ContainerID:
			continue // It is this container on another network, and was first.
		case pods()[leftover.ContainerID].Same(a.record.Pod):
			reason = "it is an earlier sandbox of the same pod"
		default:
			return &conflict{over: overPorts, unrecorded: true, ports: ports, error: cni.PortTaken.Errorf(
				"host port %s is held by container %s of the reference portmap plugin; stop it, or if it is gone run: cleat gc --force %[2]s",
				contested, leftover.ContainerID)}
		}
		if err := a.removeUnrecorded(&reclaim.Attachment{Leftovers: []migrate.Leftover{leftover}}); err != nil {
			return fmt.Errorf("take host port %s from the reference portmap plugin: %w", contested, err)
		}
		a.Report(ledger.TookOver, a.record, fmt.Sprintf("took %s from container %s of the reference portmap plugin, since %s",
			contested, leftover.ContainerID, reason))
	}
	return nil
}

func byHolder(contests []firewall.Conflict) map[ledger.Tag][]ledger.Mapping {
	ports := map[ledger.Tag][]ledger.Mapping{}
	for _, contest := range contests {
		ports[contest.Holder] = append(ports[contest.Holder], contest.Mapping)
	}
	return ports
}

// clearAddresses keeps the ports and connections of the addresses' last holder from leading to this container. That
// holder still has its rules if somebody else has freed its addresses.
func (a *Attachment) clearAddresses(addresses []netip.Prefix) {
	if slices.ContainsFunc(addresses, func(address netip.Prefix) bool {
		holders, _ := a.Ledger.Holders(ledger.Published.Claim(address.Addr()))
		return len(holders) > 0 && holders[0] != a.Tag()
	}) {
		if err := a.Firewall.Rebuild(); err != nil {
			a.Warn("could not remove the ports of its addresses' last holder: %v", err)
		}
	}
	a.Firewall.ClearAddresses(addresses)
}

// RepairFirewall puts back every attachment's rules after a flush. It is for a step with no firewall part, since
// making such a part does the same.
func (a *Attachment) RepairFirewall() {
	if err := a.Firewall.RepairQuickly(); err != nil {
		a.Warn("could not restore the rules of other attachments: %v", err)
	}
}
