package preflight

import (
	"context"
	"errors"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/cleatnet/cleat/internal/cluster/calico"
	"github.com/cleatnet/cleat/internal/cluster/calico/peering"
	"github.com/cleatnet/cleat/internal/cluster/kube"
)

func collect[S any](ctx context.Context, s *survey, resource string, into *[]calico.Object[S]) error {
	return each(ctx, s, calico.Path(resource, ""), "", func(one calico.Object[S]) { *into = append(*into, one) })
}

// bgp checks the kinds that configure BGP, and that each session would get its password.
func (s *survey) bgp(ctx context.Context) error {
	var objects peering.Objects
	var pools []calico.Object[calico.Pool]
	if err := errors.Join(collect(ctx, s, peering.ConfigurationResource, &objects.Configurations), collect(ctx, s, "ippools", &pools),
		collect(ctx, s, peering.PeerResource, &objects.Peers), collect(ctx, s, peering.FilterResource, &objects.Filters)); err != nil {
		return err
	}
	for _, problem := range objects.Unsupported() {
		if problem.AsInCalico {
			s.add(differs, problem.Object, "%s; Calico is silent about that, and Cleat's doctor reports it", problem.Text)
		} else {
			s.add(stopsTakeover, problem.Object, "%s", problem.Text)
		}
	}
	if s.withoutBGP != "" && (peering.Cluster{Objects: objects, Pools: pools}).SpeaksBGP() {
		s.add(differs, s.withoutBGP, "it speaks no BGP, and Cleat would, since there is a BGPPeer or a pool without VXLAN; "+
			"to keep BGP off, delete the BGPPeers, and set nodeToNodeMeshEnabled: false in the BGPConfiguration default")
	}
	for _, pool := range pools {
		if pool.Spec.Encapsulation != calico.Unencapsulated && !pool.Spec.DisableBGPExport && objects.MayIsolateNodes() {
			s.add(differs, "IPPool "+pool.Meta.Name, "a node of Calico's also advertises the blocks that it reaches by a tunnel, and Cleat "+
				"passes on only what it learns by BGP; see that every node has a BGP peer, or turn the node mesh on")
		}
	}
	for _, password := range objects.Passwords() {
		if err := s.password(ctx, password); err != nil {
			return err
		}
	}
	return nil
}

func (s *survey) password(ctx context.Context, password peering.Password) error {
	const values = "the chart's calico.bgp.secrets must list it, and calico.bgp.secretNamespace must be calico-node's namespace"
	ref, namespace := password.SecretKeyRef, s.options.BGPSecretNamespace
	object := "Secret " + namespace + "/" + ref.Name
	var secret struct{ Data map[string][]byte }
	_, err := s.get(ctx, kube.Path("api/v1", namespace, "secrets", ref.Name), &secret)
	switch _, found := secret.Data[ref.Key]; {
	case apierrors.IsForbidden(err):
		s.add(stopsTakeover, object, "it has a BGP password, and may not be read; %s", values)
	case err != nil:
		return err
	case !found && !ref.Optional:
		s.add(stopsTakeover, object, "it or its key %q is missing, and unlike Calico, Cleat starts no BGP session without its password; "+
			"create it, or give its namespace with --bgp-secret-namespace or the chart's calico.bgp.secretNamespace", ref.Key)
	case s.node == "":
		s.add(differs, object, "it has a BGP password, so %s", values)
	}
	return nil
}
