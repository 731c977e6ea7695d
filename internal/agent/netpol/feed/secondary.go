package feed

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"net/netip"
	"slices"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/cleatnet/cleat/internal/cluster/kube"
	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/ledger"
	"github.com/cleatnet/cleat/internal/policy"
)

// addressesCondition is the type of the pod condition whose message has the pod's addresses by secondary network, as JSON. Unlike
// the annotation network-status, a condition cannot be written by whoever may create or edit the pod, and the kubelet keeps it.
const addressesCondition = "cleat.secondary-addresses"

// publishedAddresses is all that is kept of a pod's conditions. It is empty if that condition is missing or cannot be read.
type publishedAddresses struct{ addresses map[string][]netip.Addr }

func (p *publishedAddresses) UnmarshalJSON(text []byte) error {
	if !bytes.Contains(text, []byte(addressesCondition)) {
		return nil
	}
	var conditions []struct{ Type, Message string }
	err := json.Unmarshal(text, &conditions)
	for _, condition := range conditions {
		if condition.Type == addressesCondition && json.Unmarshal([]byte(condition.Message), &p.addresses) != nil {
			p.addresses = nil
		}
	}
	for network, all := range p.addresses {
		p.addresses[network] = slices.DeleteFunc(all, func(addr netip.Addr) bool { return !addr.IsValid() || addr.Zone() != "" })
	}
	return err
}

// Publish writes a pod's addresses on secondary networks. With none, it removes the condition.
func (f *Feed) Publish(ctx context.Context, pod ledger.Pod, addresses map[string][]netip.Addr) error {
	condition := map[string]string{"type": addressesCondition, "status": "True", "message": string(cni.JSON(addresses))}
	if len(addresses) == 0 {
		condition = map[string]string{"type": addressesCondition, "$patch": "delete"}
	}
	// With the UID, the server refuses the patch for a later pod of the same name.
	err := f.Client.Patch(ctx, kube.Path("api/v1", pod.Namespace, "pods", pod.Name)+"/status", map[string]any{
		"metadata": map[string]string{"uid": pod.UID}, "status": map[string]any{"conditions": []any{condition}},
	}, nil)
	if err != nil && !apierrors.IsNotFound(err) {
		return fmt.Errorf("publish the addresses of pod %s on its other networks: %w", pod, err)
	}
	return nil
}

// Serves reports whether the cluster has a kind of policy. The caller holds the lock.
func (f *Feed) Serves(name policy.Kind) bool {
	return slices.ContainsFunc(f.kinds, func(k kind) bool { return k.name() == name && k.state().apiVersion != "" })
}

func (policyKind[S]) name() policy.Kind {
	var spec S
	return spec.Kind()
}
