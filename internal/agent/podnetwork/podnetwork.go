// Package podnetwork is what the agent does for a pod network of any kind: it holds the network's slot on the host, publishes
// the node, caches the cluster and writes the runtime's conflist.
package podnetwork

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/agent"
	"github.com/cleatnet/cleat/internal/agent/instance"
	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cni/subnetenv"
	"github.com/cleatnet/cleat/internal/ledger"
)

// Slot makes this agent the only one of its pod network. Snapshot.Overlay says which network that is.
type Slot struct {
	// Overlay is the network's record. It is valid from the start steps that are registered after TakeSlot.
	ledger.Overlay

	agent  *agent.Agent
	locks  *instance.Locks
	socket *agent.Socket
}

// TakeSlot registers the steps and the job that take and keep the slot. It may be called only during Setup.
func TakeSlot(a *agent.Agent) *Slot {
	s := &Slot{agent: a, locks: instance.NewLocks(a.Ledger)}
	job := a.AddJob(&agent.Job{Name: "overlay-socket", Round: s.keep, Every: agent.PollEvery, Required: true})
	a.OnStart(s.take)
	a.OnStop(s.release)
	// Each overlay has an agent of its own, so this runs whichever agent is the host's active one.
	a.AddTask(agent.Task{Run: job.Run, OnStandby: true, BeforeValidation: true})
	return s
}

// precedence ranks the overlay among the host's, for the native plugin to choose one.
func precedence(snapshot *agent.Snapshot, writesConflist bool) int {
	switch {
	case snapshot.AnswersPlugins:
		return instance.AnswersPlugins
	case writesConflist:
		return instance.WritesConflist
	case snapshot.Overlay.SubnetFile == subnetenv.DefaultPath:
		return instance.HasDefaultFile
	}
	return 0
}

// take also publishes the node that the last agent saved.
func (s *Slot) take() (err error) {
	own, book := *s.agent.Snapshot().Overlay, s.agent.Ledger
	own.Precedence = precedence(s.agent.Snapshot(), s.agent.Options.Network.WriteConflist)
	if own.Slot, err = s.locks.TakeSlot(own, s.agent.Options.Kubernetes); err != nil {
		return err
	}
	s.Overlay, s.socket = own, s.agent.NewSocket(agentapi.OverlaySocket(book.RunDir, own.Slot))
	previous, _ := book.WholeNode(own.Slot) // A corrupt file counts as none, since plugins cannot read it either.
	s.agent.Publish(func(now *agent.Snapshot) { now.Overlay, now.Previous = &own, previous })
	return nil
}

// keep is a round of the job overlay-socket. It puts back the overlay's locks, its record and its socket.
func (s *Slot) keep(ctx context.Context) error {
	if err := s.locks.Renew(); errors.Is(err, instance.ErrAnotherAgent) {
		s.agent.Stop(err)
		return err
	} else if err != nil {
		return err
	}
	if s.agent.Snapshot().InForce != nil {
		instance.Record(s.agent.Ledger, s.Overlay)
	}
	_, err := s.socket.Keep(ctx)
	return err
}

func (s *Slot) release() {
	if s.socket != nil {
		s.socket.Close()
	}
	s.locks.ReleaseAll()
}

// PublishNode asks for the firewall rules and the files of a node, unless it is the one that is wanted already.
func (s *Slot) PublishNode(node ledger.Node) {
	snapshot := s.agent.Snapshot()
	if node.Equal(snapshot.Wanted) {
		return
	} else if snapshot.InForce == nil {
		instance.Record(s.agent.Ledger, s.Overlay) // The record must be there before the node's file is.
	}
	s.agent.Publish(func(now *agent.Snapshot) { now.Wanted = &node })
}

// NotJoined is the answer to a question about the peers while there are no routes to them.
func NotJoined(a *agent.Agent) error {
	status := a.Status()
	reasons := slices.Concat(status.Unready, status.Troubles)
	causes := slices.DeleteFunc(slices.Clone(reasons), func(line string) bool { return slices.Contains(status.Consequences, line) })
	if len(causes) > 0 {
		reasons = causes
	}
	return fmt.Errorf("this node has not joined the cluster yet: %s", strings.Join(reasons, "; "))
}

// WatchRouting calls handle, which must not block, for each change of a link, address, neighbour, route or rule until ctx ends.
func WatchRouting(ctx context.Context, handle func(kernel.Event)) error {
	return kernel.Watch(ctx, unix.NETLINK_ROUTE, []int{
		unix.RTNLGRP_LINK, unix.RTNLGRP_NEIGH, unix.RTNLGRP_IPV4_IFADDR, unix.RTNLGRP_IPV6_IFADDR,
		unix.RTNLGRP_IPV4_ROUTE, unix.RTNLGRP_IPV6_ROUTE, unix.RTNLGRP_IPV4_RULE, unix.RTNLGRP_IPV6_RULE,
	}, handle)
}
