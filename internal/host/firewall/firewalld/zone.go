package firewalld

import (
	"errors"
	"io/fs"
	"net/netip"
	"os"
	"path/filepath"
	"slices"

	"github.com/godbus/dbus/v5"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/host/firewall/model"
)

// The pod network has a zone of its own. It is in the permanent configuration too, so it outlasts a reload with no agent.
const (
	// Zone is its name.
	Zone = "cleat"
	// policy lets the nodes of a segment into it.
	policy = "cleat-nodes"
	// mostSources is how many ranges of a family are listed in a zone. Some releases write rules for each pair of them.
	mostSources = 16
	// DefaultDir has the permanent configuration.
	DefaultDir = "/etc/firewalld"
)

func setName(family kernel.Family) string { return "cleat-pods" + kernel.Pick(family, "4", "6") }

// permanent identifies an object of the permanent configuration.
type permanent struct {
	// kind is as in the methods' names, and dir is that of its file.
	kind, part, dir, name string
}

var (
	ownZone   = permanent{"Zone", "zone", "zones", Zone}
	ownPolicy = permanent{"Policy", "policy", "policies", policy}
	// allOwn is in the order of removal.
	allOwn = []permanent{ownPolicy, ownZone, ownSet(kernel.IPv4), ownSet(kernel.IPv6)}
)

func ownSet(family kernel.Family) permanent {
	return permanent{"IPSet", "ipset", "ipsets", setName(family)}
}

// find returns "" if there is no such object.
func (b *Backend) find(p permanent) (path dbus.ObjectPath, _ error) {
	listed, err := b.lists(configObject, "config.get"+p.kind+"Names", p.name)
	if listed {
		err = b.ask(configObject, "config.get"+p.kind+"ByName", &path, p.name)
	}
	return path, unlessAbsent(err)
}

func (b *Backend) findOrAdd(p permanent, method string, content any) (dbus.ObjectPath, error) {
	path, err := b.find(p)
	if err == nil && path == "" {
		err = b.ask(configObject, method, &path, p.name, content)
	}
	return path, err
}

// zones are the zones that concern the pod network. own is nil until firewalld has loaded it.
type zones struct {
	own, trusted, savedTrusted *zone
}

func (b *Backend) hasLoadedZone() (bool, error) { return b.lists(object, "zone.getZones", Zone) }

func (b *Backend) readZones() (z zones, err error) {
	loaded, err := b.hasLoadedZone()
	if loaded {
		z.own, err = b.runtimeZone(Zone)
	}
	if err == nil {
		z.trusted, err = b.runtimeZone(model.DefaultZone)
	}
	if err == nil {
		z.savedTrusted, err = b.permanentZone(model.DefaultZone)
	}
	return z, err
}

// unmarked returns those of networks that are Cleat's if they are in the zone trusted. A source in that zone's permanent
// configuration belongs to the administrator.
func (z zones) unmarked(networks []netip.Prefix) []string {
	own, _ := kernel.Difference(z.savedTrusted.theirs(nil), texts(networks))
	return own
}

// AwaitsReload reports whether firewalld is running, and has yet to load the zone.
func (b *Backend) AwaitsReload() bool {
	if !b.Running() {
		return false
	}
	loaded, err := b.hasLoadedZone()
	return err == nil && !loaded
}

// sources are the pod network as the zone has it.
type sources struct {
	listed []netip.Prefix
	// entries are those of the IP sets. It is nil where firewalld can have none.
	entries map[kernel.Family][]string
}

func (s sources) texts() []string {
	all := texts(s.listed)
	for _, family := range kernel.Families {
		if len(s.entries[family]) > 0 {
			all = append(all, "ipset:"+setName(family))
		}
	}
	return all
}

// Keep brings firewalld in line. Only if thorough does it compare the permanent configuration and the IP sets. warning
// reports a failure that does not stop pods' traffic from being forwarded.
func (b *Backend) Keep(pods Pods, thorough bool) (warning, _ error) {
	z, err := b.readZones()
	if err != nil {
		return nil, err
	}
	host, networks, err := b.assignZones(pods, z.savedTrusted.theirs(nil))
	if err != nil {
		return nil, err
	}
	want, err := b.plan(networks)
	if err != nil {
		return nil, err
	}
	var trusted []netip.Prefix
	if z.own == nil {
		for _, family := range kernel.Families {
			trusted = append(trusted, kernel.Coarsen(kernel.OfFamily(networks, family), mostSources)...)
		}
	}
	// A range can be in one zone only, so it leaves trusted first.
	warning, err = z.trusted.trust(texts(trusted), pods.trustedRules(host.settings, trusted),
		z.unmarked(slices.Concat(pods.Networks, pods.Former)))
	if z.own != nil {
		warning = errors.Join(warning, z.own.setRules(pods.inputRules(host.settings)))
		err = errors.Join(err, b.keepSources(z.own, want, thorough), b.setRuntimePolicy(pods.segmentRules()))
	} else {
		// `firewall-cmd --runtime-to-permanent` would fail if two zones had the same source.
		want.listed = halves(want.listed)
	}
	if thorough {
		warning = errors.Join(warning, b.keepPermanent(pods, host.name, z.savedTrusted, want))
	}
	return warning, err
}

