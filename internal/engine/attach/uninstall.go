package attach

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"slices"
	"strings"
	"sync"

	"github.com/cleatnet/cleat/internal/engine/migrate"
	"github.com/cleatnet/cleat/internal/engine/reclaim"
	"github.com/cleatnet/cleat/internal/host/firewall"
	"github.com/cleatnet/cleat/internal/host/firewall/nft"
	"github.com/cleatnet/cleat/internal/host/ipam"
	"github.com/cleatnet/cleat/internal/host/link"
	"github.com/cleatnet/cleat/internal/ledger"
)

// Action is one step of a plan. One with no Do only tells the operator of something that stays.
type Action struct {
	Text string
	Do   func() error
}

// Occupants names the containers that may be attached, with a record or without.
func (e *Engine) Occupants() (names []string, err error) {
	summaries, err := e.List()
	if err != nil {
		return nil, err
	}
	unreadable := sync.OnceValues(func() (*reclaim.Snapshot, error) { return e.Import(e.Firewall, reclaim.Scope{}) })
	recorded := map[string]bool{}
	for _, summary := range summaries {
		recorded[vethName(summary.Tag, summary.Record)] = true
		if summary.Record != nil && summary.State != reclaim.Dead {
			names = append(names, summary.Record.String())
		} else if summary.Record == nil {
			if snapshot, err := unreadable(); err != nil || !slices.ContainsFunc(snapshot.Attachments, func(a *reclaim.Attachment) bool {
				return a.Tag == summary.Tag && a.State == reclaim.Dead
			}) {
				names = append(names, "the container of "+e.Ledger.RecordPath(summary.Tag))
			}
		}
	}
	links, err := link.ListOwned()
	for _, owned := range links {
		if owned.Kind == "veth" && !owned.Gateway && !recorded[owned.Name] {
			names = append(names, "the container behind "+owned.Name)
		}
	}
	return names, err
}

// vethName returns the name of an attachment's link. The record may be nil.
func vethName(tag ledger.Tag, record *ledger.Record) string {
	if record != nil && record.Veth() != nil {
		return record.Veth().Host.Name
	}
	return link.NewVeth(tag).Name
}

// PlanHandover lists the steps that let the reference plugins take over running containers.
func (e *Engine) PlanHandover() (plan []Action, err error) {
	plan, awaited, err := e.PlanCalicoHandover()
	if awaited != "" {
		plan = append(plan, Action{Text: "keep the last policy, the masquerade and the routes, which wait for " + awaited +
			"; unless cleatd --uninstall is running, repeat the handover then"})
	} else if len(plan) == 0 && err == nil {
		plan, err = e.planPolicy()
	}
	if err != nil {
		return nil, err
	}
	summaries, err := e.List()
	var masqueraded []*ledger.Record
	for _, summary := range summaries {
		if summary.Record != nil && summary.State != reclaim.Dead && len(migrate.Masqueraded(summary.Record)) > 0 {
			masqueraded = append(masqueraded, summary.Record)
		}
	}
	if len(masqueraded) > 0 {
		plan = append(plan, Action{"add the masquerade chains that the reference bridge plugin's DEL expects", func() error {
			return migrate.HandOver(masqueraded)
		}})
	}
	links, linksErr := e.Ledger.Localnets()
	if len(links) > 0 {
		plan = append(plan, Action{"leave route_localnet on for the reference portmap plugin", e.Firewall.DisownLocalnets})
	}
	if notes, _ := e.Ledger.AllShared(); slices.ContainsFunc(notes, func(made ledger.Shared) bool { return made.File != "" }) {
		plan = append(plan, Action{"leave the overlay's devices, routes and files to flanneld", func() error {
			return e.disownOverlay(notes)
		}})
	}
	view, viewErr := e.Firewall.View()
	if migrate.Shadowed(view) {
		plan = append(plan, Action{"put the reference portmap plugin's chain ahead of Cleat's", func() error {
			return migrate.GiveWay(view)
		}})
	}
	return plan, errors.Join(err, linksErr, viewErr)
}

