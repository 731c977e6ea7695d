package feed

import (
	"bytes"
	"cmp"
	"encoding/json"
	"fmt"
	"path"
	"slices"

	"github.com/cleatnet/cleat/internal/cluster/calico"
	"github.com/cleatnet/cleat/internal/cluster/kube"
	"github.com/cleatnet/cleat/internal/policy"
)

// maxProposed bounds the time that it takes to add a question's policies to the cluster.
const maxProposed = 1000

// Translate reads the objects of policies that are not applied. It takes none to be on trial, and refuses any that would not be
// enforced as it is written.
func (f *Feed) Translate(objects []json.RawMessage) (all []*policy.Policy, _ error) {
	if len(objects) > maxProposed {
		return nil, fmt.Errorf("there are %d policies, and the limit is %d", len(objects), maxProposed)
	}
	for _, object := range objects {
		var header struct {
			APIVersion, Kind string
			Metadata         kube.Meta
		}
		if err := json.Unmarshal(object, &header); err != nil {
			return nil, fmt.Errorf("read a policy: %w", err)
		}
		group := path.Dir(header.APIVersion)
		if group == "projectcalico.org" {
			group = calico.Group // That is how Calico's users write their files.
		}
		i := slices.IndexFunc(f.kinds, func(k kind) bool {
			return k.name().InAPI() == header.Kind && group == cmp.Or(k.state().Group, path.Dir(k.state().builtIn))
		})
		if i < 0 {
			return nil, fmt.Errorf("%.60q of %.60q is no kind of policy that this agent enforces; apply it, or leave it out",
				header.Kind, header.APIVersion)
		}
		translated, err := f.kinds[i].translate(object)
		if err != nil {
			return nil, fmt.Errorf("%s %.80q: %w", header.Kind, header.Metadata.Name, err)
		}
		translated.Trial = false
		all = append(all, translated)
	}
	return all, nil
}

func (k policyKind[S]) translate(text json.RawMessage) (*policy.Policy, error) {
	var object policyObject[S]
	var written struct{ Spec json.RawMessage }
	if err := cmp.Or(json.Unmarshal(text, &object), json.Unmarshal(text, &written)); err != nil {
		return nil, err
	}
	if written.Spec != nil {
		// A misspelt key would silently widen or narrow the policy.
		strict := json.NewDecoder(bytes.NewReader(written.Spec))
		strict.DisallowUnknownFields()
		if err := strict.Decode(new(S)); err != nil {
			return nil, fmt.Errorf("spec: %w", err)
		}
	}
	if !k.namespaced {
		object.Metadata.Namespace = ""
	}
	var translated policy.Policy
	state := object.state()
	k.feed.Update(func(*policy.Cluster) { translated = *k.feed.placed(state) })
	return &translated, errorOf(translated.Faults)
}