func halves(ranges []netip.Prefix) (all []netip.Prefix) {
	for _, whole := range ranges {
		bits := min(whole.Bits()+1, whole.Addr().BitLen())
		all = append(all, netip.PrefixFrom(whole.Addr(), bits), netip.PrefixFrom(kernel.LastOf(whole), bits).Masked())
	}
	return slices.Compact(all)
}

// assignZones returns the uplink's zone, and the ranges that the administrator has neither trusted nor put in another zone.
func (b *Backend) assignZones(pods Pods, trusted []string) (host *zone, networks []netip.Prefix, _ error) {
	var hostZone string
	var active map[string]map[string][]string
	if err := errors.Join(b.ask(object, "getDefaultZone", &hostZone), b.ask(object, "zone.getActiveZones", &active)); err != nil {
		return nil, nil, err
	}
	for name, members := range active {
		if slices.Contains(members["interfaces"], pods.Uplink) {
			hostZone = name
		}
	}
	host, err := b.runtimeZone(hostZone)
	return host, pods.unassigned(active, trusted), err
}

// unassigned takes the members of the active zones, and the permanent sources of the zone trusted.
func (p Pods) unassigned(active map[string]map[string][]string, trusted []string) []netip.Prefix {
	var assigned []string
	wider := prefixes(trusted)
	for name, members := range active {
		if name != Zone && name != model.DefaultZone {
			assigned = append(assigned, members["sources"]...)
		}
		// A source outranks a link, so Cleat's zone would take those pods out of the one that they had under Calico.
		if name != Zone && slices.Contains(members["interfaces"], "cali+") {
			wider = append(wider, p.OfCalico...)
		}
	}
	exact := prefixes(assigned)
	return slices.DeleteFunc(slices.Clone(p.Networks), func(network netip.Prefix) bool {
		return slices.Contains(exact, network) || kernel.Covers(wider, network)
	})
}

func (b *Backend) plan(networks []netip.Prefix) (want sources, _ error) {
	var types dbus.Variant
	err := b.property(object, service, "IPSetTypes", &types)
	if kinds, _ := types.Value().([]string); !slices.Contains(kinds, "hash:net") {
		return sources{listed: networks}, err
	}
	want.entries = map[kernel.Family][]string{}
	for _, family := range kernel.Families {
		if ranges := kernel.OfFamily(networks, family); len(ranges) > mostSources {
			want.entries[family] = texts(ranges)
		} else {
			want.entries[family], want.listed = nil, append(want.listed, ranges...)
		}
	}
	return want, nil
}

func texts(prefixes []netip.Prefix) (all []string) {
	for _, prefix := range prefixes {
		all = append(all, prefix.String())
	}
	return all
}

func prefixes(sources []string) (all []netip.Prefix) {
	for _, text := range sources {
		if prefix, err := netip.ParsePrefix(text); err == nil {
			all = append(all, prefix.Masked())
		}
	}
	return all
}

func (b *Backend) keepPermanent(pods Pods, hostZone string, trusted *zone, want sources) error {
	// `firewall-cmd --runtime-to-permanent` saves what is only meant to last until the next reload.
	if err := errors.Join(trusted.trust(nil, nil, nil)); err != nil {
		return err
	}
	for family, entries := range want.entries {
		path, err := b.findOrAdd(ownSet(family), "config.addIPSet", struct {
			Version, Short, Description, Type string
			Options                           map[string]string
			Entries                           []string
		}{Type: "hash:net", Options: map[string]string{"family": kernel.Pick(family, "inet", "inet6")}, Entries: entries})
		var have []string
		if err == nil {
			err = b.ask(path, "config.ipset.getEntries", &have)
		}
		if err == nil && !slices.Equal(have, entries) {
			err = b.ask(path, "config.ipset.setEntries", nil, entries)
		}
		if err != nil {
			return err
		}
	}
	host, err := b.permanentZone(hostZone)
	if err != nil {
		return err
	}
	// These can name a service or an IP set, and firewalld would refuse its whole configuration once that is deleted.
	host.Services, host.Rules = nil, nil
	const about = "Kept by cleatd."
	rules := union(nil, pods.inputRules(host.settings))
	if _, err := b.findOrAdd(ownZone, "config.addZone",
		settings{Description: about, Target: accept, Rules: rules, Sources: want.texts()}); err != nil {
		return err
	}
	own, err := b.permanentZone(Zone)
	if err != nil {
		return err
	} else if err := errors.Join(own.setRules(rules), own.setSources(want.texts())); err != nil {
		return err
	}
	path, err := b.findOrAdd(ownPolicy, "config.addPolicy", policySettings{
		"ingress_zones": dbus.MakeVariant([]string{"ANY"}), "egress_zones": dbus.MakeVariant([]string{Zone}),
		"description": dbus.MakeVariant(about),
	})
	if err != nil {
		return unlessAbsent(err) // Before 0.9 there are no policies, and the zone lets all in.
	}
	return b.setPolicyRules(pods.segmentRules(), path, "config.policy.getSettings", "config.policy.update")
}