func (e *Engine) disownOverlay(notes []ledger.Shared) error {
	err := link.DisownOverlay()
	for _, made := range notes {
		if made.File != "" && err == nil {
			err = e.Ledger.ForgetShared(made)
		}
	}
	return err
}

// PlanPolicyRemoval lists the steps that end NetworkPolicy.
func (e *Engine) PlanPolicyRemoval() ([]Action, error) { return e.planPolicy() }

// PlanErasure lists the steps that remove all of Cleat's from the host. Where
// the ledger is lost, it finds what bears Cleat's name or mark.
func (e *Engine) PlanErasure() (plan []Action, err error) {
	tags, err := e.Ledger.Tags()
	copies, copiesErr := e.Ledger.Copies()
	if err := errors.Join(err, copiesErr); err != nil {
		return nil, err
	}
	if plan, err = e.planPolicy(); err != nil {
		return nil, err
	}
	planned := map[string]bool{}
	for _, tag := range slices.Compact(slices.Sorted(slices.Values(append(tags, copies...)))) {
		switch record, _, loadErr := e.Ledger.Latest(tag); {
		case record != nil:
			planned[vethName(tag, record)], planned[link.NewIFB(tag).Name] = true, true
			plan = append(plan, Action{"remove " + record.String(), func() error { return e.erase(record) }})
		case isCorrupt(loadErr):
			plan = append(plan, Action{"remove the unreadable attachment " + string(tag), func() error { return e.removeByTag(tag) }})
		case loadErr != nil:
			plan = append(plan, Action{"remove the unreadable attachment " + string(tag), func() error { return loadErr }})
		}
	}
	rules, err := e.planRules()
	if err != nil {
		return nil, err
	}
	links, err := planLinks(planned)
	if err != nil {
		return nil, err
	}
	if routes, err := link.OverlayRoutes(); err != nil {
		return nil, err
	} else if len(routes) > 0 {
		links = append([]Action{{"delete the routes to other nodes", link.RemoveOverlayRoutes}}, links...)
	}
	if len(link.OverlayRules()) > 0 {
		links = append(links, Action{"delete the routing rules for the pod network", link.RemoveOverlayRules})
	}
	filters, err := e.Firewall.StrayLocalnets()
	if err != nil {
		return nil, err
	}
	for _, filter := range filters {
		// The filter goes before the rules, which protect the link too.
		plan = append(plan, Action{"remove the localnet filter of " + filter.Link, func() error {
			return firewall.EraseLocalnet(filter)
		}})
	}
	if link.Steers() {
		links = append(links, Action{fmt.Sprintf("delete the routing table %d and its rules", link.SteeringTable), link.RemoveSteering})
	}
	shared, err := e.planShared()
	plan = slices.Concat(plan, rules, links, shared)
	// Removing anything else takes a lock, and so makes a ledger.
	if len(e.Ledger.Files()) > 0 || len(rules) > 0 {
		plan = append(plan, Action{fmt.Sprintf("remove the ledger in %s and %s", e.Ledger.StateDir, e.Ledger.RunDir), e.Ledger.Destroy})
	}
	return plan, err
}

// erase removes an attachment by force, together with the masquerade chain that a handover gave it.
func (e *Engine) erase(record *ledger.Record) error {
	if _, err := e.reap(record, reapOptions{asked: true, forced: true}); err != nil || len(migrate.Masqueraded(record)) == 0 {
		return err
	}
	chains, err := migrate.Find(e.Firewall, migrate.Query{Kinds: []migrate.Kind{migrate.Masquerade}, Key: &record.Key})
	// A later container of the same ID has its own address in the chain.
	chains = slices.DeleteFunc(chains, func(chain migrate.Leftover) bool {
		return slices.ContainsFunc(chain.Addresses, func(addr netip.Addr) bool { return !record.Has(addr) })
	})
	return errors.Join(err, e.removeUnrecorded(&reclaim.Attachment{Leftovers: chains}))
}

