package netpol

import (
	"testing"

	"github.com/cleatnet/cleat/internal/cluster/calico"
	"github.com/cleatnet/cleat/internal/host/link"
	"github.com/cleatnet/cleat/internal/ledger"
	"github.com/cleatnet/cleat/internal/policy"
	"github.com/cleatnet/cleat/internal/testkit/expect"
	"github.com/cleatnet/cleat/internal/testkit/policytest"
)

func TestPolicyIsNotInForceWhileARunningPodsAddressIsUnknown(t *testing.T) {
	e := &enforcer{cluster: policy.NewCluster("here"), calico: calicoNetwork{Cluster: new(calico.Cluster)}}
	pod := policy.Pod{Pod: ledger.Pod{Namespace: "shop", Name: "web"}, Node: "here"}
	e.cluster.SetPod(new(pod))
	expect.Equal(t, "with a pod that has no link yet", e.coversEveryPod(), true)
	e.cluster.SetUnrecorded([]policy.Local{{Link: link.CalicoName(ledger.Key{}, pod.Pod), Addresses: policytest.PodAddresses(1)}})
	expect.Equal(t, "once Calico's plugin has attached it", e.coversEveryPod(), false)
	pod.Addresses = policytest.PodAddresses(1)
	e.cluster.SetPod(new(pod))
	expect.Equal(t, "once its status has its address", e.coversEveryPod(), true)
	e.cluster.RemovePod(pod.Pod)
	expect.Equal(t, "with a link that has outlived its pod", e.coversEveryPod(), true)
}
