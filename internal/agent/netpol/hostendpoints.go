package netpol

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/agent"
	"github.com/cleatnet/cleat/internal/agent/netpol/enforce"
	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cluster/calico"
	"github.com/cleatnet/cleat/internal/cluster/kube"
	"github.com/cleatnet/cleat/internal/host/link"
	"github.com/cleatnet/cleat/internal/policy"
	"github.com/cleatnet/cleat/internal/policy/nft"
	"github.com/cleatnet/cleat/internal/policy/source"
)

// hostEndpoints gives the cluster Calico's HostEndpoints, and what their rules depend on.
type hostEndpoints struct {
	// calico is nil in the other modes.
	calico *calico.Cluster
	node   string
	// report is the job that posts the endpoints' faults.
	report *agent.Job
	// Each says that something must be read again.
	endpointsChanged, settingsChanged, linksChanged atomic.Bool
	// any says that this node has an endpoint, and byAddress that one of them names no link.
	any, byAddress atomic.Bool

	// The enforcer's lock guards the rest.
	settings policy.HostSettings
	// translated has each endpoint with the version that it came from, since a large cluster has thousands.
	translated map[string]translatedEndpoint
	// warning is the last about the settings.
	warning string
}

type translatedEndpoint struct {
	meta  kube.Meta
	model *policy.HostEndpoint
}

func (e *enforcer) setUpHostEndpoints(kubernetes *agent.Kubernetes) {
	h := &e.hosts
	if h.calico, h.node = kubernetes.Calico, kubernetes.NodeName; h.calico == nil {
		return
	}
	note := func(changed *atomic.Bool) func() {
		changed.Store(true)
		return func() {
			changed.Store(true)
			e.rules.Wake()
		}
	}
	h.report = e.status
	h.linksChanged.Store(true)
	h.calico.HostEndpoints.OnChange(note(&h.endpointsChanged))
	h.calico.Felix.OnChange(note(&h.settingsChanged))
	h.calico.OnNodeChange(note(&h.settingsChanged))
	e.agent.OnScrape(e.collectHostDenied, hostDeniedCounter)
}

// listed reports whether all has been read. With a part missing, the rules could close a port that is meant to be open.
func (h *hostEndpoints) listed() bool {
	return h.calico == nil ||
		h.calico.HostEndpoints.Listed() && h.calico.Felix.Listed() && h.calico.Nodes() != nil
}

// watchAddresses follows the links' addresses and names, by which an endpoint may find its link.
func (e *enforcer) watchAddresses(ctx context.Context) error {
	if e.hosts.calico == nil {
		return nil
	}
	groups := []int{unix.RTNLGRP_LINK, unix.RTNLGRP_IPV4_IFADDR, unix.RTNLGRP_IPV6_IFADDR}
	return kernel.Watch(ctx, unix.NETLINK_ROUTE, groups, func(kernel.Event) {
		if e.hosts.linksChanged.Store(true); e.hosts.byAddress.Load() {
			e.rules.Wake()
		}
	})
}

// update tells the cluster what has changed. The caller holds the lock.
func (h *hostEndpoints) update(cluster *policy.Cluster) error {
	if h.calico == nil {
		return nil
	}
	if h.endpointsChanged.Swap(false) {
		all := h.translate()
		cluster.SetHostEndpoints(all)
		if slices.ContainsFunc(all, func(e *policy.HostEndpoint) bool { return len(e.Faults) > 0 }) {
			h.report.Wake()
		}
		h.any.Store(cluster.HasHostEndpoints())
		h.byAddress.Store(slices.ContainsFunc(all, func(e *policy.HostEndpoint) bool { return e.Node == h.node && e.Link == "" }))
	}
	if h.settingsChanged.Swap(false) {
		h.readSettings(cluster)
	}
	if h.byAddress.Load() && h.linksChanged.Swap(false) {
		links, err := link.HostAddresses()
		if err != nil {
			h.linksChanged.Store(true)
			return err
		}
		cluster.SetHostLinks(links)
	}
	return nil
}

