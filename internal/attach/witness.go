package attach

import (
	"cmp"
	"fmt"
	"net/netip"
	"path/filepath"
	"slices"
	"strings"
	"sync"

	"github.com/cleatnet/cleat/internal/adopt"
	"github.com/cleatnet/cleat/internal/ipam"
	"github.com/cleatnet/cleat/internal/ledger"
	"github.com/cleatnet/cleat/internal/link"
	"github.com/cleatnet/cleat/internal/shape"
)

const (
	nothingToLookFor = "it names no address or link to look for"
	servesLink       = "it serves the link "
	linkIsGone       = "the link that it served is gone"
)

// witness judges leftovers by one look at the host.
type witness struct {
	*Engine
	census *link.Census
	living []*ledger.Record
	adding []string
	onHost bool
	// recordedIFBs are Cleat's. Until it has its alias, one looks like the reference plugin's.
	recordedIFBs []string
	ifbs         func() ([]shape.IFB, error)
	// stores has what is known of networks, by name.
	stores map[string]ledger.Store
}

func (e *Engine) witness(stores map[string]ledger.Store) (*witness, error) {
	w := &witness{Engine: e, stores: stores, onHost: e.isHost(), ifbs: sync.OnceValues(shape.IFBs)}
	w.adding, _ = adopt.Adding()
	entries, err := e.Ledger.All()
	if err != nil {
		return nil, err
	}
	for _, entry := range entries {
		if entry.Record == nil {
			continue
		}
		w.recordedIFBs = append(w.recordedIFBs, link.NewIFB(entry.Tag).Name)
		if state, _ := e.Judge(entry.Record); state == Alive {
			w.living = append(w.living, entry.Record)
		}
	}
	w.census, err = e.census()
	return w, err
}

func (w *witness) judge(l adopt.Leftover) (State, string) {
	switch {
	case !w.onHost:
		return Unknown, notTheHost
	case l.Link != "" && link.Exists(l.Link):
		return Alive, servesLink + l.Link
	case l.Kind == adopt.IFB:
		return w.judgeIFB(l.Name)
	case l.Link != "":
		return Dead, linkIsGone
	case len(l.Addresses) == 0:
		return Unknown, nothingToLookFor
	}
	var proofs []string
	var doubt string
	for _, addr := range l.Addresses {
		if successor := w.successorAt(addr, l); successor != "" {
			proofs = append(proofs, fmt.Sprintf("%s has passed to %s", addr, successor))
			continue
		}
		network, known := w.stores[l.Network]
		if !known {
			network = link.NetworkOf(addr)
		}
		vacant, evidence := w.census.Vacant(addr, network)
		if _, held := w.census.Holder(addr); held {
			return Alive, evidence
		} else if !vacant {
			doubt = cmp.Or(doubt, evidence) // Another of its addresses may prove it alive.
		}
		proofs = append(proofs, evidence)
	}
	if doubt != "" {
		return Unknown, doubt
	}
	return Dead, strings.Join(proofs, "; ")
}

// judgeIFB judges an ifb that nothing fed when it was found. Unlike the other
// leftovers, it is made before the thing that vouches for it.
func (w *witness) judgeIFB(name string) (State, string) {
	if slices.Contains(w.recordedIFBs, name) {
		return Unknown, "a record of Cleat's names it"
	}
	if len(w.adding) > 0 {
		return Unknown, "an ADD that may be about to use it is running"
	}
	// An ADD that has ended since then has left its filter.
	ifbs, err := w.ifbs()
	if err != nil {
		return Unknown, err.Error()
	}
	if i := slices.IndexFunc(ifbs, func(ifb shape.IFB) bool { return ifb.Name == name && ifb.FedBy != "" }); i >= 0 {
		return Alive, servesLink + ifbs[i].FedBy
	}
	return Dead, linkIsGone
}

// successorAt names another container that has been given a leftover's address.
func (w *witness) successorAt(addr netip.Addr, l adopt.Leftover) string {
	if l.Anonymous() || w.census.Crowded(addr) {
		return "" // It is the successor's now, or two networks have that address.
	}
	for _, record := range w.living {
		if record.Has(addr) && !l.BelongsTo(record.Key, nil) {
			return record.String()
		}
	}
	if l.Network == "" || l.Network != filepath.Base(l.Network) {
		return ""
	}
	leases, _ := ipam.List(cmp.Or(w.stores[l.Network].Dir, filepath.Join(ipam.DefaultDataDir, l.Network)))
	for _, lease := range leases {
		// A file with no interface may be torn, and name half of anybody.
		if key := lease.Key(l.Network); lease.Addr == addr && key.IfName != "" && !strings.HasPrefix(key.ContainerID, l.ContainerID) {
			return "container " + key.ContainerID
		}
	}
	return ""
}
