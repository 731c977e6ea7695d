package ocicni

import (
	"cmp"
	"context"
	"math"
	"slices"
	"strconv"
	"strings"

	"github.com/containernetworking/cni/pkg/types"
	types100 "github.com/containernetworking/cni/pkg/types/100"
	"github.com/containernetworking/cni/pkg/types/create"

	"github.com/cleatnet/cleat/internal/cni/conflist"
	"github.com/cleatnet/cleat/internal/cni/resultcache"
)

// entry is one attachment in libcni's cache.
type entry struct {
	// Kind is empty if the file gave only its name, and perhaps a result.
	resultcache.Entry
	// Origin is this library's addition, which libcni ignores.
	Origin *origin `json:"cleat,omitempty"`

	// file is the entry's name in the cache.
	file string
}

type origin struct {
	// ConfDir distinguishes this runtime's entries from those of another runtime that shares the cache.
	ConfDir   string   `json:"confDir"`
	Namespace identity `json:"namespace"`
	// Position is the attachment's place among the results of its set-up.
	Position int `json:"position,omitempty"`
}

func decodeEntry(file string, data []byte) *entry {
	e := &entry{file: file}
	if resultcache.Decode(data, e) != nil {
		return &entry{file: file}
	} else if e.Kind != resultcache.Kind || e.ContainerID == "" || e.Network == "" || e.IfName == "" {
		return &entry{file: file, Entry: resultcache.Entry{Result: data}} // Before libcni 0.8, the file was the result.
	}
	return e
}

func (e *entry) attachment() NetAttachment { return NetAttachment{e.Network, e.IfName} }

// intact reports whether the entry says which attachment it is for, and how that was made.
func (e *entry) intact() bool { return e.Kind == resultcache.Kind }

// unfinished reports that ADD began and never succeeded.
func (e *entry) unfinished() bool { return e.Origin != nil && e.Result == nil }

// call returns the arguments that ADD was called with. If those are lost, it derives them from pod.
func (e *entry) call(pod PodNetwork) conflist.Attachment {
	call := pod.call(e.attachment())
	if e.intact() {
		call.Capabilities = e.Capabilities
		if e.Args != nil {
			call.Args = e.Args
		}
	}
	return call
}

// resultAs returns ADD's result in the given CNI version, or nil if there is no result or it cannot be converted.
func (e *entry) resultAs(version string) types.Result {
	result, err := create.CreateFromBytes(e.Result)
	if err != nil {
		return nil
	}
	if result, err = result.GetAsVersion(version); err != nil {
		return nil
	}
	return result
}

// mac returns the hardware address that ADD gave the interface, or "".
func (e *entry) mac() string {
	if result, ok := e.resultAs(types100.ImplementedSpecVersion).(*types100.Result); ok {
		for _, link := range result.Interfaces {
			if link != nil && link.Name == e.IfName && link.Sandbox != "" {
				return link.Mac
			}
		}
	}
	return ""
}

// entriesFor returns an entry for each wanted attachment. That is the cached entry if there is one, and otherwise an
// entry with only the names. If the caller left an interface unnamed, it gets the name from the cache.
func entriesFor(id string, wanted []NetAttachment, cached []*entry) ([]*entry, error) {
	wanted = slices.Clone(wanted)
	for i, a := range wanted {
		for _, e := range cached {
			taken := slices.ContainsFunc(wanted, func(other NetAttachment) bool { return other.Ifname == e.IfName })
			if wanted[i].Ifname == "" && e.Network == a.Name && !taken {
				wanted[i].Ifname = e.IfName
			}
		}
	}
	wanted, err := nameInterfaces(wanted)
	var entries []*entry
	for _, a := range wanted {
		e := &entry{Entry: resultcache.Entry{ContainerID: id, Network: a.Name, IfName: a.Ifname}}
		if at := slices.IndexFunc(cached, func(e *entry) bool { return e.attachment() == a }); at >= 0 {
			e = cached[at]
		}
		entries = append(entries, e)
	}
	return entries, err
}

// withoutLoopback drops the entry that a runtime makes when it brings lo up with the loopback plugin.
func withoutLoopback(entries []*entry) []*entry {
	return slices.DeleteFunc(slices.Clone(entries), func(e *entry) bool {
		return e.attachment() == NetAttachment{"cni-loopback", "lo"}
	})
}

// inSetUpOrder sorts a pod's entries in the order in which set-up returned them. libcni's entries do not record that
// order, so they are sorted by interface name: eth0, eth1 and so on, and then the others.
func inSetUpOrder(entries []*entry) []*entry {
	position := func(e *entry) int { return cmp.Or(e.Origin, new(origin)).Position }
	number := func(e *entry) int {
		digits, usual := strings.CutPrefix(e.IfName, "eth")
		if n, err := strconv.Atoi(digits); usual && err == nil {
			return n
		}
		return math.MaxInt
	}
	slices.SortStableFunc(entries, func(a, b *entry) int {
		return cmp.Or(cmp.Compare(position(a), position(b)), cmp.Compare(number(a), number(b)), cmp.Compare(a.IfName, b.IfName))
	})
	return entries
}

// listOf returns the configuration that made an attachment. If the cache lacks it, it returns the current one.
func (d *driver) listOf(ctx context.Context, e *entry) (*conflist.List, error) {
	if list, err := conflist.ParseCached(e.Config, d.catalog.dir, e.Network); err == nil {
		return list, nil
	}
	return d.catalog.require(ctx, e.Network)
}