func (h *hostEndpoints) translate() (all []*policy.HostEndpoint) {
	old := h.translated
	h.translated = make(map[string]translatedEndpoint, len(old))
	for _, object := range h.calico.HostEndpoints.All() {
		known := old[object.Meta.Name]
		if known.model == nil || known.meta != object.Identity() {
			model := source.HostEndpoint(object.Spec).Translate(object.Meta.Name, object.Meta.Labels)
			if model.UID = object.Meta.UID; object.Err != nil {
				model.Faults = append(model.Faults, object.Err.Error())
			}
			known = translatedEndpoint{object.Identity(), model}
		}
		h.translated[object.Meta.Name], all = known, append(all, known.model)
	}
	return all
}

func (h *hostEndpoints) readSettings(cluster *policy.Cluster) {
	nodes := h.calico.Nodes()
	var felix struct {
		source.HostConfiguration
		ExternalNodesList []calico.CIDR
	}
	own := cmp.Or(nodes[h.node], calico.NodeOf(h.node, new(kube.Description)))
	decodeErr := calico.FelixFor(h.calico.Felix.All(), own).Decode(&felix)
	settings, err := felix.Translate()
	if err = errors.Join(decodeErr, err); err != nil && err.Error() != h.warning {
		slog.Warn(err.Error())
	}
	h.settings, h.warning = settings, fmt.Sprint(err)

	var peers []netip.Prefix
	for _, external := range felix.ExternalNodesList {
		peers = append(peers, external.Prefix)
	}
	for _, node := range nodes {
		peers = append(peers, kernel.SingleIP(node.Address.V4.Addr()), kernel.SingleIP(node.Address.V6.Addr()))
	}
	cluster.SetTunnelPeers(slices.DeleteFunc(peers, func(p netip.Prefix) bool { return !p.IsValid() }))
}

// linkTo names the link by which the host reaches an address, if it has a route.
func linkTo(addr netip.Addr) string {
	if routes, _ := netlink.RouteGet(addr.AsSlice()); len(routes) > 0 {
		if found, err := netlink.LinkByIndex(routes[0].LinkIndex); err == nil {
			return found.Attrs().Name
		}
	}
	return ""
}

var hostDenials = nft.HostDenials()

// recordHostDrop records a packet if it is one that a host endpoint has denied, and reports whether it is.
func (e *enforcer) recordHostDrop(packet enforce.DeniedPacket) bool {
	reason, trial := strings.CutPrefix(packet.Reason, nft.TrialPrefix)
	at, found := hostDenials[reason]
	if !found && reason != policy.PodToHost {
		return false
	}
	drop := agentapi.Drop{Time: time.Now().UTC(), Flow: packet.Flow, Reason: reason, Audit: e.mode.Audit, Trial: trial}
	link := packet.Link
	if at.Direction == policy.Egress {
		link = packet.OutputLink
	}
	name, deniedAnyway := link(), false
	e.mu.Lock()
	drop.From, drop.To = e.cluster.End(packet.From.Address), e.cluster.End(packet.To.Address)
	if found {
		ruling, _ := e.cluster.RuleAt(e.hosts.node, name, at.Stage, at.Direction, packet.Flow, e.settings, trial)
		drop.Reason, drop.Stage, drop.HostEndpoint = string(at.Direction), string(at.Stage), ruling.HostEndpoint
		if !ruling.Allowed {
			drop.Decider = ruling.Decider
		}
		// In audit mode the trial also sees what the enforced policies deny, and that has been recorded.
		if trial && e.mode.Audit {
			enforced, _ := e.cluster.RuleAt(e.hosts.node, name, at.Stage, at.Direction, packet.Flow, e.settings, false)
			deniedAnyway = !enforced.Allowed
		}
	}
	e.mu.Unlock()
	if !deniedAnyway {
		e.keepDrop(drop)
	}
	return true
}

var hostDeniedCounter = prometheus.NewDesc("cleat_policy_host_denied_packets_total",
	"Packets that this node's HostEndpoints have dropped, or in audit mode or on trial would have.",
	[]string{"stage", "direction", "trial"}, nil)

func (e *enforcer) collectHostDenied(out chan<- prometheus.Metric) {
	if !e.hosts.any.Load() {
		return
	}
	for reason, at := range hostDenials {
		for _, prefix := range []string{"", nft.TrialPrefix} {
			if packets, err := enforce.Denied(prefix + reason); err == nil {
				out <- prometheus.MustNewConstMetric(hostDeniedCounter, prometheus.CounterValue, float64(packets),
					string(at.Stage), string(at.Direction), strconv.FormatBool(prefix != ""))
			}
		}
	}
}