func (b *Backend) setRuntimePolicy(rules []string) error {
	if loaded, err := b.lists(object, "policy.getPolicies", policy); !loaded {
		return err
	}
	return unlessAbsent(b.setPolicyRules(rules, object, "policy.getPolicySettings", "policy.setPolicySettings", policy))
}

// runtimeEntries returns none for an IP set that firewalld has not loaded.
func (b *Backend) runtimeEntries(name string) (entries []string, _ error) {
	loaded, err := b.lists(object, "ipset.getIPSets", name)
	if loaded {
		err = b.ask(object, "ipset.getEntries", &entries, name)
	}
	return entries, unlessAbsent(err)
}

// keepSources lists a range in the zone while it enters a set. Entries cannot overlap, so those that it replaces must go first.
func (b *Backend) keepSources(own *zone, want sources, thorough bool) (err error) {
	for family, entries := range want.entries {
		if !thorough {
			break
		}
		name := setName(family)
		have, readErr := b.runtimeEntries(name)
		if readErr != nil {
			return readErr
		}
		add, remove := kernel.Difference(have, entries)
		if len(remove) > 0 {
			err = errors.Join(err, own.setSources(union(union(own.Sources, want.texts()), add[:min(len(add), mostSources)])))
		}
		if len(add)+len(remove) > 2*mostSources {
			err = errors.Join(err, b.ask(object, "ipset.setEntries", nil, name, entries))
			continue
		}
		for i, entry := range slices.Concat(remove, add) {
			method := map[bool]string{true: "ipset.removeEntry", false: "ipset.addEntry"}[i < len(remove)]
			err = errors.Join(err, b.ask(object, method, nil, name, entry))
		}
	}
	return errors.Join(err, own.setSources(want.texts()))
}

// Objects names what firewalld has for the pod network. If it is not running, that is the files in DefaultDir.
func (b *Backend) Objects(networks []netip.Prefix) (names []string, _ error) {
	if !b.Blocks {
		return ownFiles(DefaultDir), nil
	}
	z, err := b.readZones()
	if err != nil {
		return nil, err
	}
	found, _ := kernel.Difference(z.trusted.theirs(z.unmarked(networks)), z.trusted.Sources)
	for _, network := range prefixes(found) {
		names = append(names, source{zone: model.DefaultZone, address: network}.String())
	}
	for _, own := range allOwn {
		if path, _ := b.find(own); path != "" {
			names = append(names, own.part+" "+own.name)
		}
	}
	return names, nil
}

// ownFiles includes the copies that firewalld keeps of what it changes.
func ownFiles(dir string) (paths []string) {
	for _, own := range allOwn {
		found, _ := filepath.Glob(filepath.Join(dir, own.dir, own.name+".xml*"))
		paths = append(paths, found...)
	}
	return paths
}

// Erase removes what Objects names. It does not reload firewalld, so the empty zone is listed until the next.
func (b *Backend) Erase(networks []netip.Prefix) (err error) {
	dir := DefaultDir
	if b.Blocks {
		var z zones
		if z, err = b.readZones(); err != nil {
			return err
		}
		err = errors.Join(errors.Join(z.trusted.trust(nil, nil, z.unmarked(networks))),
			errors.Join(z.savedTrusted.trust(nil, nil, nil)))
		if z.own != nil {
			err = errors.Join(err, z.own.setSources(nil), z.own.setRules(nil), b.setRuntimePolicy(nil))
		}
		for _, own := range allOwn {
			if path, _ := b.find(own); path != "" {
				var at dbus.Variant
				_ = b.property(path, service+".config."+own.part, "path", &at) // Then it is the usual one.
				if text, known := at.Value().(string); known {
					dir = filepath.Dir(text)
				}
				err = errors.Join(err, b.ask(path, "config."+own.part+".remove", nil))
			}
		}
	}
	for _, path := range ownFiles(dir) {
		if removeErr := os.Remove(path); !errors.Is(removeErr, fs.ErrNotExist) {
			err = errors.Join(err, removeErr)
		}
	}
	return err
}
