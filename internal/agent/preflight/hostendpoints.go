package preflight

import (
	"context"
	"encoding/json"
	"strings"

	"github.com/cleatnet/cleat/internal/cluster/calico"
	"github.com/cleatnet/cleat/internal/policy"
	"github.com/cleatnet/cleat/internal/policy/source"
)

// hostEndpoints checks those of the node, or in an operator's run those of all nodes.
func (s *survey) hostEndpoints(ctx context.Context) error {
	var names, wildcards []string
	err := each(ctx, s, calico.Path("hostendpoints", ""), "", func(text json.RawMessage) {
		var one calico.Object[source.HostEndpoint]
		var annotated struct {
			Metadata struct{ Annotations json.RawMessage }
		}
		_, _ = json.Unmarshal(text, &one), json.Unmarshal(text, &annotated) // The API server has checked the metadata.
		if s.node != "" && one.Spec.Node != s.node {
			return
		}
		object, endpoint := "HostEndpoint "+one.Meta.Name, one.Spec.Translate(one.Meta.Name, nil)
		if one.Err != nil {
			endpoint.Faults = append(endpoint.Faults, one.Err.Error())
		}
		if len(endpoint.Faults) > 0 {
			s.add(stopsTakeover, object, "%s", strings.Join(endpoint.Faults, "; "))
		}
		// Calico's own API keeps an annotation inside another.
		if strings.Contains(string(annotated.Metadata.Annotations), "qos.projectcalico.org/dscp") {
			s.add(differs, object, "Cleat does not set the DSCP of its packets")
		}
		if names = append(names, one.Meta.Name); endpoint.Link == policy.AllLinks {
			wildcards = append(wildcards, one.Meta.Name)
		}
	})
	if len(wildcards) > 0 {
		s.add(differs, "HostEndpoint "+some(wildcards), "no policy applies to the loopback link")
	}
	if len(names) > 0 && s.felixSkipsIPv6 && plain(s.felix["ipv6Support"]) == "" {
		s.add(stopsTakeover, "HostEndpoint "+some(names), "FELIX_IPV6SUPPORT is false, so Felix lets all of the node's IPv6 traffic through. "+
			"Set ipv6Support: false in the FelixConfiguration default to keep it so, or true to apply the policies to it")
	}
	return err
}
