package netpol

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"reflect"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/cleatnet/cleat/internal/agent"
	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/cluster/multinet"
	"github.com/cleatnet/cleat/internal/host/firewall/ruleset"
	"github.com/cleatnet/cleat/internal/ledger"
	"github.com/cleatnet/cleat/internal/policy"
	"github.com/cleatnet/cleat/internal/policy/source"
)

// secondary is the enforcement of MultiNetworkPolicy. In a cluster without that kind it reads and makes nothing.
type secondary struct {
	tablesJob, addressesJob *agent.Job
	// served says that the cluster has the kind, and settled that the ledger has been read since that was learned.
	served, settled atomic.Bool
	// heard says that served is from the API server, and woken is the cluster's version at the jobs' last wake-up. The
	// enforcer's lock guards both.
	heard bool
	woken int
	// publishing keeps an older list of a pod's addresses from overtaking a newer one.
	publishing sync.Mutex

	// mu guards the rest. It is taken before the enforcer's lock.
	mu sync.Mutex
	// known is nil until the ledger has been read for the kind.
	known  sandboxes
	tables map[string]*podTable
	// version is the cluster's, as of the last load. No pod's table is older.
	version int
	// stopped says that the agent is ending.
	stopped bool
	// scanHost says that the host's conntrack entries may disagree with the rules of secondary veths.
	scanHost bool
	// denied counts the packets that the pods' tables have denied, by reason.
	denied map[string]uint64
}

func (e *enforcer) setUpSecondary() {
	a, s := e.agent, &e.secondary
	s.tables, s.denied = map[string]*podTable{}, map[string]uint64{}
	// Until the API server says otherwise, so that this agent's first load keeps the last one's rules for secondary veths.
	s.served.Store(e.ledger.PolicesSecondary())
	s.tablesJob = a.AddJob(&agent.Job{Name: "policy-interfaces", Round: e.syncSecondary, Every: 2 * time.Second,
		Debounce: 20 * time.Millisecond})
	s.addressesJob = a.AddJob(&agent.Job{Name: "policy-addresses", Every: agent.CompareEvery, Debounce: 20 * time.Millisecond,
		Round: func(ctx context.Context) error { return e.publish(ctx, nil) }})
	a.Handle(agentapi.AdmitInterfaces, agent.WithBody(func(ctx context.Context, parent ledger.Key) (struct{}, error) {
		return struct{}{}, e.admitInterfaces(ctx, parent)
	}))
}

// secondaryChanged reports whether noteSecondary has anything to do. The caller holds the enforcer's lock.
func (e *enforcer) secondaryChanged() bool {
	served := e.feed.Serves(source.MultiNetworkPolicy{}.Kind())
	return served != e.secondary.served.Load() || served && e.cluster.SecondaryVersion() != e.secondary.woken
}

// noteSecondary tells the plugins whether the cluster has the kind, and wakes the jobs after a change. The caller
// holds the enforcer's lock, and the feed has been listed.
func (e *enforcer) noteSecondary() {
	s, served := &e.secondary, e.feed.Serves(source.MultiNetworkPolicy{}.Kind())
	changed := s.served.Swap(served) != served || !s.heard
	if s.heard = true; changed {
		s.settled.Store(false)
		_ = e.ledger.SetNoSecondaryPolicy(!served) // The job tries again, and reports a failure.
	}
	if version := e.cluster.SecondaryVersion(); changed || served && version != s.woken {
		s.woken = version
		s.tablesJob.Wake()
		s.addressesJob.Wake()
	}
}

// readInterfaces gives the cluster this node's interfaces on secondary networks. The caller holds the lock of secondary.
func (e *enforcer) readInterfaces() (err error) {
	s := &e.secondary
	var found sandboxes
	served := s.served.Load()
	if served {
		before := s.known
		if before == nil {
			before = sandboxes{}
			if e.ledger.LoadCache(sandboxesCache, &before); e.agent.Snapshot().MultiNetwork {
				before.addCached(multinet.DefaultCache)
			}
		}
		if found, err = findSandboxes(e.ledger, before); err != nil {
			return err
		} else if !reflect.DeepEqual(found, s.known) || !e.ledger.HasCache(sandboxesCache) {
			e.ledger.StoreCache(sandboxesCache, found)
		}
	} else {
		err = e.ledger.DropCache(sandboxesCache)
	}
	s.known = found
	e.mu.Lock()
	defer e.mu.Unlock()
	e.cluster.SetInterfaces(found.interfaces())
	if settled := s.heard && served == s.served.Load(); s.settled.Swap(settled) != settled {
		s.addressesJob.Wake()
	}
	return err
}

