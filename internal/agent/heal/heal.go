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

// healer is the feature. Its jobs' names are values of the metrics' label "job", and so differ from its fields' names.
type healer struct {
	examine       cniconf.Examiner
	resyncSeconds int
	criGrace      time.Duration

	agent       *agent.Agent
	options     *agent.Options
	ledger      *ledger.Ledger
	attachments agent.Repairs

	installation  install.Directory
	pluginRepairs agent.Repairs

	reaper, linkRepair, ruleRepair, firewall, sandboxes, leftovers, diversions, plugins *agent.Job

	// rulesChanged says that a kernel event may have affected the firewall rules since they were last compared.
	rulesChanged atomic.Bool
	// elementsRead says that no element of Cleat's sets has changed since the elements were last read.
	elementsRead atomic.Bool
	// rangesChanged says that the pod network's sets were changed by another sender than ownPort, the agent's netlink port.
	rangesChanged atomic.Bool
	ownPort       atomic.Uint32
	rules         ruleState
	// backlog is the work that linkRepair has left for ruleRepair.
	// linksRepaired stays set until ruleRepair has put back the rules of the repaired links.
	backlog       atomic.Pointer[attach.Backlog]
	linksRepaired atomic.Bool
	retry         *time.Timer
}

// New returns the feature. It needs examine to find the lease stores and ranges of the host's networks.
func New(examine cniconf.Examiner) agent.Feature { return &healer{examine: examine} }

func (h *healer) Flags(flags *agent.Flags) {
	flags.IntVar(&h.resyncSeconds, "iptables-resync", 5, "restore rules in iptables-legacy within this many `seconds`")
	flags.DurationVar(&h.criGrace, "cri-grace", time.Minute, "how long the runtime must omit a sandbox before it counts as dead")
	flags.Check(func() error {
		return cmp.Or(
			agent.Within("--iptables-resync", h.resyncSeconds, 1, 86400),
			agent.Within("--cri-grace", h.criGrace, time.Second, 24*time.Hour),
		)
	})
}

func (h *healer) Setup(a *agent.Agent) error {
	h.agent, h.options, h.ledger, h.attachments = a, a.Options, a.Ledger, a.Repairs("attachment")
	h.installation.Path, h.pluginRepairs = a.Options.BinDir, a.Repairs("plugins")
	h.addJobs()
	a.AddTask(agent.Task{Run: h.watchPlugins})
	a.OnChange(h.handleSnapshot)
	a.OnScrape(h.collect, attachmentsGauge)
	a.OnRanges(h.ranges)

	hostJobs := []*agent.Job{h.reaper, h.linkRepair, h.ruleRepair, h.sandboxes, h.leftovers, h.diversions, h.plugins}
	if !a.Options.JoinsCluster() {
		a.AddTask(agent.Task{Run: func(ctx context.Context) error { return h.watchAndRun(ctx, append(hostJobs, h.firewall)...) }})
		return nil
	}
	// A pod network needs its firewall rules even while another agent is the active one.
	a.AddTask(agent.Task{OnStandby: true, Run: func(ctx context.Context) error { return h.watchAndRun(ctx, h.firewall) }})
	a.AddTask(agent.Task{Run: func(ctx context.Context) error {
		agent.RunJobs(ctx, hostJobs...)
		return nil
	}})
	return nil
}

