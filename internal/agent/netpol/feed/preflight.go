package feed

import (
	"encoding/json"
	"errors"
	"slices"

	"github.com/cleatnet/cleat/internal/cluster/calico"
	"github.com/cleatnet/cleat/internal/policy"
	"github.com/cleatnet/cleat/internal/policy/source"
)

// Check reads a whole object. Its error says what cannot be enforced as it is written, and differences what else a user of
// Calico would notice.
type Check = func(object json.RawMessage) (differences []string, err error)

// CalicoChecks returns a check for each of Calico's kinds that the feed follows, by its name in paths. They need no cluster.
func CalicoChecks() map[string]Check {
	f := New(nil, nil)
	f.AddCalico()
	all := map[string]Check{tiers: checkTier, networkSets: checkSet, globalNetworkSets: checkSet}
	for _, k := range f.kinds {
		if k.state().Group == calico.Group {
			all[k.state().Resource] = k.check
		}
	}
	return all
}

func (k policyKind[S]) check(text json.RawMessage) (differences []string, _ error) {
	var object policyObject[S]
	if err := json.Unmarshal(text, &object); err != nil {
		return nil, err
	}
	p := object.model()
	if k.staged {
		return p.Faults, nil // It changes no verdict.
	}
	if slices.ContainsFunc(slices.Concat(p.Rules[policy.Ingress], p.Rules[policy.Egress]),
		func(r policy.Rule) bool { return r.Action == policy.Log }) {
		differences = append(differences, "its Log rules write to the agent's log, and not to the kernel's")
	}
	return differences, errorOf(p.Faults)
}

func checkTier(text json.RawMessage) ([]string, error) {
	var object tierObject
	err := json.Unmarshal(text, &object)
	return nil, errors.Join(err, object.Err)
}

func checkSet(text json.RawMessage) ([]string, error) {
	var object calico.Object[source.NetworkSet]
	err := json.Unmarshal(text, &object)
	return nil, errors.Join(err, errorOf(object.Spec.Translate("", "", nil).Faults))
}

func errorOf(faults []string) error {
	if len(faults) == 0 {
		return nil
	}
	return errors.New(messageOf(faults))
}
