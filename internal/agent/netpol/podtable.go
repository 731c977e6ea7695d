package netpol

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/agent/netpol/enforce"
	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cluster"
	"github.com/cleatnet/cleat/internal/host/firewall/ruleset"
	"github.com/cleatnet/cleat/internal/ledger"
	"github.com/cleatnet/cleat/internal/policy"
	"github.com/cleatnet/cleat/internal/policy/nft"
)

// podTable is the table of policies inside one pod. The lock of secondary guards it.
type podTable struct {
	namespace  ledger.Sandbox
	interfaces []policy.Interface
	// ns is nil once the table is closed. Every use of tables must be inside it, since their socket is opened on demand.
	ns     *kernel.Namespace
	tables ruleset.Tables
	stop   context.CancelFunc
	// compiler is nil unless the table is known to hold what it has compiled, which was at the cluster's version.
	compiler *nft.PodCompiler
	version  int
	// scan says that the pod's conntrack entries may disagree with its rules.
	scan bool
	// counted has the counters of its denied packets as they were last read, by reason.
	counted map[string]uint64
}

// openTable starts to follow the changes to a pod's table, and the packets that it denies.
func (e *enforcer) openTable(namespace ledger.Sandbox) (*podTable, error) {
	t := &podTable{namespace: namespace, ns: ruleset.EnterPod(namespace), counted: map[string]uint64{}}
	if t.ns == nil {
		return nil, fmt.Errorf("its namespace is no longer at %s", namespace.Path)
	}
	var ctx context.Context
	ctx, t.stop = context.WithCancel(context.Background())
	var log *enforce.Log
	err := t.ns.Do(func() error {
		log, _ = enforce.OpenLog() // The loop below tries again, and reports a failure.
		return kernel.Watch(ctx, unix.NETLINK_NETFILTER, []int{unix.NFNLGRP_NFTABLES}, func(event kernel.Event) {
			if t.tables.Handle(event) {
				e.secondary.tablesJob.Wake()
			}
		})
	})
	go cluster.Persist(ctx, "the packets denied in "+namespace.Path, func(ctx context.Context) (err error) {
		if log == nil {
			if err = e.inPod(t, func() (err error) { log, err = enforce.OpenLog(); return err }); err != nil {
				return err
			}
		}
		defer func() { log = nil }()
		return log.Follow(ctx, func(packet enforce.DeniedPacket) { e.recordPodDrop(t, packet) })
	})
	if err != nil {
		t.close()
		return nil, err
	}
	return t, nil
}

var errClosed = errors.New("the pod has ended")

// inPod takes the lock of secondary, and runs fn inside the pod unless its table has been closed.
func (e *enforcer) inPod(t *podTable, fn func() error) error {
	e.secondary.mu.Lock()
	defer e.secondary.mu.Unlock()
	if t.ns == nil {
		return errClosed
	}
	return t.ns.Do(fn)
}

// close leaves the table in force.
func (t *podTable) close() {
	t.stop()
	t.tables.Close()
	t.ns.Close()
	t.ns = nil
}

func (t *podTable) hasVeth() bool {
	return slices.ContainsFunc(t.interfaces, func(i policy.Interface) bool { return i.HostLink != "" })
}

// loadPod brings one pod's table in line with the cluster. The caller holds the lock of secondary.
func (e *enforcer) loadPod(id string, found sandbox, settings policy.Settings) (err error) {
	s := &e.secondary
	if found.Unreachable {
		return nil
	} else if err := e.ledger.NotePodTable(ledger.PodTable{ContainerID: id, Sandbox: found.Namespace}); err != nil {
		return err
	}
	t := s.tables[id]
	if t == nil {
		if t, err = e.openTable(found.Namespace); err != nil {
			return err
		}
		s.tables[id] = t
	}
	t.interfaces = found.Interfaces
	return t.ns.Do(func() error {
		intact, certain := t.tables.Intact()
		repair := !intact && certain && t.compiler != nil
		if !intact {
			t.compiler = nil
		}
		change := e.compilePod(t, settings)
		if change.Empty() {
			return nil
		}
		err := t.tables.Write(change)
		if err != nil && !change.Replace {
			t.compiler = nil
			err = t.tables.Write(e.compilePod(t, settings))
		}
		if err != nil {
			t.compiler = nil
			return err
		} else if repair {
			e.repairs.Report(1, "put back the table of MultiNetworkPolicy in pod "+t.interfaces[0].Pod.String())
		}
		t.scan, s.scanHost = true, s.scanHost || t.hasVeth()
		return nil
	})
}

func (e *enforcer) compilePod(t *podTable, settings policy.Settings) ruleset.Change {
	e.mu.Lock()
	defer e.mu.Unlock()
	if t.compiler == nil {
		t.compiler = nft.NewPodCompiler(settings)
	} else if t.version == e.cluster.SecondaryVersion() {
		return ruleset.Change{}
	}
	t.version = e.cluster.SecondaryVersion()
	return t.compiler.Compile(e.cluster, t.interfaces)
}

// recordPodDrop records a packet that a pod's own table has denied.
func (e *enforcer) recordPodDrop(t *podTable, packet enforce.DeniedPacket) {
	var through *policy.Interface
	_ = e.inPod(t, func() error {
		name := packet.Link()
		if directionOf(packet) == policy.Egress {
			name = packet.OutputLink()
		}
		if at := slices.IndexFunc(t.interfaces, func(i policy.Interface) bool { return i.Name == name }); at >= 0 {
			through = &t.interfaces[at]
		}
		return nil
	})
	if through != nil {
		e.recordDropThrough(through, packet)
	}
}

// directionOf returns the direction that has denied a packet. A forged one is egress.
func directionOf(packet enforce.DeniedPacket) policy.Direction {
	if packet.Reason == string(policy.Ingress) || packet.Reason == nft.TrialPrefix+string(policy.Ingress) {
		return policy.Ingress
	}
	return policy.Egress
}

// vethOf returns the secondary interface for which the host has denied a packet, or nil if that was for the pod network.
func (e *enforcer) vethOf(packet enforce.DeniedPacket) *policy.Interface {
	e.mu.Lock()
	interfaces := e.cluster.Interfaces()
	e.mu.Unlock()
	if len(interfaces) == 0 {
		return nil
	}
	name, own := packet.Link(), packet.From.Address
	if directionOf(packet) == policy.Ingress {
		name, own = packet.OutputLink(), packet.To.Address
	}
	for _, i := range interfaces {
		if name != "" && i.HostLink == name || slices.Contains(i.Bridges, name) && slices.Contains(i.Addresses, own) {
			return &i
		}
	}
	return nil
}

// deniedInPods returns how many packets the pods' tables have denied for a reason. The count does not fall when a pod ends.
func (e *enforcer) deniedInPods(reason string) uint64 {
	s := &e.secondary
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, t := range s.tables {
		_ = t.ns.Do(func() error {
			now, err := t.tables.Counted(ruleset.Name{Text: nft.DeniedChain(reason)})
			if err != nil {
				return err
			} else if now < t.counted[reason] {
				t.counted[reason] = 0 // The table has been loaded anew.
			}
			s.denied[reason], t.counted[reason] = s.denied[reason]+now-t.counted[reason], now
			return nil
		})
	}
	return s.denied[reason]
}
