package agent

import (
	"context"
	"errors"
	"log/slog"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/agent/heal/cri"
	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/engine/attach"
	"github.com/cleatnet/cleat/internal/engine/cniconf"
	"github.com/cleatnet/cleat/internal/host/firewall/nft"
	"github.com/cleatnet/cleat/internal/host/firewall/ruleset"
	"github.com/cleatnet/cleat/internal/host/install"
	"github.com/cleatnet/cleat/internal/ledger"
)

// program is the agent's name in the event log.
const program = "cleatd"

// keeper is the jobs that keep a host true to its ledger, in a cluster or alone.
type keeper struct {
	*agent
	reaper, mender, restorer, firewall, lastPolicy, sandboxes, leftovers, diversions *job

	// rulesChanged is set by nftables' notices.
	rulesChanged atomic.Bool
	// elementsRead is cleared by those about the elements of Cleat's sets.
	elementsRead atomic.Bool
	// rangesChanged is set by those about the pod network's sets, unless they come from ownPort.
	rangesChanged atomic.Bool
	ownPort       atomic.Uint32
	rules         ruleState
	// backlog is the mender's latest for the job restorer. linksMended stays set until that has restored the rules.
	backlog     atomic.Pointer[attach.Backlog]
	linksMended atomic.Bool
	retry       *time.Timer
	// journalFile belongs to the job last-policy.
	journalFile ruleset.HeldJournal
}

func newKeeper(a *agent) *keeper {
	const gather = 30 * time.Millisecond
	k := &keeper{agent: a}
	// iptables-legacy sends no notices. It can be very large in a cluster, and seldom is on a single host.
	// The DaemonSet's agent is standalone too in the mode plugins.
	poll := a.resync / 2
	if a.standalone && a.hostRoot == "" {
		poll = min(poll, 500*time.Millisecond)
	}
	k.reaper = a.add(&job{name: "reaper", round: k.withEngine("attachment", k.reap), every: 10 * time.Second, gather: gather})
	k.mender = a.add(&job{name: "mender", round: k.withEngine("attachment", k.mend), every: 10 * time.Second, gather: gather})
	k.retry = time.AfterFunc(busyRetry, k.mender.wake)
	k.retry.Stop()
	k.restorer = a.add(&job{name: "restorer", round: k.withEngine("attachment", k.restore), every: time.Hour})
	k.firewall = a.add(&job{name: "firewall", round: k.withEngine("firewall", k.keepRules), every: poll, gather: gather, gates: !a.standalone && !a.uninstall})
	k.lastPolicy = a.add(&job{name: "last-policy", round: k.keepLastPolicy, every: 10 * time.Second, gather: gather})
	k.leftovers = a.add(&job{name: "leftovers", round: k.withEngine("attachment", k.sweepLeftovers), every: time.Minute})
	k.diversions = a.add(&job{name: "diversions", round: k.divert, every: time.Hour})
	census := &cri.SandboxList{Sockets: a.criSockets, Grace: a.criGrace, Ledger: a.ledger}
	k.sandboxes = a.add(&job{name: "sandboxes", every: min(a.criGrace/2, 10*time.Second), round: func(ctx context.Context) error {
		return k.withEngine("attachment", func(engine *attach.Engine) error { return census.Take(ctx, engine.ReapContainer) })(ctx)
	}})
	return k
}

// run keeps the host until ctx ends.
func (k *keeper) run(ctx context.Context) error {
	defer k.journalFile.Close()
	jobs := []*job{k.reaper, k.mender, k.restorer, k.lastPolicy, k.sandboxes, k.leftovers, k.diversions}
	if k.network != nil {
		k.runAll(ctx, jobs...) // The overlay has the job firewall, and the notices, whether or not the agent keeps the host.
		return nil
	}
	return k.keep(ctx, append(jobs, k.firewall)...)
}

// keep follows the kernel's notices and runs jobs, until ctx ends.
func (k *keeper) keep(ctx context.Context, jobs ...*job) error {
	groups := []int{
		unix.RTNLGRP_LINK, unix.RTNLGRP_NSID, unix.RTNLGRP_TC, unix.RTNLGRP_IPV4_IFADDR, unix.RTNLGRP_IPV6_IFADDR,
		unix.RTNLGRP_IPV4_ROUTE, unix.RTNLGRP_IPV6_ROUTE, unix.RTNLGRP_IPV4_NETCONF, unix.RTNLGRP_IPV6_NETCONF,
		unix.RTNLGRP_IPV4_RULE, unix.RTNLGRP_IPV6_RULE,
	}
	if err := kernel.Watch(ctx, unix.NETLINK_ROUTE, groups, k.heed); err != nil {
		return err
	}
	if err := kernel.Watch(ctx, unix.NETLINK_NETFILTER, []int{unix.NFNLGRP_NFTABLES}, k.heedRules); err != nil {
		slog.Info("this kernel has no nftables to watch", "error", err)
	}
	k.runAll(ctx, jobs...)
	return nil
}

