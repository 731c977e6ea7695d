package mesh

import (
	"cmp"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cluster"
)

// InnerMTU returns the MTU that a tunnel leaves to the pods of a family.
// configured is the key Backend.MTU, which stands in for the underlay's.
func InnerMTU(configured uint16, underlay Underlay, overhead int, family kernel.Family) (int, error) {
	outer, least := cmp.Or(int(configured), underlay.MTU), kernel.Pick(family, 68, 1280)
	switch {
	case outer > underlay.MTU:
		return 0, cluster.Errorf("Backend.MTU", "%d is more than the %d of the link %s; lower it, or leave it out", outer, underlay.MTU, underlay.Name)
	case outer-overhead < least:
		return 0, cluster.Errorf("Backend.MTU", "%d on the link %s, less the tunnel's %d, is under the %d that %s needs", outer, underlay.Name, overhead, least, family)
	}
	return outer - overhead, nil
}
