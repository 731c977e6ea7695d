package kube

import (
	"context"
	"net/netip"
	"slices"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/client-go/rest"

	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/cni"
)

// Definition reads a NetworkAttachmentDefinition.
func (c *Client) Definition(ctx context.Context, name agentapi.Name) (agentapi.Definition, error) {
	var found struct {
		Metadata struct{ Annotations map[string]string }
		Spec     struct{ Config string }
	}
	err := c.Get(ctx, Path("apis/k8s.cni.cncf.io/v1", name.Namespace, "network-attachment-definitions", name.Name), &found)
	return agentapi.Definition{Config: found.Spec.Config,
		Resource: found.Metadata.Annotations["k8s.v1.cni.cncf.io/resourceName"]}, err
}

// PodCIDRs reads a node's subnets.
func (c *Client) PodCIDRs(ctx context.Context, name string) ([]netip.Prefix, error) {
	var node nodeObject
	err := c.Get(ctx, Path("api/v1", "", "nodes", name), &node)
	subnets := node.subnets()
	return slices.DeleteFunc([]netip.Prefix{subnets.V4, subnets.V6}, func(p netip.Prefix) bool { return !p.IsValid() }), err
}

// RuleOutCalico fails if Cleat must not take Calico's place.
func (c *Client) RuleOutCalico(ctx context.Context) error {
	stored, err := c.ruleOutGroup(ctx, "/apis/crd.projectcalico.org/v1")
	if err != nil {
		return err
	}
	// Newer releases keep their objects here. In older ones it is a view of the
	// first group, whose server is a pod that may have no network, and has its own rules of access.
	_, err = c.ruleOutGroup(ctx, "/apis/projectcalico.org/v3")
	if stored && (apierrors.IsServiceUnavailable(err) || apierrors.IsForbidden(err)) {
		return nil
	}
	return err
}

// calicoHarms says what a takeover would do to the objects of each kind.
var calicoHarms = map[string]string{
	"networkpolicies": "they would stop being enforced", "globalnetworkpolicies": "they would stop being enforced",
	"ipamblocks": "their addresses would be given twice",
}

func (c *Client) ruleOutGroup(ctx context.Context, group string) (served bool, _ error) {
	const advice = "To use Calico's objects, set the chart's mode to calico. To keep Calico, install Cleat in plugins-only mode"
	// Anybody may ask which kinds a group has.
	var kinds struct{ Resources []struct{ Name string } }
	if err := c.Get(ctx, group, &kinds); apierrors.IsNotFound(err) {
		return false, nil
	} else if err != nil {
		return false, err
	}
	for _, kind := range kinds.Resources {
		harm, matters := calicoHarms[kind.Name]
		if !matters {
			continue
		}
		var page struct{ Items []struct{ Metadata Meta } }
		err := c.do(ctx, &page, func(client *rest.RESTClient) *rest.Request {
			return get(client, group+"/"+kind.Name, map[string]string{"limit": "1"})
		})
		switch {
		case apierrors.IsForbidden(err):
			return true, cni.InvalidConfig.Errorf("the cluster may have Calico's own %s, and %s: %w. Allow that. %s",
				kind.Name, harm, err, advice)
		case err != nil:
			return true, err
		case len(page.Items) > 0:
			return true, cni.InvalidConfig.Errorf("Cleat does not take Calico's place here: the cluster has Calico's own %s, such as %s, and %s. %s",
				kind.Name, page.Items[0].Metadata.Name, harm, advice)
		}
	}
	return true, nil
}

// ForPlugin rewords an error from the API server for a plugin, and gives it a CNI error code.
func ForPlugin(err error) error {
	switch {
	case err == nil, cni.CodeOf(err) != cni.Internal:
		return err
	case apierrors.IsNotFound(err):
		return cni.TryAgainLater.Errorf("%s: %w", err.Error(), agentapi.ErrMissing)
	case apierrors.IsUnauthorized(err):
		return cni.TryAgainLater.Errorf("%w rejects the token; renew it: %w", agentapi.ErrAPIServer, err)
	}
	return cni.TryAgainLater.Errorf("%w: %w", agentapi.ErrAPIServer, err)
}
