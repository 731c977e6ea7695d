package preflight

import (
	"context"
	"fmt"
	"slices"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/cleatnet/cleat/internal/agent"
	"github.com/cleatnet/cleat/internal/cluster/calico"
	"github.com/cleatnet/cleat/internal/cluster/kube"
)

// survey is one run of the checks for --calico.
type survey struct {
	*feature
	report
	client  *kube.Client
	options *agent.Options
	// node is empty for an operator's run, which covers every node and no host's files.
	node string
	// takesOver is false on a node that has never had Calico.
	takesOver bool
	// hasConflist says that the node has a network with Calico's plugin in the directory that the flags name.
	hasConflist bool

	// calicoVersion is empty in a cluster that has never run Calico.
	calicoVersion string
	// felix is the FelixConfiguration "default", and felixOverrides are the others.
	felix          calico.Felix
	felixOverrides []calico.Object[calico.Felix]
	// felixSkipsIPv6 says that calico-node's environment turns that family off.
	felixSkipsIPv6 bool
	// withoutBGP names the DaemonSet of a calico-node that runs no BIRD.
	withoutBGP string
}

// run reads the cluster. An error means that it could not, and says nothing of the findings.
func (s *survey) run(ctx context.Context) error {
	s.report, s.felix, s.felixOverrides, s.felixSkipsIPv6, s.withoutBGP = report{}, nil, nil, false, ""
	if s.node != "" {
		if err := s.host(); err != nil {
			return err
		}
	}
	for _, step := range []func(context.Context) error{
		s.definitions, s.clusterInformation, s.felixConfigurations, s.felixAnnotations, s.installations, s.daemonSets, s.conflists,
		s.pools, s.controllers, s.kinds, s.clusterPolicies, s.hostEndpoints, s.bgp, s.nodes, s.pods,
	} {
		if err := step(ctx); err != nil {
			return err
		}
	}
	return nil
}

// each visits a collection. One that the cluster does not define is empty.
func each[T any](ctx context.Context, s *survey, path, fieldSelector string, visit func(T)) error {
	if err := kube.Each(ctx, s.client, path, fieldSelector, visit); err != nil && !apierrors.IsNotFound(err) {
		return fmt.Errorf("list %s: %w", path, err)
	}
	return nil
}

func (s *survey) get(ctx context.Context, path string, result any) (found bool, _ error) {
	err := s.client.Get(ctx, path, result)
	if err != nil && !apierrors.IsNotFound(err) {
		return false, fmt.Errorf("read %s: %w", path, err)
	}
	return err == nil, nil
}

// definitions checks that the cluster keeps Calico's objects where the agent looks for them.
func (s *survey) definitions(ctx context.Context) error {
	const v3 = "ippools.projectcalico.org"
	if found, err := s.get(ctx, kube.Path("apis/apiextensions.k8s.io/v1", "", "customresourcedefinitions", v3), nil); err != nil {
		return err
	} else if found {
		s.add(refused, "CustomResourceDefinition "+v3,
			"Calico keeps its objects in the projectcalico.org/v3 CRDs, and Cleat reads only %s", calico.APIVersion)
		return nil
	}
	type resource struct{ Name string }
	var group struct{ Resources []resource }
	if _, err := s.get(ctx, "/apis/"+calico.APIVersion, &group); err != nil {
		return err
	}
	missing := slices.DeleteFunc([]string{"ippools", "ipamblocks", "blockaffinities", "ipamhandles", "felixconfigurations"},
		func(name string) bool { return slices.Contains(group.Resources, resource{name}) })
	if len(missing) > 0 {
		s.add(refused, "The cluster", "it lacks the definitions of %s in %s; unless Calico runs with the etcd datastore, "+
			"run: kubectl create -f deploy/crds-calico.yaml", some(missing), calico.Group)
	}
	return nil
}

func (s *survey) clusterInformation(ctx context.Context) error {
	var info calico.Object[struct {
		Variant        string
		CalicoVersion  string
		DatastoreReady *bool
	}]
	_, err := s.get(ctx, calico.Path("clusterinformations", "default"), &info)
	if ready := info.Spec.DatastoreReady; ready != nil && !*ready {
		s.add(refused, "ClusterInformation default", "the datastore is locked for a migration; finish that, and unlock it")
	}
	s.calicoVersion = info.Spec.CalicoVersion
	s.variant("ClusterInformation default", info.Spec.Variant)
	return err
}

func (r *report) variant(object, variant string) {
	if variant != "" && variant != "Calico" {
		r.add(refused, object, "the variant is %s, and Cleat knows only the objects of Calico Open Source", variant)
	}
}
