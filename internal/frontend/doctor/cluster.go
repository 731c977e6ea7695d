package doctor

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/ledger"
)

type agentStatus struct {
	status agentapi.Status
	err    error
}

// askOverlays asks the agent of each overlay for its status. It runs first, because other findings depend on whether an
// agent is running.
func (d *doctor) askOverlays() {
	for slot := range ledger.Slots {
		one := &d.overlays[slot]
		one.status, one.err = agentapi.AskOverlay[agentapi.Status](d.engine.Ledger.RunDir, slot, agentapi.GetStatus, statusTimeout)
	}
}

// awaitingAgent reports a network whose plugin lacks what the agent provides.
func (d *doctor) awaitingAgent(network, message string) {
	level, fix := Problem, "start the agent"
	if slices.ContainsFunc(d.overlays[:], func(one agentStatus) bool { return len(one.status.Unready) > 0 }) {
		level, fix = Note, "fix what keeps cleatd from being ready"
	} else if slices.ContainsFunc(d.overlays[:], func(one agentStatus) bool { return one.err == nil }) {
		fix = "make the network and cleatd agree on the file, or start the agent of that network"
	}
	d.add(level, "configuration", fix+"; until then every ADD on "+network+" fails", "%s", message)
}

// cluster reports the status of each agent, and has each one probe its peers.
func (d *doctor) cluster() {
	hostLedger, asked := d.engine.Ledger, false
	installed := hostLedger.InstalledOverlays()
	for slot := range ledger.Slots {
		first := len(d.findings)
		status, err := d.overlays[slot].status, d.overlays[slot].err
		i := slices.IndexFunc(installed, func(one ledger.Overlay) bool { return one.Slot == slot })
		several := i >= 0 && len(installed) > 1
		node, _ := hostLedger.LocalNode(slot)
		if !errors.Is(err, agentapi.ErrNoAgent) {
			asked = true
			d.agent(status, err, slot)
		} else if node != nil || several {
			d.add(Problem, "agent", "start cleatd",
				"this host has joined a cluster, but its agent is not running, so routes to other nodes are not updated and healing is off")
		}
		d.zone(node)
		for j := first; several && j < len(d.findings); j++ {
			d.findings[j].Message = "the overlay of " + installed[i].SubnetFile + ": " + d.findings[j].Message
		}
	}
	d.bgp()
	// An agent with no overlay may be the one that repairs the host.
	status, err := agentapi.Ask[agentapi.Status](hostLedger.RunDir, agentapi.GetStatus, nil, statusTimeout)
	if d.agentRuns = !errors.Is(err, agentapi.ErrNoAgent); d.agentRuns && (!asked || err == nil && !status.Overlay) {
		status.Backend = ""
		d.agent(status, err, 0)
	}
}

// zone reports that firewalld has not loaded the pod network's zone yet. That takes a reload, which the agent never
// does.
func (d *doctor) zone(node *ledger.Node) {
	if node == nil || !node.Forward {
		return
	} else if view, err := d.engine.Firewall.View(); err != nil || !view.ZoneAwaitsReload() {
		return
	}
	const fix = "run `firewall-cmd --reload`, once the runtime settings that should stay are saved"
	if len(node.Segments) > 0 {
		d.add(Problem, "firewall", fix,
			"firewalld has yet to load the zone cleat; until then, firewalld 1.0 and later keeps other nodes from reaching this node's pods")
	} else {
		d.add(Note, "firewall", fix,
			"firewalld has yet to load the zone cleat; until then, pods are in the zone trusted, with rich rules that protect this host")
	}
}

const statusTimeout = 10 * time.Second

// readiness reports why the agent is not ready. Each cause is reported once, however many of the agent's jobs it
// blocks.
func (d *doctor) readiness(status agentapi.Status) {
	const topic = "agent"
	lost := status.Contact != nil && status.Contact.Lost != ""
	// explained is set once any problem has been reported. unreadyReported is set once one of the reasons for not being
	// ready has been.
	explained, unreadyReported := lost, false
	for i, reason := range slices.Concat(status.Unready, status.Troubles) {
		switch {
		case slices.Contains(status.Consequences, reason):
		case d.mergeWithConfigProblem(reason):
			explained = true
		default:
			d.add(Problem, topic, "see cleatd's log", "%s", reason)
			explained, unreadyReported = true, unreadyReported || i < len(status.Unready)
		}
	}
	switch {
	case unreadyReported:
	case len(status.Unready) > 0 && explained:
		d.add(Note, topic, "fix the problems that are listed", "cleatd runs, but is not ready")
	case len(status.Unready) > 0:
		d.add(Problem, topic, "if it has just started, run the doctor again; otherwise see cleatd's log",
			"cleatd is not ready: %s", strings.Join(status.Unready, "; "))
	case len(status.Troubles) == 0:
		d.add(OK, topic, "", "cleatd is ready")
	}
	if lost {
		d.add(Problem, topic, "restore the node's connection to the API server, and the agent's permissions there",
			"the agent's nodes and policies are going stale: %s", status.Contact)
	} else if status.Contact != nil {
		d.add(OK, topic, "", "%s", status.Contact)
	}
}

