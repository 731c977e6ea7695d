// Package heal keeps the host true to the ledger. It repairs attachments and firewall rules, and reaps dead attachments.
package heal

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/agent"
	"github.com/cleatnet/cleat/internal/agent/heal/cri"
	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/engine/attach"
	"github.com/cleatnet/cleat/internal/engine/cniconf"
	"github.com/cleatnet/cleat/internal/host/firewall/nft"
	"github.com/cleatnet/cleat/internal/host/install"
	"github.com/cleatnet/cleat/internal/ledger"
)

// keeper is the feature.
type keeper struct {
	examine       cniconf.Examiner
	resyncSeconds int
	criGrace      time.Duration

	agent       *agent.Agent
	options     *agent.Options
	ledger      *ledger.Ledger
	attachments agent.Repairs

	reaper, mender, restorer, firewall, sandboxes, leftovers, diversions *agent.Job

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
}

// New returns the feature. It needs examine to find the lease stores and ranges of the host's networks.
func New(examine cniconf.Examiner) agent.Feature { return &keeper{examine: examine} }

func (k *keeper) Flags(flags *agent.Flags) {
	flags.IntVar(&k.resyncSeconds, "iptables-resync", 5, "restore rules in iptables-legacy within this many `seconds`")
	flags.DurationVar(&k.criGrace, "cri-grace", time.Minute, "how long the runtime must omit a sandbox before it counts as dead")
	flags.Check(func() error {
		return cmp.Or(
			agent.Within("--iptables-resync", k.resyncSeconds, 1, 86400),
			agent.Within("--cri-grace", k.criGrace, time.Second, 24*time.Hour),
		)
	})
}

func (k *keeper) Setup(a *agent.Agent) error {
	k.agent, k.options, k.ledger, k.attachments = a, a.Options, a.Ledger, a.Repairs("attachment")
	k.addJobs()
	a.OnChange(k.handleSnapshot)
	a.OnScrape(k.collect, attachmentsGauge, freeGauge)

	hostJobs := []*agent.Job{k.reaper, k.mender, k.restorer, k.sandboxes, k.leftovers, k.diversions}
	if !a.Options.JoinsCluster() {
		a.AddTask(agent.Task{Run: func(ctx context.Context) error { return k.watchAndRun(ctx, append(hostJobs, k.firewall)...) }})
		return nil
	}
	// A pod network needs its firewall rules even while another agent is the active one.
	a.AddTask(agent.Task{OnStandby: true, Run: func(ctx context.Context) error { return k.watchAndRun(ctx, k.firewall) }})
	a.AddTask(agent.Task{Run: func(ctx context.Context) error {
		agent.RunJobs(ctx, hostJobs...)
		return nil
	}})
	return nil
}

func (k *keeper) addJobs() {
	const debounce = 30 * time.Millisecond
	a, withEngine := k.agent, k.attachments.WithEngine
	k.reaper = a.AddJob(&agent.Job{Name: "reaper", Round: withEngine(k.reap), Every: 10 * time.Second, Debounce: debounce})
	k.mender = a.AddJob(&agent.Job{Name: "mender", Round: withEngine(k.mend), Every: 10 * time.Second, Debounce: debounce})
	k.retry = time.AfterFunc(busyRetry, k.mender.Wake)
	k.retry.Stop()
	k.restorer = a.AddJob(&agent.Job{Name: "restorer", Round: withEngine(k.restore), Every: time.Hour})
	k.firewall = a.AddJob(&agent.Job{
		Name: "firewall", Round: a.Repairs("firewall").WithEngine(k.keepRules), Debounce: debounce,
		Every: pollInterval(a.Options, time.Duration(k.resyncSeconds)*time.Second), Required: a.Options.JoinsCluster(),
	})
	k.leftovers = a.AddJob(&agent.Job{Name: "leftovers", Round: withEngine(k.sweepLeftovers), Every: time.Minute})
	k.diversions = a.AddJob(&agent.Job{Name: "diversions", Round: k.divert, Every: time.Hour})
	sandboxes := &cri.SandboxList{Sockets: a.Options.CRISockets, Grace: k.criGrace, Ledger: a.Ledger}
	k.sandboxes = a.AddJob(&agent.Job{Name: "sandboxes", Every: min(k.criGrace/2, 10*time.Second), Round: func(ctx context.Context) error {
		return withEngine(func(engine *attach.Engine) error { return sandboxes.Take(ctx, engine.ReapContainer) })(ctx)
	}})
}

