package firewalld

import (
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"regexp"
	"slices"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/host/firewall/model"
	"github.com/cleatnet/cleat/internal/ledger"
)

// A source can have no comment, and `firewall-cmd --runtime-to-permanent` saves containers' with the administrator's. So each
// has a rich rule beside it that names its owner, and that is saved with it. A permanent source without one is the
// administrator's.

// source is a container's address in a zone of the runtime configuration.
type source struct {
	zone    string
	address netip.Prefix
	owner   ledger.Tag
	// fault is the label's value.
	fault string
}

func (s source) Label() model.Label {
	return model.Label{Key: s.String(), Value: s.fault, Owner: s.owner}
}

func (s source) String() string { return fmt.Sprintf("source %s in zone %s", s.address, s.zone) }

// savedSource is the copy of one in the permanent configuration. Cleat never renders one, so any that is found is removed.
type savedSource struct{ source }

func (s savedSource) Label() model.Label { return model.Label{Key: s.String(), Owner: s.owner} }

func (s savedSource) String() string { return "permanent " + s.source.String() }

// ownerRule is spelt as firewalld spells it. It has no verdict, and no packet for the host matches it.
// Old releases need the port, and iptables allows a prefix of 29 characters.
func (s source) ownerRule() string {
	return fmt.Sprintf(`rule family=%q source address=%q destination address=%[2]q port port="9" protocol="tcp" log prefix="cleat:%s"`,
		familyName(s.address.Addr()), s.address, s.owner)
}

var ownerRule = regexp.MustCompile(`^rule family="ipv[46]" source address="([^"]+)" .* log prefix="cleat:([0-9a-f]+)"$`)

// tagged returns the sources that the zone has an ownerRule for.
func (z *zone) tagged() (all []source) {
	for _, rule := range z.Rules {
		if match := ownerRule.FindStringSubmatch(rule); match != nil {
			address, err := netip.ParsePrefix(match[1])
			if owner, ok := ledger.ParseTag(match[2]); ok && err == nil {
				all = append(all, source{zone: z.name, address: address, owner: owner})
			}
		}
	}
	return all
}

// untagged returns the set of its other sources.
func (z *zone) untagged() map[string]bool {
	others := map[string]bool{}
	for _, text := range z.Sources {
		others[text] = true
	}
	for _, s := range z.tagged() {
		delete(others, s.address.String())
	}
	return others
}

// Render implements model.Backend.
func (b *Backend) Render(rules model.Rules) (items []model.Item) {
	if forward := rules.Forward; forward != nil && forward.Zone != "" && b.Blocks {
		for _, address := range forward.Addresses {
			items = append(items, source{zone: forward.Zone, address: kernel.SingleIP(address.Addr()), owner: rules.Owner})
		}
	}
	return items
}

// Read implements model.Backend.
func (b *Backend) Read() (items []model.Item, err error) {
	zones, err := b.zonesWithSources()
	if err != nil {
		return nil, err
	}
	for _, z := range zones {
		tagged, untagged := z.tagged(), b.claimed(z)
		// A saved source outlives its container only by coming back here.
		if len(tagged)+len(untagged) == 0 {
			continue
		}
		saved, err := b.permanentZone(z.name)
		if err != nil {
			return nil, err
		}
		for _, s := range tagged {
			if !slices.Contains(z.Sources, s.address.String()) {
				s.fault = "missing"
			}
			items = append(items, s)
		}
		administrators := saved.untagged()
		for _, s := range untagged {
			if !administrators[s.address.String()] {
				s.fault = model.Untidy // Its ownerRule is missing, and is written again.
			}
			items = append(items, s)
		}
		for _, s := range saved.tagged() {
			items = append(items, savedSource{s})
		}
	}
	return items, nil
}

// zonesWithSources includes the zone trusted in any case, where a killed call may have left an ownerRule alone.
func (b *Backend) zonesWithSources() (zones []*zone, err error) {
	if !b.Blocks {
		return nil, nil
	}
	active := map[string]map[string][]string{}
	if err := b.ask(object, "zone.getActiveZones", &active); err != nil {
		return nil, err
	}
	names := slices.DeleteFunc(slices.Sorted(maps.Keys(active)), func(name string) bool { return len(active[name]["sources"]) == 0 })
	for _, name := range union(names, []string{model.DefaultZone}) {
		z := &zone{bus: b, name: name, settings: settings{Sources: active[name]["sources"]}}
		if err := b.ask(object, "zone.getRichRules", &z.Rules, name); err != nil {
			return nil, err
		}
		zones = append(zones, z)
	}
	return zones, nil
}

