package agent

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"path/filepath"
	"slices"
	"strings"

	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/base/filelock"
	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cni/subnetenv"
	"github.com/cleatnet/cleat/internal/ledger"
)

// slot makes the agent the only one of its overlay. A host can have several, each with an agent of its own.
type slot struct {
	*agent
	own    ledger.Overlay
	locks  map[ledger.AgentLock]*filelock.Lock
	socket *socket
	// partial says that an uninstaller leaves other overlays on the host.
	partial bool
}

// The precedence of an overlay is that of the first of these which applies.
const (
	answersPlugins = 3 - iota
	writesConflist
	hasDefaultFile
)

func newSlot(a *agent) *slot {
	s := &slot{agent: a, locks: map[ledger.AgentLock]*filelock.Lock{}}
	s.own.SubnetFile, _ = filepath.Abs(a.subnetFile)
	s.own.Store = "etcd " + strings.Join(slices.Sorted(slices.Values(a.etcd.Endpoints)), ",") + " " + a.etcd.Prefix
	if a.kubernetes {
		s.own.Store = strings.Join([]string{"kubernetes", a.access.Server, a.access.Kubeconfig, a.annotationPrefix}, " ")
	}
	switch {
	case a.enforcer != nil || a.multiNetwork:
		s.own.Precedence = answersPlugins
	case a.writeConflist:
		s.own.Precedence = writesConflist
	case s.own.SubnetFile == subnetenv.DefaultPath:
		s.own.Precedence = hasDefaultFile
	}
	return s
}

// find returns the record of this agent's overlay, if the host has had it.
func (s *slot) find() (ledger.Overlay, bool) {
	all := s.ledger.Overlays()
	i := slices.IndexFunc(all, func(one ledger.Overlay) bool { return one.SubnetFile == s.own.SubnetFile })
	if i < 0 {
		i = slices.IndexFunc(all, func(one ledger.Overlay) bool { return one.Store == s.own.Store })
	}
	if i < 0 {
		return ledger.Overlay{}, false
	}
	return all[i], true
}

// candidates returns the slots that the overlay may take, the best first.
func (s *slot) candidates() (slots []ledger.Slot) {
	if known, found := s.find(); found {
		return []ledger.Slot{known.Slot}
	}
	installed := s.ledger.InstalledOverlays()
	env, _ := subnetenv.Read(s.subnetFile)
	for number := range ledger.Slots {
		node, _ := s.ledger.LocalNode(number)
		switch recorded := slices.ContainsFunc(installed, func(one ledger.Overlay) bool { return one.Slot == number }); {
		case !recorded && node == nil:
			slots = append(slots, number)
		case !recorded && (slices.Equal(node.Subnets, env.Subnets) || number == 0 && s.own.SubnetFile == subnetenv.DefaultPath):
			slots = slices.Insert(slots, 0, number) // The record is lost, or the first release wrote none.
		case recorded && node == nil && len(installed) == 1:
			slots = slices.Insert(slots, 0, number) // The host's one agent has other flags since the last boot.
		}
	}
	return slots
}

// take fails if another agent runs the same overlay. It writes no record yet, since a bad configuration must change nothing.
func (s *slot) take() error {
	if err := s.lock(ledger.NamedAgent(s.own.SubnetFile), ledger.NamedAgent(s.own.Store)); err != nil {
		return err
	}
	err := fmt.Errorf("this host has %d overlays already, which is the limit; remove one with --uninstall and its --subnet-file", ledger.Slots)
	for _, s.own.Slot = range s.candidates() {
		if err = s.lock(ledger.OverlayAgent(s.own.Slot)); !errors.Is(err, errAnotherAgent) {
			break
		}
	}
	if err == nil && s.kubernetes {
		err = s.lock(ledger.KubernetesAgent(s.own.Slot))
	}
	return err
}

// lock takes locks, unless the agent holds them in a file that still exists.
func (s *slot) lock(wanted ...ledger.AgentLock) error {
	for _, which := range wanted {
		held := s.locks[which]
		if err := s.duty.keepLock(&held, which); err != nil {
			return err
		}
		s.locks[which] = held
	}
	return nil
}

// keepFiles is a round of the job overlay-socket. It puts back the locks, the record, and the socket at which this overlay is asked about.
func (s *slot) keepFiles(ctx context.Context) error {
	for which := range s.locks {
		if err := s.lock(which); errors.Is(err, errAnotherAgent) {
			s.stop(err)
		} else if err != nil {
			return err
		}
	}
	if s.network.inForce.Load() != nil {
		s.record()
	}
	former := s.socket
	if former != nil && !former.deleted() {
		return nil
	}
	opened, err := openSocket(ctx, agentapi.OverlaySocket(s.ledger.RunDir, s.own.Slot), s.answer)
	if err != nil {
		return err
	}
	if s.socket = opened; former != nil {
		former.close()
		s.keeper.rulesChanged.Store(true)
		s.keeper.firewall.wake()
	}
	return nil
}

// record lets the next agent find the slot. A disk that takes no writes must not cost the node its network.
func (s *slot) record() {
	own := s.own
	host, err := kernel.OwnIdentity()
	if own.Joined = ledger.NewEpoch(host); err == nil {
		own.Joined.ID = "" // It is the boot that counts, and a random ID would have the file written every time.
		err = s.ledger.SetOverlay(own)
	}
	if err != nil {
		slog.Debug("could not record the overlay", "error", err)
	}
}

// others returns the slots of the host's other overlays.
func (s *slot) others() (slots []ledger.Slot) {
	for number := range ledger.Slots {
		if node, _ := s.ledger.LocalNode(number); number != s.own.Slot && (node != nil || s.ledger.AgentHolds(ledger.OverlayAgent(number))) {
			slots = append(slots, number)
		}
	}
	return slots
}

// refuseOverlap keeps an overlay from taking the routes of one that is in force already.
func (s *slot) refuseOverlap(ranges []netip.Prefix) error {
	for _, number := range s.others() {
		node, _ := s.ledger.LocalNode(number)
		if node == nil {
			continue
		}
		for _, theirs := range node.Networks {
			if slices.ContainsFunc(ranges, theirs.Overlaps) {
				return fmt.Errorf("another overlay of this host has %s; give each a network of its own, or remove that one with --uninstall and its --subnet-file", theirs)
			}
		}
	}
	return nil
}

func (s *slot) close() {
	if s.socket != nil {
		s.socket.close()
	}
	for which, held := range s.locks {
		held.Release()
		delete(s.locks, which)
	}
}
