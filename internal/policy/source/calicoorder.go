package source

import (
	"cmp"
	"fmt"
	"path"
	"slices"
	"strings"

	"github.com/cleatnet/cleat/internal/policy"
)

// CalicoRelease is the minor version of the Calico 3 that a cluster has run. Releases order the same policies differently, and
// a node's verdicts must not change when Cleat takes it over. The zero value stands for the newest.
type CalicoRelease int

const (
	// firstWithTiers and the releases after it take a policy's tier from its name, until firstWithKinds.
	firstWithTiers CalicoRelease = 29
	// firstWithKinds is the first that compares names before namespaces, and adds no prefix to those of Kubernetes' policies.
	firstWithKinds CalicoRelease = 32
)

// ParseCalicoRelease reads a ClusterInformation's calicoVersion, such as v3.30.2. Anything else gives the newest.
func ParseCalicoRelease(version string) (r CalicoRelease) {
	_, _ = fmt.Sscanf(strings.TrimPrefix(version, "v"), "3.%d", &r)
	return max(r, 0)
}

// Enforces reports whether the release's Felix reads a kind. Each of Kubernetes' cluster-wide kinds is in some releases alone.
func (r CalicoRelease) Enforces(kind policy.Kind) bool {
	isNew := r == 0 || r >= firstWithKinds
	switch kind {
	case ClusterNetworkPolicy{}.Kind():
		return isNew
	case AdminNetworkPolicy{}.Kind():
		return !isNew && r >= firstWithTiers
	case BaselineAdminNetworkPolicy{}.Kind():
		return !isNew && r > firstWithTiers
	default:
		return true
	}
}

// Place returns a copy of a policy of any kind, in the place that the release gives it. Felix goes by the name under which a
// policy is stored, which can have a tier in front of the name that its user gave it.
func (r CalicoRelease) Place(translated *policy.Policy) *policy.Policy {
	p := *translated
	if r == 0 || r >= firstWithKinds {
		kind := p.Kind.InAPI()
		if p.Kind == policy.NetworkPolicy || p.Kind == (ClusterNetworkPolicy{}).Kind() {
			kind = "Kubernetes" + kind
		}
		p.SortKey = p.Name + "/" + p.Namespace + "/" + kind
		return &p
	}
	prefix := ""
	switch p.Kind {
	case CalicoNetworkPolicy{}.Kind(), GlobalNetworkPolicy{}.Kind(), StagedNetworkPolicy{}.Kind(), StagedGlobalNetworkPolicy{}.Kind():
		if r >= firstWithTiers {
			r.takeTierFromName(&p)
		}
	case policy.NetworkPolicy, StagedKubernetesNetworkPolicy{}.Kind():
		prefix = "knp.default."
	default:
		// The cluster-wide kinds' tiers had other names, and names decide between tiers of the same order.
		former := map[policy.Tier]string{adminTier: "adminnetworkpolicy", baselineTier: "baselineadminnetworkpolicy"}
		p.Tier.Name = cmp.Or(former[p.Tier], p.Tier.Name)
	}
	p.SortKey = path.Join(p.Namespace, prefix+p.Name)
	return &p
}

func (r CalicoRelease) takeTierFromName(p *policy.Policy) {
	tier, _, prefixed := strings.Cut(p.Name, ".")
	if !prefixed {
		tier = defaultTier.Name
	}
	if p.Tier.Name != tier && p.Tier.Name != defaultTier.Name {
		p.Faults = slices.Clip(p.Faults)
		addFault(p, "the cluster has run Calico 3.%d, which takes a policy's tier from its name, so it is in the tier %.80q; "+
			"start its name with %.80q", r, tier, p.Tier.Name+".")
	}
	p.Tier = tierNamed(tier)
}
