package agent

import (
	"context"
	"net"
	"sync/atomic"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	api "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/cleatnet/cleat/internal/testkit/expect"
	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

// runtime stands in for a runtime whose list of sandboxes fails and changes at will.
type runtime struct {
	api.UnimplementedRuntimeServiceServer
	// ids is nil while the runtime fails.
	ids   atomic.Pointer[[]string]
	asked atomic.Int64
}

func (r *runtime) ListPodSandbox(context.Context, *api.ListPodSandboxRequest) (*api.ListPodSandboxResponse, error) {
	defer r.asked.Add(1)
	ids, answer := r.ids.Load(), new(api.ListPodSandboxResponse)
	if ids == nil {
		return nil, status.Error(codes.Unavailable, "starting")
	}
	for _, id := range *ids {
		answer.Items = append(answer.Items, &api.PodSandbox{Id: id})
	}
	return answer, nil
}

func (n *node) startRuntime(socket string) *runtime {
	n.t.Helper()
	r, server := new(runtime), grpc.NewServer()
	api.RegisterRuntimeServiceServer(server, r)
	n.Must(func() error {
		listener, err := net.Listen("unix", socket)
		if err == nil {
			// Closing would remove that path outside the host.
			listener.(*net.UnixListener).SetUnlinkOnClose(false)
			go func() { _ = server.Serve(listener) }()
		}
		return err
	})
	n.t.Cleanup(server.Stop)
	return r
}

// answers sets the list, and waits until the agent has asked for it so many times.
func (r *runtime) answers(t *testing.T, ids *[]string, times int64) {
	t.Helper()
	r.ids.Store(ids)
	asked := r.asked.Load()
	nettest.Eventually(t, "the agent's questions", func() bool { return r.asked.Load() > asked+times })
}

func TestReapsWhatTheRuntimeHasForgotten(t *testing.T) {
	t.Parallel()
	n := newLAN(t).node()
	r, other := n.startRuntime("/run/first.sock"), n.startRuntime("/run/second.sock")
	other.ids.Store(&[]string{"others"})
	kept, plain, others := n.pod("kept", local), n.pod("plain", local), n.pod("others", local)
	before := n.Snapshot()
	n.pod("forgotten", local, 8080)
	n.up("--standalone", "--cri-socket=unix:///run/first.sock", "--cri-socket=/run/second.sock", "--cri-grace=1s")
	r.answers(t, &[]string{"kept", "forgotten"}, 1)
	r.answers(t, nil, 3)
	expect.Equal(t, "reaps while the runtime fails", n.agent.Metric("cleat_reaps_total"), 0)

	// What the runtime once listed outlasts the agent, and the loss of its file.
	n.Sh("rm /run/cleat/sandboxes.memo")
	n.awaitThat("grep forgotten /run/cleat/sandboxes.memo")
	n.agent.Kill()
	r.ids.Store(&[]string{"kept"})
	omitted := time.Now()
	n.up(n.flags...).awaitLog("event=reap container=forgotten")
	if took := time.Since(omitted); took < time.Second {
		t.Errorf("reaped after %v, within the grace", took)
	}
	expect.Contains(t, n.agent.Log(), "the runtime at /run/first.sock once listed its sandbox")
	r.answers(t, &[]string{"kept"}, 1)
	n.Unchanged(before)
	plain.TalksTo(kept)
	plain.TalksTo(others)
}