func (k *keeper) heed(notice kernel.Event) {
	// The rules of firewalld's zone name some of the host's addresses. The timer's next round is soon enough.
	if notice.Type == unix.RTM_NEWADDR && len(notice.Data) >= unix.SizeofIfAddrmsg && notice.Data[3] != unix.RT_SCOPE_LINK {
		k.rulesChanged.Store(true)
	}
	// Published ports follow the host's rules for its own addresses.
	if notice.Type == unix.RTM_NEWRULE || notice.Type == unix.RTM_DELRULE {
		k.rulesChanged.Store(true)
		k.firewall.wake()
	}
	switch notice.Type {
	case unix.RTM_DELLINK, unix.RTM_DELNSID, kernel.Overrun:
		k.reaper.wake()
		k.mender.wake()
	case unix.RTM_NEWLINK, unix.RTM_DELADDR, unix.RTM_DELROUTE, unix.RTM_DELQDISC, unix.RTM_DELTFILTER, unix.RTM_NEWNETCONF, unix.RTM_NEWRULE, unix.RTM_DELRULE:
		k.mender.wake()
	}
}

func (k *keeper) heedRules(notice kernel.Event) {
	id, found := nft.TableOf(notice)
	if nft.ChangesElements(notice) || notice.Type == kernel.Overrun {
		k.elementsRead.Store(false)
	}
	if nft.ChangesRanges(notice) && notice.Sender != k.ownPort.Load() || notice.Type == kernel.Overrun {
		k.rangesChanged.Store(true)
	}
	if found && !id.IsPolicy() || notice.Type == kernel.Overrun {
		k.rulesChanged.Store(true)
		k.firewall.wake()
	}
	if id.IsPolicy() || notice.Type == kernel.Overrun {
		k.lastPolicy.wake()
	}
	// The rules of macspoofchk are parts of the attachments' links.
	if id == nft.Spoof || notice.Type == kernel.Overrun {
		k.mender.wake()
	}
}

// withEngine gives each round an engine of its own, as each call of a plugin has. Its repairs count for part.
func (a *agent) withEngine(part string, round func(*attach.Engine) error) func(context.Context) error {
	return func(context.Context) error {
		engine, err := attach.New(a.ledger, program)
		if err != nil {
			return err
		}
		defer engine.Close()
		engine.RetryAfter = 5 * time.Second
		engine.Observe = func(event ledger.Event) bool {
			switch event.Kind {
			case ledger.Reaped:
				a.metrics.reaps.Inc()
			case ledger.Restored:
				a.metrics.repairs.WithLabelValues(part).Inc()
			default:
			}
			return a.journal.record(event)
		}
		defer engine.Finish()
		return round(engine)
	}
}

func (k *keeper) reap(engine *attach.Engine) error {
	if more := engine.Sweep(); more {
		k.reaper.wake()
	}
	if k.network == nil || k.network.inForce.Load() == nil {
		return nil
	}
	var err error
	for slot := range ledger.Slots {
		if node, _ := k.ledger.LocalNode(slot); node != nil && len(node.Subnets) > 0 {
			err = errors.Join(err, engine.RetireGateways(node.Networks, node.Subnets))
		}
	}
	return err
}

// busyRetry is how soon the mender returns to an attachment that had a call in flight.
const busyRetry = time.Second

// mend leaves all that can wait for another program to the job restorer, so that a hung one delays no link's repair.
func (k *keeper) mend(engine *attach.Engine) error {
	backlog, err := engine.RepairLinks()
	if backlog.Repaired {
		k.linksMended.Store(true)
	}
	if backlog.Busy {
		k.retry.Reset(busyRetry)
	}
	k.backlog.Store(&backlog)
	k.restorer.wake()
	return err
}

func (k *keeper) restore(engine *attach.Engine) error {
	backlog := k.backlog.Load()
	if backlog == nil {
		return nil
	}
	mended := k.linksMended.Swap(false)
	busy, err := engine.RepairRest(*backlog, mended)
	if err != nil && mended {
		k.linksMended.Store(true)
	}
	if busy {
		k.retry.Reset(busyRetry)
	}
	return err
}

// sweepLeftovers leaves a host alone that has Cleat's package, but still runs other plugins.
func (k *keeper) sweepLeftovers(engine *attach.Engine) error {
	if k.standalone && !k.ledger.Exists() && !install.Has(k.binDir) {
		return nil
	}
	return engine.SweepLeftovers(cniconf.Load(k.confDir, k.binDir, k.examine).Stores())
}

// divert keeps package upgrades off the plugins that the DaemonSet has installed. Its installer cannot reach the host's dpkg.
func (k *keeper) divert(context.Context) error {
	if k.hostRoot == "" || k.uninstall {
		return nil
	}
	diverted, err := install.Divert(k.binDir)
	if diverted {
		slog.Info("diverted the plugins with dpkg-divert", "directory", k.binDir)
	}
	return err
}
