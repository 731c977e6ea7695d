package firewalld

import (
	"cmp"
	"errors"
	"io/fs"
	"net/netip"
	"os"
	"path/filepath"
	"slices"

	"github.com/godbus/dbus/v5"

	"github.com/cleatnet/cleat/internal/firewall/model"
	"github.com/cleatnet/cleat/internal/kernel"
)

// The pod network has a zone of its own. It is in the permanent configuration too, so it outlasts a reload with no agent.
const (
	// Zone is its name.
	Zone = "cleat"
	// policy lets the nodes of a segment into it.
	policy = "cleat-nodes"
	// mostSources is how many ranges are listed in the zone. Each packet passes those, so more go in IP sets.
	mostSources = 16
	// DefaultDir has the permanent configuration.
	DefaultDir = "/etc/firewalld"
)

func setName(family kernel.Family) string { return "cleat-pods" + kernel.Pick(family, "4", "6") }

// ErrNoPolicies means that the pod network had to go in the zone trusted.
var ErrNoPolicies = errors.New("firewalld is older than 0.9, so pods are in its zone trusted, and can reach every service of this host; upgrade it")

// permanent is an object of the permanent configuration.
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
	err := b.ask(configObject, "config.get"+p.kind+"ByName", &path, p.name)
	return path, unlessAbsent(err)
}

func (b *Backend) findOrAdd(p permanent, method string, content any) (dbus.ObjectPath, error) {
	path, err := b.find(p)
	if err == nil && path == "" {
		err = b.ask(configObject, method, &path, p.name, content)
	}
	return path, err
}

// sources are the pod network as the zone has it.
type sources struct {
	listed []string
	// entries are those of the IP sets. It is nil where firewalld can have none.
	entries map[kernel.Family][]string
}

// Keep brings the zone in line. It compares the IP sets, which can be large, only if thorough. It calls reload if firewalld has not loaded the zone yet.
func (b *Backend) Keep(pods Pods, thorough bool, reload func() error) error {
	var policies []string
	if err := b.ask(object, "policy.getPolicies", &policies); isUnknownMethod(err) {
		return cmp.Or(b.trust(pods.Networks, pods.Former), ErrNoPolicies)
	} else if err != nil {
		return err
	}
	var hostZone string
	err := b.ask(object, "zone.getZoneOfInterface", &hostZone, pods.Uplink)
	if err == nil && hostZone == "" {
		err = b.ask(object, "getDefaultZone", &hostZone)
	}
	if err != nil {
		return err
	}
	want, err := b.plan(pods.Networks)
	if err != nil {
		return err
	} else if err := b.keepPermanent(pods, hostZone, want, thorough); err != nil {
		return err
	}
	// A range can be in one zone only, so it must leave trusted before this one is loaded.
	trusted, err := b.trusted(slices.Concat(pods.Networks, pods.Former))
	if err == nil && len(trusted) > 0 {
		err = b.trust(nil, trusted)
	}
	if err == nil && !slices.Contains(policies, policy) {
		err = reload()
	}
	if err != nil {
		return errors.Join(err, b.trust(trusted, nil)) // Running pods must not be cut off.
	}
	host, err := b.runtimeZone(hostZone).read()
	if err != nil {
		return err
	}
	return errors.Join(b.runtimeZone(Zone).setList(zoneRules, pods.inputRules(host)), b.keepSources(want, thorough),
		b.runtimePolicy(policy).setList(policyRules, pods.segmentRules()))
}

// plan leaves out the ranges that the administrator has put in another zone, or has trusted.
func (b *Backend) plan(networks []netip.Prefix) (want sources, _ error) {
	var zones []string
	var types dbus.Variant
	if err := errors.Join(b.ask(configObject, "config.getZoneNames", &zones), b.property(object, service, "IPSetTypes", &types)); err != nil {
		return want, err
	}
	networks = slices.Clone(networks)
	for _, name := range slices.DeleteFunc(zones, func(name string) bool { return name == Zone }) {
		theirs, err := b.permanentSources(name)
		if err != nil {
			return want, err
		}
		networks = slices.DeleteFunc(networks, func(network netip.Prefix) bool {
			return slices.Contains(theirs, network) || name == model.DefaultZone && kernel.Covers(theirs, network)
		})
	}
	if kinds, _ := types.Value().([]string); slices.Contains(kinds, "hash:net") {
		want.entries = map[kernel.Family][]string{}
	}
	for _, family := range kernel.Families {
		ranges := texts(kernel.OfFamily(networks, family))
		if want.entries != nil && len(ranges) > mostSources {
			want.entries[family], ranges = ranges, []string{"ipset:" + setName(family)}
		} else if want.entries != nil {
			want.entries[family] = nil
		}
		want.listed = append(want.listed, ranges...)
	}
	return want, nil
}

func texts(prefixes []netip.Prefix) (all []string) {
	for _, prefix := range prefixes {
		all = append(all, prefix.String())
	}
	return all
}

func (b *Backend) permanentSources(zone string) (all []netip.Prefix, _ error) {
	var listed []string
	path, err := b.find(permanent{kind: "Zone", name: zone})
	if path != "" {
		err = b.ask(path, "config.zone.getSources", &listed)
	}
	for _, text := range listed {
		if prefix, err := netip.ParsePrefix(text); err == nil {
			all = append(all, prefix.Masked())
		}
	}
	return all, err
}

