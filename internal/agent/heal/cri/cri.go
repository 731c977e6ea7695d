// Package cri finds the sandboxes that their runtime has forgotten, and so will never send a DEL for.
package cri

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"
	api "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/cleatnet/cleat/internal/ledger"
)

var defaultSockets = []string{
	"/run/containerd/containerd.sock", "/run/k3s/containerd/containerd.sock", "/run/crio/crio.sock", "/run/cri-dockerd.sock",
}

// SandboxList compares the ledger with the runtimes' lists of sandboxes. A sandbox counts as forgotten only if
// the same socket has listed it before, so the containers of Podman and ctr, which no socket lists, are safe.
type SandboxList struct {
	// Sockets defaults to the usual ones.
	Sockets []string
	// Grace is how long a runtime must keep omitting a sandbox before that counts as dead.
	Grace  time.Duration
	Ledger *ledger.Ledger

	// omittedSince has when each sandbox was first omitted.
	omittedSince map[string]time.Time
	// listedBy is a copy of the cache, in case its file is deleted.
	listedBy map[string]string
}

// cacheName names the cache of which socket listed each sandbox. It is a file because a crash of the runtime ends the agent too.
const cacheName = "sandboxes"

// Compare asks each runtime once, and calls markDead for each sandbox that its runtime has forgotten.
func (l *SandboxList) Compare(ctx context.Context, markDead func(containerID, evidence string) error) error {
	records, err := l.Ledger.Records()
	if err != nil {
		return err
	}
	var saved map[string]string
	before := l.listedBy
	if l.Ledger.LoadCache(cacheName, &saved) {
		before = saved
	}
	listedBy := map[string]string{}
	for _, record := range records {
		listedBy[record.ContainerID] = before[record.ContainerID]
	}
	omittedSince, sockets := map[string]time.Time{}, l.Sockets
	if len(sockets) == 0 {
		sockets = defaultSockets
	}
	for _, socket := range sockets {
		if _, statErr := os.Stat(socket); len(listedBy) == 0 || statErr != nil && len(l.Sockets) == 0 {
			continue
		}
		listed, listErr := list(ctx, socket)
		// Docker's containerd has no CRI, and a runtime that is down proves nothing.
		if listErr != nil && len(l.Sockets) > 0 {
			err = errors.Join(err, fmt.Errorf("list the sandboxes at %s: %w", socket, listErr))
		}
		for id, lister := range listedBy {
			switch since, again := l.omittedSince[id]; {
			case listed[id]:
				listedBy[id] = socket
			case lister != socket || listErr != nil:
			case !again:
				omittedSince[id] = time.Now()
			default:
				if omittedSince[id] = since; time.Since(since) >= l.Grace {
					omitted := time.Since(since).Round(time.Second)
					evidence := fmt.Sprintf("the runtime at %s once listed its sandbox, and has omitted it for %v", socket, omitted)
					err = errors.Join(err, markDead(id, evidence))
				}
			}
		}
	}
	maps.DeleteFunc(listedBy, func(_, socket string) bool { return socket == "" })
	if l.omittedSince, l.listedBy = omittedSince, listedBy; !maps.Equal(listedBy, saved) {
		l.Ledger.StoreCache(cacheName, listedBy)
	}
	return err
}

func list(ctx context.Context, socket string) (map[string]bool, error) {
	conn, err := grpc.NewClient("unix:"+socket,
		grpc.WithTransportCredentials(insecure.NewCredentials()), grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(64<<20)))
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	ctx, cancel := context.WithTimeout(ctx, 10*time.Second)
	defer cancel()
	var answer api.ListPodSandboxResponse
	// containerd before 1.6 has the same messages under the older name.
	for _, version := range []string{"v1", "v1alpha2"} {
		err = conn.Invoke(ctx, "/runtime."+version+".RuntimeService/ListPodSandbox", new(api.ListPodSandboxRequest), &answer)
		if status.Code(err) != codes.Unimplemented {
			break
		}
	}
	ids := map[string]bool{}
	for _, sandbox := range answer.Items {
		ids[sandbox.Id] = true
	}
	return ids, err
}