// pollInterval returns how often to look at iptables-legacy, which sends no events. Its tables can be very large in a
// cluster, and seldom are on a single host. A standalone agent with --host-root is a DaemonSet's, and so in a cluster.
func pollInterval(o *agent.Options, resync time.Duration) time.Duration {
	if o.Standalone && o.HostRoot == "" {
		return min(resync/2, 500*time.Millisecond)
	}
	return resync / 2
}

// watchAndRun follows the kernel's events and runs jobs, until ctx ends.
func (k *keeper) watchAndRun(ctx context.Context, jobs ...*agent.Job) error {
	groups := []int{
		unix.RTNLGRP_LINK, unix.RTNLGRP_NSID, unix.RTNLGRP_TC, unix.RTNLGRP_IPV4_IFADDR, unix.RTNLGRP_IPV6_IFADDR,
		unix.RTNLGRP_IPV4_ROUTE, unix.RTNLGRP_IPV6_ROUTE, unix.RTNLGRP_IPV4_NETCONF, unix.RTNLGRP_IPV6_NETCONF,
		unix.RTNLGRP_IPV4_RULE, unix.RTNLGRP_IPV6_RULE,
	}
	if err := kernel.Watch(ctx, unix.NETLINK_ROUTE, groups, k.heed); err != nil {
		return err
	}
	if err := k.agent.WatchNFTables(ctx, k.heedRules); err != nil {
		slog.Info("this kernel has no nftables to watch", "error", err)
	}
	agent.RunJobs(ctx, jobs...)
	return nil
}

func (k *keeper) handleSnapshot(before, now *agent.Snapshot) {
	if now.SocketsRestored != before.SocketsRestored {
		k.rulesChanged.Store(true) // A full round puts back the firewall's files in the run directory.
		k.firewall.Wake()
	}
	if now.Wanted != before.Wanted {
		k.firewall.Wake()
	}
	if now.InForce != before.InForce {
		k.reaper.Wake()
	}
}

func (k *keeper) heed(notice kernel.Event) {
	// The rules of firewalld's zone name some of the host's addresses. The timer's next round is soon enough.
	if notice.Type == unix.RTM_NEWADDR && len(notice.Data) >= unix.SizeofIfAddrmsg && notice.Data[3] != unix.RT_SCOPE_LINK {
		k.rulesChanged.Store(true)
	}
	// Published ports follow the host's rules for its own addresses.
	if notice.Type == unix.RTM_NEWRULE || notice.Type == unix.RTM_DELRULE {
		k.rulesChanged.Store(true)
		k.firewall.Wake()
	}
	switch notice.Type {
	case unix.RTM_DELLINK, unix.RTM_DELNSID, kernel.Overrun:
		k.reaper.Wake()
		k.mender.Wake()
	case unix.RTM_NEWLINK, unix.RTM_DELADDR, unix.RTM_DELROUTE, unix.RTM_DELQDISC, unix.RTM_DELTFILTER, unix.RTM_NEWNETCONF, unix.RTM_NEWRULE, unix.RTM_DELRULE:
		k.mender.Wake()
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
		k.firewall.Wake()
	}
	// The rules of macspoofchk are parts of the attachments' links.
	if id == nft.Spoof || notice.Type == kernel.Overrun {
		k.mender.Wake()
	}
}

func (k *keeper) reap(engine *attach.Engine) error {
	if more := engine.Sweep(); more {
		k.reaper.Wake()
	}
	if k.agent.Snapshot().InForce == nil {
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
	k.restorer.Wake()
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
	if k.options.Standalone && !k.ledger.Exists() && !install.Has(k.options.BinDir) {
		return nil
	}
	return engine.SweepLeftovers(cniconf.Load(k.options.ConfDir, k.options.BinDir, k.examine).Stores())
}

// divert keeps package upgrades off the plugins that the DaemonSet has installed. Its installer cannot reach the host's dpkg.
func (k *keeper) divert(context.Context) error {
	if k.options.HostRoot == "" || k.options.Uninstall {
		return nil
	}
	diverted, err := install.Divert(k.options.BinDir)
	if diverted {
		slog.Info("diverted the plugins with dpkg-divert", "directory", k.options.BinDir)
	}
	return err
}
