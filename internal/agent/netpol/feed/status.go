package feed

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"slices"
	"strings"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/cleatnet/cleat/internal/cluster/calico"
	"github.com/cleatnet/cleat/internal/cluster/kube"
	"github.com/cleatnet/cleat/internal/policy"
)

// acceptedCondition says, in a policy's status, whether Cleat can enforce it as it is written.
const acceptedCondition = "Accepted"

// report is what the API should say of one policy.
type report struct {
	kindInfo
	about     kube.Reference
	object    policyState
	condition metav1.Condition
}

// key stands for the object, its generation and the condition.
func (r report) key() string {
	sum := sha256.Sum256(fmt.Append(nil, r.about.UID, " ", r.condition.ObservedGeneration, " ", r.condition.Message))
	return fmt.Sprintf("%x", sum[:8])
}

func conditionOf(p *policy.Policy, generation int64) metav1.Condition {
	condition := metav1.Condition{Type: acceptedCondition, Status: metav1.ConditionTrue, ObservedGeneration: generation}
	switch faults := p.AllFaults(); {
	case len(faults) > 0:
		condition.Status, condition.Reason = metav1.ConditionFalse, "FailsClosed"
		if p.Namespace != "" && len(p.Rules) == 0 { // It isolates in neither direction.
			condition.Reason = "NoEffect"
		}
		condition.Message = messageOf(faults)
	case p.Trial:
		condition.Reason, condition.Message = "OnTrial", "The policy changes no verdict. `cleat drops` shows what it would deny."
	default:
		condition.Reason, condition.Message = "AsWritten", "Cleat can enforce the policy as it is written."
	}
	return condition
}

func messageOf(faults []string) string {
	const longest = 4096
	text := strings.Join(faults, "; ")
	return strings.ToValidUTF8(text[:min(len(text), longest)], "")
}

// reports returns one for each policy that has a status or a fault, and for each network set that has a fault.
func (f *Feed) reports() (all []report) {
	f.Update(func(c *policy.Cluster) {
		for _, kind := range f.kinds {
			k := kind.state()
			for id, object := range k.objects {
				if p := c.Policy(id); p != nil && (k.hasStatus || len(p.AllFaults()) > 0) {
					about := kube.Reference{APIVersion: k.apiVersion, Kind: id.Kind.InAPI(),
						Namespace: id.Namespace, Name: id.Name, UID: object.UID}
					all = append(all, report{k.kindInfo, about, object, conditionOf(p, object.generation)})
				}
			}
		}
		for set := range c.LabelledSets() {
			if len(set.Faults) > 0 {
				about := kube.Reference{APIVersion: calico.APIVersion, Kind: set.Kind.InAPI(),
					Namespace: set.Namespace, Name: set.Name, UID: set.UID}
				all = append(all, report{about: about,
					condition: metav1.Condition{Status: metav1.ConditionFalse, Reason: "Incomplete", Message: messageOf(set.Faults)}})
			}
		}
	})
	return all
}

// Report writes each policy's condition, and posts an event for each that fails closed. Several agents may do so at once.
// Each writes a given condition only once, so that two releases which disagree do not take turns for ever.
// Calls must not overlap.
func (f *Feed) Report(ctx context.Context, node string) (err error) {
	done := map[string]bool{}
	for _, r := range f.reports() {
		if key := r.key(); f.reported[key] {
			done[key] = true
		} else if failure := f.report(ctx, r, node); failure == nil {
			done[key] = true
		} else if !apierrors.IsConflict(failure) && !apierrors.IsNotFound(failure) && err == nil {
			// After a conflict, the watch brings the newer object.
			err = fmt.Errorf("report the state of the %s %s: %w", r.about.Kind, r.about.Name, failure)
		}
	}
	f.reported = done
	return err
}

func (f *Feed) report(ctx context.Context, r report, node string) error {
	var eventErr error
	if r.condition.Status == metav1.ConditionFalse {
		event := kube.Event{Name: "cleat-policy." + r.key(), About: r.about, Warning: true, Reason: r.condition.Reason, Message: r.condition.Message}
		if eventErr = f.Client.Post(ctx, event, node); apierrors.IsAlreadyExists(eventErr) {
			eventErr = nil
		}
	}
	var patch struct {
		// With the version, the patch cannot undo another controller's change to the list.
		Metadata kube.Meta `json:"metadata"`
		Status   struct {
			Conditions []metav1.Condition `json:"conditions"`
		} `json:"status"`
	}
	patch.Metadata.ResourceVersion, patch.Status.Conditions = r.object.ResourceVersion, slices.Clone(r.object.conditions)
	if !r.hasStatus || !meta.SetStatusCondition(&patch.Status.Conditions, r.condition) {
		return eventErr
	}
	return errors.Join(eventErr, f.Client.Patch(ctx, r.path(r.about.APIVersion, r.about.Namespace, r.about.Name)+"/status", patch, nil))
}
