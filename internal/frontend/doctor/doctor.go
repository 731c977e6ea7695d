// Package doctor checks a host's container networking, and leaves the host as it was.
package doctor

import (
	"errors"
	"fmt"
	"net/netip"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/engine/attach"
	"github.com/cleatnet/cleat/internal/engine/cniconf"
	"github.com/cleatnet/cleat/internal/host/firewall/uplink"
	"github.com/cleatnet/cleat/internal/host/link"
	"github.com/cleatnet/cleat/internal/ledger"
)

// Level says how much a finding matters.
type Level string

// The levels. Only a problem makes the host unhealthy.
const (
	OK      Level = "ok"
	Note    Level = "note"
	Problem Level = "problem"
)

// Finding is one thing that the doctor saw.
type Finding struct {
	Level   Level  `json:"level"`
	Topic   string `json:"topic"`
	Message string `json:"message"`
	Fix     string `json:"fix,omitempty"`
	// Probe is set for a step of ProbeNetworks.
	Probe *Probe `json:"probe,omitempty"`
}

type doctor struct {
	engine   *attach.Engine
	setup    cniconf.Setup
	findings []Finding
	// peersOp is the request that has an agent ping its peers.
	peersOp agentapi.Op
	// overlays holds the status that each overlay's agent reported.
	overlays [ledger.Slots]agentStatus
	// agentRuns is set if an agent serves the host's socket.
	agentRuns bool
	// living holds Cleat's living attachments. referenceItems holds the rules and leases that the reference plugins
	// made for living containers.
	living, referenceItems []attach.Item
	// drifted marks the living attachments that differ from their records. lacksRoutingRule marks those that only lack
	// Cleat's rule to bypass a routing rule that was added after their ADD.
	drifted, lacksRoutingRule map[ledger.Tag]bool

	// readRouting sets the fields below.
	host           *router
	routes         kernel.PerFamily[[]netlink.Route]
	containerLinks map[int]bool
	containerAddrs map[netip.Addr]bool
	// bySource has the addresses that the host routes by source.
	bySource  uplink.Host
	bySandbox map[kernel.NamespaceID][]*ledger.Record
	// reportedRoutes lists the routes that have already been reported as a problem.
	reportedRoutes []string
}

// Examine runs every check and returns the findings. A check that cannot run is reported as a problem.
// peersOp is agentapi.ProbePeers or agentapi.SamplePeers.
func Examine(engine *attach.Engine, setup cniconf.Setup, peersOp agentapi.Op) []Finding {
	d := &doctor{engine: engine, setup: setup, peersOp: peersOp, drifted: map[ledger.Tag]bool{}, lacksRoutingRule: map[ledger.Tag]bool{}}
	d.askOverlays()
	d.firewall()
	d.kernel()
	d.configuration()
	d.ranges()
	d.attachments()
	if !d.failed(routingTopic, d.readRouting()) {
		defer d.host.close()
		d.routing()
	}
	d.listeners()
	d.conntrack()
	d.cluster()
	d.installation()
	d.healing()
	if engine.Ledger.ReportOnly() {
		d.add(Note, "reaper", "run `cleat reaper on` once you trust its reports",
			"the reaper only reports; `cleat events` shows what it would have removed")
	}
	return d.findings
}

func (d *doctor) add(level Level, topic, fix, format string, args ...any) {
	d.findings = append(d.findings, Finding{Level: level, Topic: topic, Message: fmt.Sprintf(format, args...), Fix: fix})
}

func (d *doctor) failed(topic string, err error) bool {
	if err != nil {
		d.add(Problem, topic, "run the doctor as root, in the host's namespaces, with iptables installed if the host uses it",
			"could not check: %v", err)
	}
	return err != nil
}

func count(n int, noun string) string {
	if n == 1 {
		return "1 " + noun
	}
	return fmt.Sprintf("%d %ss", n, noun)
}

func (d *doctor) kernel() {
	const topic = "kernel"
	before := len(d.findings)
	for _, need := range []struct {
		module, use string
		level       Level
	}{{"veth", "attach containers", Problem}, {"bridge", "make bridges", Problem}, {"ifb", "limit containers' egress", Note}} {
		if err := link.Probe(need.module); errors.Is(err, unix.EOPNOTSUPP) {
			d.add(need.level, topic, "modprobe "+need.module, "without the module %s, Cleat cannot %s", need.module, need.use)
		} else if d.failed(topic, err) {
			return
		}
	}
	if identity, err := kernel.OwnIdentity(); !d.failed(topic, err) && identity.Cookie == 0 {
		d.add(Note, topic, "nothing needs doing; Linux 5.14 and later have them",
			"the kernel has no namespace cookies, so a container that another plugin attached may be reaped later than it could be")
	}
	if len(d.findings) == before {
		d.add(OK, topic, "", "the kernel has veth, bridge, ifb and namespace cookies")
	}
}
