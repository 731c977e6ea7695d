package shape

import (
	"github.com/cleatnet/cleat/internal/host/link"
	"github.com/cleatnet/cleat/internal/ledger"
)

// IFB is an ifb device.
type IFB struct {
	ledger.HostLink
	// FedBy is a link that redirects its traffic here, if any does.
	FedBy string
	Own   bool
}

// IFBs lists the host's ifb devices.
func IFBs() (ifbs []IFB, err error) {
	links, err := link.All()
	if err != nil {
		return nil, err
	}
	feeders := map[int]string{}
	for _, candidate := range links {
		if candidate.Type() != "veth" {
			continue
		}
		filters, err := ingressFilters(candidate)
		if err != nil {
			return nil, err
		}
		for _, filter := range filters {
			feeders[redirectTarget(filter)] = candidate.Attrs().Name
		}
	}
	for _, candidate := range links {
		if candidate.Type() == "ifb" {
			ifbs = append(ifbs, IFB{link.Identify(candidate), feeders[candidate.Attrs().Index], link.IsOwn(candidate)})
		}
	}
	return ifbs, nil
}