func (b *Backend) keepPermanent(pods Pods, hostZone string, want sources, thorough bool) error {
	for family, entries := range want.entries {
		path, err := b.findOrAdd(ownSet(family), "config.addIPSet", struct {
			Version, Short, Description, Type string
			Options                           map[string]string
			Entries                           []string
		}{Type: "hash:net", Options: map[string]string{"family": kernel.Pick(family, "inet", "inet6")}, Entries: entries})
		var have []string
		if err == nil && thorough {
			err = b.ask(path, "config.ipset.getEntries", &have)
		}
		if err == nil && thorough && !slices.Equal(have, entries) {
			err = b.ask(path, "config.ipset.setEntries", nil, entries)
		}
		if err != nil {
			return err
		}
	}
	host := settings{}
	path, err := b.find(permanent{kind: "Zone", name: hostZone})
	if path != "" {
		host, err = b.permanentZone(path).read()
	}
	if err != nil {
		return err
	}
	// These can name a service or an IP set, and firewalld would refuse its whole configuration once that is deleted.
	delete(host, "services")
	delete(host, zoneRules)
	about := dbus.MakeVariant("Kept by cleatd, which undoes any change.")
	if path, err = b.findOrAdd(ownZone, "config.addZone2", settings{"target": dbus.MakeVariant(accept), "description": about}); err != nil {
		return err
	} else if err := b.permanentZone(path).setList(zoneRules, pods.inputRules(host)); err != nil {
		return err
	} else if err := b.permanentZone(path).setList(zoneSources, want.listed); err != nil {
		return err
	}
	path, err = b.findOrAdd(ownPolicy, "config.addPolicy", settings{
		"ingress_zones": dbus.MakeVariant([]string{"ANY"}), "egress_zones": dbus.MakeVariant([]string{Zone}), "description": about,
	})
	if err != nil {
		return err
	}
	return b.permanentPolicy(path).setList(policyRules, pods.segmentRules())
}

// keepSources lists a range in the zone while it enters a set. Entries cannot overlap, so those that it replaces must go first.
func (b *Backend) keepSources(want sources, thorough bool) error {
	var entering []string
	var writes []func() error
	for family, entries := range want.entries {
		var have []string
		name := setName(family)
		if !thorough {
			break
		} else if err := b.ask(object, "ipset.getEntries", &have, name); err != nil {
			return err
		}
		add, remove := kernel.Difference(have, entries)
		if len(add)+len(remove) > 2*mostSources {
			writes = append(writes, func() error { return b.ask(object, "ipset.setEntries", nil, name, entries) })
			continue
		} else if len(remove) > 0 {
			entering = append(entering, add...)
		}
		for i, entry := range slices.Concat(remove, add) {
			method := map[bool]string{true: "ipset.removeEntry", false: "ipset.addEntry"}[i < len(remove)]
			writes = append(writes, func() error { return b.ask(object, method, nil, name, entry) })
		}
	}
	return b.runtimeZone(Zone).setListAround(zoneSources, want.listed, entering, func() (err error) {
		for _, write := range writes {
			err = errors.Join(err, write())
		}
		return err
	})
}

// trust makes want the only ones of own that are in the zone trusted. Those of its permanent configuration are the administrator's.
func (b *Backend) trust(want, own []netip.Prefix) error {
	have, err := b.trusted(slices.Concat(want, own))
	add, remove := kernel.Difference(have, want)
	for i, network := range slices.Concat(add, remove) {
		method := map[bool]string{true: "zone.addSource", false: "zone.removeSource"}[i < len(add)]
		if failure := b.ask(object, method, nil, model.DefaultZone, network.String()); !says(failure, "ZONE_ALREADY_SET", "ZONE_CONFLICT") {
			err = errors.Join(err, failure)
		}
	}
	return err
}

func (b *Backend) trusted(own []netip.Prefix) (found []netip.Prefix, _ error) {
	var listed []string
	theirs, err := b.permanentSources(model.DefaultZone)
	err = errors.Join(err, b.ask(object, "zone.getSources", &listed, model.DefaultZone))
	for _, text := range listed {
		if prefix, parseErr := netip.ParsePrefix(text); parseErr == nil && err == nil && slices.Contains(own, prefix) && !slices.Contains(theirs, prefix) {
			found = append(found, prefix)
		}
	}
	return found, err
}

// Holdings names what firewalld has for the pod network. If it is not running, that is the files in DefaultDir.
func (b *Backend) Holdings(networks []netip.Prefix) (names []string, _ error) {
	if !b.Blocks {
		return ownFiles(DefaultDir), nil
	}
	found, err := b.trusted(networks)
	for _, network := range found {
		names = append(names, source{zone: model.DefaultZone, address: network}.String())
	}
	for _, own := range allOwn {
		if path, _ := b.find(own); path != "" {
			names = append(names, own.part+" "+own.name)
		}
	}
	return names, err
}

// ownFiles includes the copies that firewalld keeps of what it changes.
func ownFiles(dir string) (paths []string) {
	for _, own := range allOwn {
		found, _ := filepath.Glob(filepath.Join(dir, own.dir, own.name+".xml*"))
		paths = append(paths, found...)
	}
	return paths
}

// Erase removes those. It spares the host a reload, so the empty zone is listed until the next.
func (b *Backend) Erase(networks []netip.Prefix) (err error) {
	dir := DefaultDir
	if b.Blocks {
		err = errors.Join(b.trust(nil, networks), unlessAbsent(b.runtimeZone(Zone).setList(zoneSources, nil)),
			unlessAbsent(b.runtimeZone(Zone).setList(zoneRules, nil)), unlessAbsent(b.runtimePolicy(policy).setList(policyRules, nil)))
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
