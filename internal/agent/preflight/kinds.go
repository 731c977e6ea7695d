package preflight

import (
	"context"
	"encoding/json"
	"path"

	"github.com/cleatnet/cleat/internal/cluster/calico"
)

// KindCheck is a feature's test of each object of one of Calico's kinds.
type KindCheck struct {
	// Resource is the kind's name in paths.
	Resource string
	// Check takes a whole object. An error stops the takeover, and differences are only listed.
	Check func(object json.RawMessage) (differences []string, err error)
}

func (s *survey) kinds(ctx context.Context) error {
	for _, kind := range s.checks {
		if err := each(ctx, s, calico.Path(kind.Resource, ""), "", func(object json.RawMessage) {
			var header struct {
				Kind     string
				Metadata calico.Meta
			}
			_ = json.Unmarshal(object, &header) // The API server has checked these.
			name := header.Kind + " " + path.Join(header.Metadata.Namespace, header.Metadata.Name)
			differences, err := kind.Check(object)
			if err != nil {
				s.add(stopsTakeover, name, "%v", err)
			}
			for _, text := range differences {
				s.add(differs, name, "%s", text)
			}
		}); err != nil {
			return err
		}
	}
	return s.xdp(ctx)
}

// xdp checks for the one kind of policy that Felix may enforce outside the firewall, where it would outlast the takeover.
func (s *survey) xdp(ctx context.Context) error {
	if plain(s.felix["xdpEnabled"]) == "false" {
		return nil
	}
	type policy struct {
		DoNotTrack bool
		Ingress    []struct{ Action string }
	}
	return each(ctx, s, calico.Path("globalnetworkpolicies", ""), "", func(one calico.Object[policy]) {
		if one.Spec.DoNotTrack && len(one.Spec.Ingress) > 0 && one.Spec.Ingress[0].Action == "Deny" {
			s.add(stopsTakeover, "GlobalNetworkPolicy "+one.Meta.Name, "Felix may enforce it with an XDP program, which would go on dropping "+
				"by today's list; set xdpEnabled: false in the FelixConfiguration default first")
		}
	})
}
