package preflight

import (
	"context"

	"github.com/cleatnet/cleat/internal/cluster/calico"
	"github.com/cleatnet/cleat/internal/cluster/kube"
	"github.com/cleatnet/cleat/internal/policy"
	"github.com/cleatnet/cleat/internal/policy/source"
)

// clusterPolicies lists those of Kubernetes' cluster-wide policies that have no effect under the cluster's Felix.
func (s *survey) clusterPolicies(ctx context.Context) error {
	if s.calicoVersion == "" {
		return nil // Calico has never run here.
	}
	for _, one := range []struct {
		kind              policy.Kind
		version, resource string
	}{
		{source.ClusterNetworkPolicy{}.Kind(), "v1beta1", "clusternetworkpolicies"},
		{source.ClusterNetworkPolicy{}.Kind(), "v1alpha2", "clusternetworkpolicies"},
		{source.AdminNetworkPolicy{}.Kind(), "v1alpha1", "adminnetworkpolicies"},
		{source.BaselineAdminNetworkPolicy{}.Kind(), "v1alpha1", "baselineadminnetworkpolicies"},
	} {
		if source.ParseCalicoRelease(s.calicoVersion).Enforces(one.kind) {
			continue
		}
		path := kube.Path("apis/policy.networking.k8s.io/"+one.version, "", one.resource, "")
		if err := each(ctx, s, path, "", func(object calico.Object[struct{}]) {
			s.add(differs, string(one.kind)+" "+object.Meta.Name,
				"Calico %.40s ignores this kind, and Cleat would start to enforce it; delete it unless you want that", s.calicoVersion)
		}); err != nil {
			return err
		}
	}
	return nil
}