// readFirstInterfaces is readInterfaces for an agent that has yet to load its tables.
func (e *enforcer) readFirstInterfaces() error {
	s := &e.secondary
	if !s.served.Load() || s.settled.Load() {
		return nil
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	return e.readInterfaces()
}

// syncSecondary is a round of the job policy-interfaces.
func (e *enforcer) syncSecondary(context.Context) error {
	s := &e.secondary
	if !s.served.Load() && s.settled.Load() {
		return e.ledger.SetNoSecondaryPolicy(true) // The ledger may have been lost.
	}
	s.mu.Lock()
	failed, err := e.loadSecondary()
	s.mu.Unlock()
	if agent.IsWaiting(err) {
		return err
	}
	err = errors.Join(err, e.cutSecondary())
	for _, id := range slices.Sorted(maps.Keys(failed)) {
		err = errors.Join(err, failed[id])
	}
	return err
}

// loadSecondary brings the rules of all secondary interfaces in line with the cluster. One pod's failure holds up no other, and is
// returned under its container's ID. The caller holds the lock of secondary.
func (e *enforcer) loadSecondary() (failed map[string]error, _ error) {
	s := &e.secondary
	if s.stopped {
		return nil, agent.Waiting("the next agent")
	} else if err := e.readInterfaces(); err != nil {
		return nil, err
	}
	e.mu.Lock()
	_ = e.sync() // The job policy reports a failure.
	loaded, settings := e.compiler != nil, e.settings
	s.version = e.cluster.SecondaryVersion()
	e.mu.Unlock()
	if !loaded {
		return nil, agent.Blocked("the rules of NetworkPolicy")
	} else if !s.served.Load() {
		s.known = nil
	}
	err := errors.Join(e.ledger.SetNoSecondaryPolicy(!s.served.Load()), e.closeTables())
	failed = map[string]error{}
	for id, found := range s.known {
		if loadErr := e.loadPod(id, found, settings); loadErr != nil {
			failed[id] = fmt.Errorf("MultiNetworkPolicy is not in force in pod %s: %w", found.Interfaces[0].Pod, loadErr)
		}
	}
	if err != nil {
		s.settled.Store(false)
	}
	return failed, err
}

// closeTables lets go of the namespaces that need no table or cannot be entered again, since the agent would keep them alive.
func (e *enforcer) closeTables() (err error) {
	s := &e.secondary
	for id, table := range s.tables {
		if found := s.known[id]; found.Unreachable || found.Namespace != table.namespace {
			table.close()
			delete(s.tables, id)
			// A DEL may have removed the note just before this agent's last write.
			err = errors.Join(err, e.ledger.NotePodTable(ledger.PodTable{ContainerID: id, Sandbox: table.namespace}))
			s.scanHost = s.scanHost || table.hasVeth()
		}
	}
	for _, noted := range e.ledger.PodTables() {
		if _, needed := s.known[noted.ContainerID]; !needed {
			err = errors.Join(err, ruleset.RemoveFromPod(e.ledger, noted.ContainerID))
		}
	}
	return err
}

// stopSecondary leaves the pods' tables in force.
func (e *enforcer) stopSecondary() {
	s := &e.secondary
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, table := range s.tables {
		table.close()
	}
	s.stopped, s.tables = true, nil
}

// admitInterfaces returns once the rules of a parent's recorded members are in the kernel, and their addresses are published.
func (e *enforcer) admitInterfaces(ctx context.Context, key ledger.Key) error {
	s := &e.secondary
	if err := e.await(ctx); err != nil || !s.served.Load() {
		return err
	}
	parent, err := e.ledger.Load(key.Tag())
	if parent == nil || parent.Group() == nil || parent.Pod.Namespace == "" {
		return err
	}
	if e.hasNewInterface(parent) {
		_, identified := e.identify(ctx, parent.Pod)
		if err := identified(); err != nil {
			return err
		}
	}
	s.mu.Lock()
	failed, err := e.loadSecondary()
	if found, known := s.known[key.ContainerID]; err == nil && s.served.Load() && (!known || found.Unreachable) {
		err = fmt.Errorf("cleatd cannot enter the pod's namespace at %s", parent.Sandbox.Path)
	}
	s.mu.Unlock()
	s.tablesJob.Wake() // The job cuts connections, which no new pod must wait for.
	if err := errors.Join(err, failed[key.ContainerID]); err != nil {
		return err
	}
	return e.publish(ctx, &parent.Pod)
}

// hasNewInterface reports whether a parent lists an interface whose plugins have yet to run.
func (e *enforcer) hasNewInterface(parent *ledger.Record) bool {
	group := parent.Group()
	for i, member := range group.Members {
		if group.Secondary(i) && member.Result == nil {
			record, _ := e.ledger.Load(member.Tag())
			return record == nil || member.Key == parent.Key
		}
	}
	return false
}

// publish tells the other nodes the addresses of this node's pods, or of only one. A new pod does not start until that is done, so
// they never take it for the last holder of its address alone.
func (e *enforcer) publish(ctx context.Context, only *ledger.Pod) (err error) {
	s := &e.secondary
	if !s.settled.Load() && only == nil {
		return nil
	}
	e.mu.Lock()
	pods := e.cluster.Unpublished()
	e.mu.Unlock()
	for _, pod := range pods {
		if only == nil || only.Namespace == pod.Namespace && only.Name == pod.Name {
			err = errors.Join(err, e.publishPod(ctx, pod))
		}
	}
	return err
}

func (e *enforcer) publishPod(ctx context.Context, pod *policy.Pod) error {
	e.secondary.publishing.Lock()
	defer e.secondary.publishing.Unlock()
	e.mu.Lock()
	addresses := e.cluster.SecondaryOf(pod)
	e.mu.Unlock()
	ctx, cancel := context.WithTimeout(ctx, agentapi.Timeout/2)
	defer cancel()
	return e.feed.Publish(ctx, pod.Pod, addresses)
}