// claimed returns the sources that have no ownerRule, and that Owner knows.
func (b *Backend) claimed(z *zone) (all []source) {
	for text := range z.untagged() {
		if address, err := netip.ParsePrefix(text); err == nil && address.IsSingleIP() {
			if owner := b.Owner(address.Addr()); owner != "" {
				all = append(all, source{zone: z.name, address: address, owner: owner})
			}
		}
	}
	return all
}

// Foreign returns the sources that Owner knows and that are not Cleat's, such as the reference plugin's. Write can remove them.
func (b *Backend) Foreign() (items []model.Item, err error) {
	zones, err := b.zonesWithSources()
	for _, z := range zones {
		for _, s := range b.claimed(z) {
			items = append(items, foreignSource{s})
		}
	}
	return items, err
}

type foreignSource struct{ source }

// Write implements model.Backend. A source is never there without its ownerRule.
func (b *Backend) Write(change model.Change) (err error) {
	leaving, joining := model.Only[source](change.Remove), model.Only[source](change.Add)
	// Saved copies go first, since only the runtime configuration leads to them.
	administrators, err := b.unsave(slices.Concat(leaving, joining), model.Only[savedSource](change.Remove))
	if err != nil {
		return err
	}
	nextZone := map[netip.Prefix]string{}
	for _, s := range joining {
		nextZone[s.address] = s.zone
	}
	for _, s := range model.Only[foreignSource](change.Remove) {
		err = errors.Join(err, b.removeSource(s.source))
	}
	for _, s := range leaving {
		// An address can be in one zone only, so even the administrator's must make way.
		if next, stays := nextZone[s.address]; next != s.zone && (stays || !administrators[s.zone][s.address.String()]) {
			if failure := b.removeSource(s); failure != nil {
				err = errors.Join(err, failure)
				continue
			}
		}
		if s.fault != model.Untidy {
			err = errors.Join(err, b.apply(s, "removeRichRule", []any{s.ownerRule()}, "NOT_ENABLED", "COMMAND_FAILED"))
		}
	}
	for _, s := range joining {
		var failure error
		if !administrators[s.zone][s.address.String()] {
			failure = b.apply(s, "addRichRule", []any{s.ownerRule(), noTimeout}, "ALREADY_ENABLED")
		}
		if failure == nil {
			failure = b.apply(s, "addSource", []any{s.address.String()}, "ZONE_ALREADY_SET")
		}
		err = errors.Join(err, failure)
	}
	return err
}

// unsave takes Cleat's sources out of the permanent configuration of their zones. It returns those that remain, by zone.
func (b *Backend) unsave(sources []source, copies []savedSource) (map[string]map[string]bool, error) {
	for _, s := range copies {
		sources = append(sources, s.source)
	}
	remaining := map[string]map[string]bool{}
	for _, s := range sources {
		if remaining[s.zone] != nil {
			continue
		}
		saved, err := b.permanentZone(s.zone)
		if err != nil {
			return nil, err
		}
		others := saved.untagged()
		remaining[s.zone] = others
		if err := saved.setSources(slices.DeleteFunc(slices.Clone(saved.Sources),
			func(text string) bool { return !others[text] })); err != nil {
			return nil, err
		} else if err := saved.setRules(slices.DeleteFunc(slices.Clone(saved.Rules), ownerRule.MatchString)); err != nil {
			return nil, err
		}
	}
	return remaining, nil
}

func (b *Backend) removeSource(s source) error {
	// firewalld cannot find its own rules once nft has loaded a saved ruleset over them. The reload that it then needs drops
	// the source.
	return b.apply(s, "removeSource", []any{s.address.String()}, "UNKNOWN_SOURCE", "COMMAND_FAILED")
}

// apply calls a method on a source's zone. harmless are the codes that are no failure.
func (b *Backend) apply(s source, method string, args []any, harmless ...string) error {
	switch err := b.ask(object, "zone."+method, nil, append([]any{s.zone}, args...)...); {
	case err == nil, says(err, harmless...):
		return nil
	case says(err, "INVALID_ZONE"):
		return cni.InvalidConfig.Errorf("firewalldZone: firewalld has no zone %.80q; make it, or name another", s.zone)
	default:
		return fmt.Errorf("%s: %w", s, err)
	}
}