// mergeWithConfigProblem reports whether the agent's reason repeats a configuration problem that the doctor has already
// found. If so, it adds to that finding what the agent says about the effect.
func (d *doctor) mergeWithConfigProblem(reason string) bool {
	_, text, _ := strings.Cut(reason, ": ")
	for i, found := range d.findings {
		if effect, _, same := strings.Cut(text, found.Message); same && found.Level == Problem && found.Topic == "configuration" {
			d.findings[i].Message = effect + found.Message
			return true
		}
	}
	return false
}

func (d *doctor) agent(status agentapi.Status, err error, slot ledger.Slot) {
	if d.failed("agent", err) {
		return
	}
	if d.readiness(status); status.Backend == "" {
		return
	} else if status.NoSubnet {
		d.add(Note, "peers", "run the doctor again once this node has a subnet",
			"the peers were not probed, since this node has no subnet and they have no route to it")
		return
	}
	peers, err := agentapi.AskOverlay[[]agentapi.Peer](d.engine.Ledger.RunDir, slot, d.peersOp, time.Minute)
	if d.failed("peers", err) {
		return
	}
	before, probed := len(d.findings), 0
	d.backendChange(status.BackendChange)
	for _, peer := range peers {
		probed += min(1, len(peer.Probes))
		if peer.State == agentapi.Refused {
			d.add(Problem, "peers", "correct that on the node, or remove the node from the cluster",
				"nothing is sent to node %s: %s", peer.Name, peer.Reason)
		}
		for _, probe := range peer.Probes {
			d.reportPeerProbe(peer, probe)
		}
	}
	if len(d.findings) == before && d.peersOp == agentapi.SamplePeers && probed < len(peers)-1 {
		d.add(OK, "peers", "", "full-size packets reach a sample of %d of the %d other nodes over %s", probed, len(peers)-1, status.Backend)
	} else if len(d.findings) == before {
		d.add(OK, "peers", "", "full-size packets reach %s over %s", count(len(peers)-1, "other node"), status.Backend)
	}
}

// backendChange reports a change that is under way. It is a problem only if something keeps it from ending.
func (d *doctor) backendChange(change *agentapi.BackendChange) {
	if change == nil {
		return
	}
	d.add(Note, "peers", "let the rollout reach every node, and remove from the cluster any node that is gone for good", "%s", change)
	for _, obstacle := range change.Obstacles {
		d.add(Problem, "peers", "correct that, or go back to the former back end", "%s", obstacle)
	}
}

func (d *doctor) reportPeerProbe(peer agentapi.Peer, probe agentapi.Probe) {
	const topic = "peers"
	node := peer.Name
	switch probe.Verdict {
	case agentapi.Reachable:
	case agentapi.Silent:
		d.add(Problem, topic, "start that node or repair the network to it; remove it from the cluster if it is gone for good",
			"node %s is dead or cut off: it answers no ping, neither at %s nor in the pods' network", node, probe.Address)
	case agentapi.Blocked:
		way := fmt.Sprint("UDP port ", probe.Port)
		if probe.Port == 0 {
			way = "IP protocol 4 (IPIP)"
		}
		d.add(Problem, topic, "open "+way+" both ways between the nodes, and see that the agent there is running",
			"the tunnel to node %s is blocked: it answers at %s, but nothing comes back through %s", node, probe.Address, way)
	case agentapi.SmallMTU:
		fix := fmt.Sprintf("set Backend.MTU to %d, or with host-gw or udp the MTU of the nodes' links, and restart the pods",
			probe.PathMTU)
		if strings.HasPrefix(peer.Backend, agentapi.CalicoBackend) {
			fix = fmt.Sprintf("lower the MTU of the nodes' links, or the tunnel's in FelixConfiguration, by %d, and restart the pods",
				probe.NeededMTU-probe.PathMTU)
		}
		d.add(Problem, topic, fix, "the path MTU to node %s at %s is too small: %d bytes pass, and pods' packets need %d",
			node, probe.Address, probe.PathMTU, probe.NeededMTU)
	}
}
