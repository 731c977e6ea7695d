package networks

import (
	"slices"
	"testing"
	"time"

	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/ledger"
)

// An import that waits for one call keeps all others waiting.
func TestNoImportWaitsForTheAPIServer(t *testing.T) {
	n := newNode(t)
	api := setUpCluster(n, nil)
	var asked []agentapi.Op
	api.mutex.Lock()
	api.asked = func(op agentapi.Op) {
		asked = append(asked, op)
		if err := n.Do(func() error {
			lock, err := ledger.FromEnvironment().LockHost(time.Second)
			if err == nil {
				lock.Release()
			}
			return err
		}); err != nil {
			t.Errorf("during the request %q: %v", op, err)
		}
	}
	api.mutex.Unlock()
	p := n.NewPod("p", list("net", plugin("calico", `"ipam":{"type":"host-local","subnet":"10.2.0.0/24"}`))).SandboxOf("default", "web", "")
	n.Add(p.Network, p.Call)
	n.Del(p.Network, p.Call)
	api.mutex.Lock()
	defer api.mutex.Unlock()
	if !slices.Contains(asked, agentapi.Annotate) {
		t.Errorf("the pod was not annotated: the requests were %v", asked)
	}
}