func (h *healer) addJobs() {
	const debounce = 30 * time.Millisecond
	a, withEngine := h.agent, h.attachments.WithEngine
	h.reaper = a.AddJob(&agent.Job{Name: "reaper", Round: withEngine(h.reap), Every: 10 * time.Second, Debounce: debounce})
	h.linkRepair = a.AddJob(&agent.Job{Name: "mender", Round: withEngine(h.repairLinks), Every: 10 * time.Second, Debounce: debounce})
	h.retry = time.AfterFunc(busyRetry, h.linkRepair.Wake)
	h.retry.Stop()
	h.ruleRepair = a.AddJob(&agent.Job{Name: "restorer", Round: withEngine(h.repairRest), Every: time.Hour})
	h.firewall = a.AddJob(&agent.Job{
		Name: "firewall", Round: a.Repairs("firewall").WithEngine(h.syncRules), Debounce: debounce,
		Every: pollInterval(a.Options, time.Duration(h.resyncSeconds)*time.Second), Required: a.Options.JoinsCluster(),
	})
	h.leftovers = a.AddJob(&agent.Job{Name: "leftovers", Round: withEngine(h.sweepLeftovers), Every: time.Minute})
	h.diversions = a.AddJob(&agent.Job{Name: "diversions", Round: h.divert, Every: time.Hour})
	// The pause lets an installer finish with a file, whose mode Calico's sets after it has moved it into place.
	h.plugins = a.AddJob(&agent.Job{Name: "plugins", Round: h.repairPlugins, Every: 10 * time.Second, Debounce: 100 * time.Millisecond})
	sandboxes := &cri.SandboxList{Sockets: a.Options.CRISockets, Grace: h.criGrace, Ledger: a.Ledger}
	h.sandboxes = a.AddJob(&agent.Job{Name: "sandboxes", Every: min(h.criGrace/2, 10*time.Second), Round: func(ctx context.Context) error {
		return withEngine(func(engine *attach.Engine) error { return sandboxes.Compare(ctx, engine.ReapContainer) })(ctx)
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
func (h *healer) watchAndRun(ctx context.Context, jobs ...*agent.Job) error {
	groups := []int{
		unix.RTNLGRP_LINK, unix.RTNLGRP_NSID, unix.RTNLGRP_TC, unix.RTNLGRP_IPV4_IFADDR, unix.RTNLGRP_IPV6_IFADDR,
		unix.RTNLGRP_IPV4_ROUTE, unix.RTNLGRP_IPV6_ROUTE, unix.RTNLGRP_IPV4_NETCONF, unix.RTNLGRP_IPV6_NETCONF,
		unix.RTNLGRP_IPV4_RULE, unix.RTNLGRP_IPV6_RULE,
	}
	if err := kernel.Watch(ctx, unix.NETLINK_ROUTE, groups, h.handleRoutingEvent); err != nil {
		return err
	}
	if err := h.agent.WatchNFTables(ctx, h.handleNFTablesEvent); err != nil {
		slog.Info("this kernel has no nftables to watch", "error", err)
	}
	agent.RunJobs(ctx, jobs...)
	return nil
}

func (h *healer) handleSnapshot(before, now *agent.Snapshot) {
	if now.SocketsRestored != before.SocketsRestored {
		h.rulesChanged.Store(true) // A full round puts back the firewall's files in the run directory.
		h.firewall.Wake()
	}
	if now.Wanted != before.Wanted {
		h.firewall.Wake()
	}
	if now.InForce != before.InForce {
		h.reaper.Wake()
	}
}

func (h *healer) handleRoutingEvent(event kernel.Event) {
	// The rules of firewalld's zone name some of the host's addresses. That is not urgent, so the job is left to its timer.
	if event.Type == unix.RTM_NEWADDR && len(event.Data) >= unix.SizeofIfAddrmsg && event.Data[3] != unix.RT_SCOPE_LINK {
		h.rulesChanged.Store(true)
	}
	// The firewall rules for host ports depend on the host's routing rules.
	if event.Type == unix.RTM_NEWRULE || event.Type == unix.RTM_DELRULE {
		h.rulesChanged.Store(true)
		h.firewall.Wake()
	}
	switch event.Type {
	case unix.RTM_DELLINK, unix.RTM_DELNSID, kernel.Overrun:
		h.reaper.Wake()
		h.linkRepair.Wake()
	case unix.RTM_NEWLINK, unix.RTM_DELADDR, unix.RTM_DELROUTE, unix.RTM_DELQDISC, unix.RTM_DELTFILTER,
		unix.RTM_NEWNETCONF, unix.RTM_NEWRULE, unix.RTM_DELRULE:
		h.linkRepair.Wake()
	}
}

func (h *healer) handleNFTablesEvent(event kernel.Event) {
	id, found := nft.TableOf(event)
	if nft.ChangesElements(event) || event.Type == kernel.Overrun {
		h.elementsRead.Store(false)
	}
	if nft.ChangesRanges(event) && event.Sender != h.ownPort.Load() || event.Type == kernel.Overrun {
		h.rangesChanged.Store(true)
	}
	if found && !id.IsPolicy() || event.Type == kernel.Overrun {
		h.rulesChanged.Store(true)
		h.firewall.Wake()
	}
	// The rules of the MAC spoof check are repaired together with the attachments' links.
	if id == nft.Spoof || event.Type == kernel.Overrun {
		h.linkRepair.Wake()
	}
}

// reap removes dead attachments, and the gateways of subnets that the node no longer has.
func (h *healer) reap(engine *attach.Engine) error {
	if more := engine.Sweep(); more {
		h.reaper.Wake()
	}
	if h.agent.Snapshot().InForce == nil {
		return nil
	}
	var err error
	for slot := range ledger.Slots {
		if node, _ := h.ledger.LocalNode(slot); node != nil && len(node.Subnets) > 0 {
			err = errors.Join(err, engine.RetireGateways(node.Networks, node.Subnets))
		}
	}
	return err
}

// busyRetry is how soon an attachment is looked at again if a plugin's call on it was in flight.
const busyRetry = time.Second

// repairLinks leaves to ruleRepair whatever may have to wait for another program, so that a hung one delays no link's repair.
func (h *healer) repairLinks(engine *attach.Engine) error {
	backlog, err := engine.RepairLinks()
	if backlog.Repaired {
		h.linksRepaired.Store(true)
	}
	if backlog.Busy {
		h.retry.Reset(busyRetry)
	}
	h.backlog.Store(&backlog)
	h.ruleRepair.Wake()
	return err
}

// repairRest works through the backlog that repairLinks has left.
func (h *healer) repairRest(engine *attach.Engine) error {
	backlog := h.backlog.Load()
	if backlog == nil {
		return nil
	}
	repaired := h.linksRepaired.Swap(false)
	busy, err := engine.RepairRest(*backlog, repaired)
	if err != nil && repaired {
		h.linksRepaired.Store(true)
	}
	if busy {
		h.retry.Reset(busyRetry)
	}
	return err
}

// sweepLeftovers removes dead leases and rules that have no record.
// It leaves a host alone that has Cleat's package installed, but still runs other plugins.
func (h *healer) sweepLeftovers(engine *attach.Engine) error {
	if h.options.Standalone && !h.ledger.Exists() && !install.Has(h.options.BinDir) {
		return nil
	}
	return engine.SweepLeftovers(cniconf.Load(h.options.ConfDir, h.options.BinDir, h.examine).Stores())
}

// divert stops package upgrades from overwriting the plugins that the DaemonSet has installed.
// The agent does this because the DaemonSet's installer cannot reach the host's dpkg.
func (h *healer) divert(context.Context) error {
	if h.options.HostRoot == "" || h.options.Uninstall {
		return nil
	}
	diverted, err := install.Divert(h.options.BinDir)
	if diverted {
		slog.Info("diverted the plugins with dpkg-divert", "directory", h.options.BinDir)
	}
	return err
}
