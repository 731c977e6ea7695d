package probe

import (
	"context"
	"net/netip"

	"github.com/cleatnet/cleat/internal/base/kernel"
)

// Way is a way to send packets of one size to an address. The link must have a route to it, which need not be the best one.
type Way struct {
	To         netip.Addr
	Link, Size int
}

// Try pings by each way, and returns those by which an answer has come. The answers may take any way.
func Try(ctx context.Context, ways []Way) (answered map[Way]bool, _ error) {
	answered = map[Way]bool{}
	for _, family := range kernel.Families {
		var echoes []*echo
		for _, way := range ways {
			if kernel.FamilyOf(way.To) == family {
				echoes = append(echoes, &echo{to: way.To, link: way.Link, size: way.Size})
			}
		}
		if len(echoes) == 0 {
			continue
		} else if err := ping(ctx, family, echoes); err != nil {
			return nil, err
		}
		for _, e := range echoes {
			answered[Way{e.to, e.link, e.size}] = e.answered.Load()
		}
	}
	return answered, nil
}
