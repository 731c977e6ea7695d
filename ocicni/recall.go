package ocicni

import (
	"cmp"
	"context"
	"math"
	"slices"
	"strconv"
	"strings"

	"github.com/cleatnet/cleat/internal/cni/conflist"
	"github.com/cleatnet/cleat/internal/cni/resultcache"
)

// match returns an entry for each attachment wanted: the cache's, or else one
// with only the names. An interface that the caller left unnamed is the one on record.
func match(id string, wanted []NetAttachment, cached []*entry) ([]*entry, error) {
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

// withoutLoopback drops the entry that runtimes make when they raise lo with a plugin.
func withoutLoopback(entries []*entry) []*entry {
	return slices.DeleteFunc(slices.Clone(entries), func(e *entry) bool {
		return e.attachment() == NetAttachment{"cni-loopback", "lo"}
	})
}

// inSetUpOrder sorts a pod's entries as set-up returned them. Where the entries do not
// tell, as libcni's do not, the names do: eth0, eth1 and so on, and then the others.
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

// listOf returns the configuration that made an attachment, or else today's.
func (d *driver) listOf(ctx context.Context, e *entry) (*conflist.List, error) {
	if list, err := conflist.ParseCached(e.Config, d.catalog.dir, e.Network); err == nil {
		return list, nil
	}
	return d.catalog.need(ctx, e.Network)
}
