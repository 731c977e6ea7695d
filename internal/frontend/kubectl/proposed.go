package kubectl

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/cli-runtime/pkg/resource"

	"github.com/cleatnet/cleat/internal/agentapi/query"
)

// policyGroups are the API groups whose objects can change a verdict.
var policyGroups = []string{"policy.networking.k8s.io", "projectcalico.org", "crd.projectcalico.org"}

// filenameFlag declares -f. The returned function reads the policies in those files, as `kubectl apply` would.
func (s *session) filenameFlag(cmd *cobra.Command, usage string) func() ([]json.RawMessage, error) {
	var files resource.FilenameOptions
	cmd.Flags().StringSliceVarP(&files.Filenames, "filename", "f", nil, usage+"; - is the standard input")
	return func() (policies []json.RawMessage, _ error) {
		if len(files.Filenames) == 0 {
			return nil, nil
		}
		objects, err := resource.NewLocalBuilder().Unstructured().FilenameParam(false, &files).Flatten().Do().Infos()
		if err != nil {
			return nil, err
		}
		var size int
		for _, info := range objects {
			object := info.Object.(*unstructured.Unstructured)
			if kind := object.GroupVersionKind(); !strings.Contains(strings.ToLower(kind.Kind), "networkpolicy") &&
				!slices.Contains(policyGroups, kind.Group) {
				s.notef("%s %s is no policy, and is left out.", kind.Kind, object.GetName())
				continue
			}
			object.SetNamespace(cmp.Or(object.GetNamespace(), s.namespace()))
			object.SetManagedFields(nil)
			encoded, err := object.MarshalJSON()
			if size += len(encoded); err != nil {
				return nil, fmt.Errorf("%s: %w", info.Source, err)
			} else if size > query.MaxRequestBytes/2 {
				return nil, fmt.Errorf("the policies are larger than the limit of %d KiB", query.MaxRequestBytes/2>>10)
			}
			policies = append(policies, encoded)
		}
		if len(policies) == 0 {
			return nil, errors.New(strings.Join(files.Filenames, ", ") + " has no policy")
		}
		return policies, nil
	}
}