func (e *Engine) planRules() ([]Action, error) {
	audit, err := e.Firewall.Audit(nil)
	var backends []string
	for _, entries := range audit.Others {
		for _, entry := range entries {
			backends = append(backends, entry.Backend)
		}
	}
	var plan []Action
	if slices.Sort(backends); len(backends) > 0 {
		plan = append(plan, Action{"remove Cleat's rules from " + strings.Join(slices.Compact(backends), ", "), e.Firewall.Erase})
	}
	if err != nil {
		return nil, err
	}
	view, err := e.Firewall.View()
	if err == nil && view.HasIdleAdminChain() {
		plan = append(plan, Action{"remove the empty chain CNI-ADMIN", e.Firewall.RemoveIdleAdminChains})
	}
	if err == nil && view.NFT.Tables[nft.Spoof] != nil {
		plan = append(plan, Action{"remove the checks of containers' MAC addresses", removeSpoofChecks})
	}
	return plan, err
}

// planLinks lists the steps that delete Cleat's links. planned names those that go with their attachment.
func planLinks(planned map[string]bool) (plan []Action, err error) {
	links, err := link.ListOwned()
	for _, owned := range links {
		if len(owned.ForeignPorts) > 0 {
			plan = append(plan, Action{Text: fmt.Sprintf("keep %s %s, which %s still use",
				owned.Kind, owned.Name, strings.Join(owned.ForeignPorts, ", "))})
		} else if !planned[owned.Name] {
			plan = append(plan, Action{fmt.Sprintf("delete %s %s", owned.Kind, owned.Name), owned.Remove})
		}
	}
	return plan, err
}

func (e *Engine) planShared() (plan []Action, err error) {
	all, err := e.Ledger.AllShared()
	for _, made := range all {
		if action, needed := e.planOne(made); needed {
			plan = append(plan, action)
		}
	}
	slices.SortFunc(plan, func(a, b Action) int { return strings.Compare(b.Text, a.Text) })
	// Settings are put back after the gateways have gone, since deleting one takes the other addresses of its subnet
	// along.
	restorations, restorationErr := link.PlanRestoration(e.Ledger)
	for _, restoration := range restorations {
		plan = append(plan, Action(restoration))
	}
	return plan, errors.Join(err, restorationErr)
}

func (e *Engine) planOne(made ledger.Shared) (_ Action, needed bool) {
	switch {
	case made.Sysctl != "":
		value, _ := made.Sysctl.Get()
		name := strings.ReplaceAll(string(made.Sysctl), "/", ".")
		return Action{Text: fmt.Sprintf("keep %s=1, which Cleat set and others may rely on by now; to undo it, run: sysctl %[1]s=0",
			name)}, value == "1"
	case made.File != "":
		info, err := os.Lstat(made.File)
		return Action{"remove " + made.File, func() error { return os.Remove(made.File) }}, err == nil && !info.IsDir()
	case made.Store != "":
		_, err := os.Stat(made.Store)
		return Action{"remove " + made.Store + " unless others hold leases there", func() error {
			return ipam.RemoveEmpty(made.Store)
		}}, err == nil
	case link.GatewayInUse(made.Bridge, made.Gateway, e.Ledger):
		return Action{Text: fmt.Sprintf("keep %s on bridge %s, whose other ports may use it", made.Gateway, made.Bridge)}, link.HasAddress(made.Bridge, made.Gateway)
	}
	remove := func() error { return link.RemoveAddress(made.Bridge, made.Gateway) }
	return Action{fmt.Sprintf("remove %s from bridge %s", made.Gateway, made.Bridge), remove}, link.HasAddress(made.Bridge, made.Gateway)
}
