package doctor

import (
	"fmt"
	"slices"

	"github.com/cleatnet/cleat/internal/frontend/doctor/trace"
)

// Place is where packets stop.
type Place string

// The places. OnLink covers the container's own link and its bridge.
const (
	InContainer Place = "container"
	OnLink      Place = "link"
	InHost      Place = "host"
	BeyondHost  Place = "beyond"
)

// stopPoint says where and how an exchange's packets stopped.
type stopPoint struct {
	level    Level
	place    Place
	how, fix string
}

const (
	hostFix      = "fix the problems that are listed; otherwise find the rule that drops it in `nft list ruleset` or `iptables-save`"
	containerFix = "look at the container's own routes and firewall, or restart it"
	linkFix      = "run `cleat repair`; otherwise look for a rule that drops ARP, neighbour discovery or bridged frames"
)

// probeFinding turns the result of an exchange into a finding.
func (d *doctor) probeFinding(c *container, one exchange, result trace.Result, err error) Finding {
	probe := &Probe{Network: c.Network, ContainerID: c.ContainerID, Step: one.step, Result: passed}
	if one.To.IsValid() {
		if probe.From, probe.To = one.From.String(), one.To.String(); one.To.Port() == 0 {
			probe.To = one.To.Addr().WithZone("").String()
		}
	}
	finding := Finding{Level: OK, Topic: probeTopic, Probe: probe}
	outcome := "is answered"
	if one.skip != "" {
		probe.Result, outcome = skipped, "was not tried: "+one.skip
		finding.Level, finding.Fix = Note, "try it by hand, if it should work"
	} else if err != nil {
		probe.Result, outcome = skipped, fmt.Sprint("could not be tried: ", err)
		finding.Level = Problem
		finding.Fix = "fix the problems that are listed, and run the doctor as root, in the host's namespaces"
	} else if end := d.locate(c, one, result); end.place != "" {
		if end.place == InHost && end.level == Problem && d.engine.Ledger.Policed() {
			end.level, end.fix = Note, "ask `cleat explain` whether NetworkPolicy denies it; if not, "+end.fix
		}
		probe.Result, probe.StoppedAt, outcome = stopped, end.place, end.how
		finding.Level, finding.Fix = end.level, end.fix
	}
	finding.Message = fmt.Sprintf("%s: %s %s", c, one.what, outcome)
	return finding
}

// captures lists where an exchange's packets were seen.
type captures []trace.Capture

// last returns the link of the last capture that has the same InContainer, Reply and Leaving as like, or zero if there
// is none.
func (s captures) last(like trace.Capture) int {
	for _, seen := range slices.Backward(s) {
		if like.Link, like.Source = seen.Link, seen.Source; like == seen {
			return seen.Link
		}
	}
	return 0
}

func (s captures) has(like trace.Capture) bool { return s.last(like) != 0 }

// locate returns where an exchange's packets stopped, or the zero stopPoint if it succeeded.
func (d *doctor) locate(c *container, one exchange, result trace.Result) stopPoint {
	result.Seen = slices.DeleteFunc(result.Seen, func(s trace.Capture) bool { return !s.InContainer && d.host.ifbs[s.Link] })
	if one.Origin == trace.Container {
		return d.locateOutbound(c, one, result)
	}
	seen := captures(result.Seen)
	arrived, left := seen.has(trace.Capture{InContainer: true}), seen.last(trace.Capture{Leaving: true})
	switch {
	case arrived && result.Reset:
		return stopPoint{Note, InContainer, "reaches the container, where nothing listens on that port",
			"have its program listen there, and not only on 127.0.0.1"}
	case arrived && result.Answered:
		return stopPoint{}
	case result.Reset:
		return stopPoint{Problem, InHost, "is refused by the host, and never reaches the container", hostFix}
	case result.Answered:
		return stopPoint{Problem, InHost, "is answered by something else, and never reaches the container",
			"look for another program's NAT rule or route that takes it, and run `cleat repair`"}
	case !arrived && result.Unsent != nil:
		return stopPoint{Problem, InHost, fmt.Sprint("stops in the host, which refuses to send it: ", result.Unsent), hostFix}
	case !arrived && (left == 0 || left == d.host.index("lo")):
		return stopPoint{Problem, InHost, "stops in the host, which does not send it on to the container", hostFix}
	case !arrived && !slices.ContainsFunc(seen, func(s trace.Capture) bool { return s.Leaving && s.Link == c.hostLink }):
		return stopPoint{Problem, InHost, "leaves the host by " + d.host.name(left) + ", and never reaches the container",
			"look for the route or routing rule that takes it there"}
	case !arrived:
		return stopPoint{Problem, OnLink, "leaves by " + d.host.name(c.hostLink) + ", but never reaches the container", linkFix}
	case !seen.has(trace.Capture{InContainer: true, Reply: true, Leaving: true}):
		level := Problem
		if one.To.Port() == 0 {
			level = Note // A container need not answer pings.
		}
		return stopPoint{level, InContainer, "reaches the container, which does not answer", containerFix}
	case !seen.has(trace.Capture{Reply: true}):
		by := c.inside.name(seen.last(trace.Capture{InContainer: true, Reply: true, Leaving: true}))
		return stopPoint{Problem, InContainer,
			"reaches the container, whose reply leaves by " + by + " and never reaches the host", containerFix}
	}
	return stopPoint{Problem, InHost, "reaches the container, but its reply stops in the host", hostFix}
}

func (d *doctor) locateOutbound(c *container, one exchange, result trace.Result) stopPoint {
	seen := captures(result.Seen)
	toHost, left := d.host.has(one.To.Addr().WithZone("")), seen.last(trace.Capture{Leaving: true})
	replied := seen.has(trace.Capture{Reply: true})
	switch {
	// The host's firewall may be what has refused the connection.
	case result.Reset && c.routed() && !toHost && left == 0:
		return stopPoint{Problem, InHost, "is refused by the host", hostFix}
	case result.Answered:
		return stopPoint{}
	case one.step == StepFullSize:
		return stopPoint{Problem, BeyondHost, "is lost, while small ones are answered",
			`lower "mtu" on the network to what the path carries, or let ICMP's "too big" through`}
	case result.Unsent != nil:
		return stopPoint{Problem, InContainer, fmt.Sprint("stops in the container, which refuses to send it: ", result.Unsent), containerFix}
	case !seen.has(trace.Capture{InContainer: true, Leaving: true}):
		return stopPoint{Problem, OnLink, "never leaves the container, since its next hop does not answer ARP or neighbour discovery", linkFix}
	case seen.has(trace.Capture{InContainer: true, Reply: true}):
		return stopPoint{Problem, InContainer, "is answered, but the container drops the reply", containerFix}
	case c.routed() && !seen.has(trace.Capture{}):
		return stopPoint{Problem, OnLink, "leaves the container, but never reaches the host", linkFix}
	case one.step == StepGateway && toHost:
		return stopPoint{Note, InHost, "reaches the host, which does not answer", "nothing, if the host's firewall is meant to ignore containers"}
	case one.step == StepGateway:
		return stopPoint{Note, BeyondHost, "is not answered, though the gateway answers ARP or neighbour discovery", "nothing, if it is meant to ignore pings"}
	case toHost:
		return stopPoint{Problem, InHost, "reaches the host, which does not answer", hostFix}
	case c.routed() && left == 0:
		return stopPoint{Problem, InHost, "stops in the host, which does not forward it", hostFix}
	case c.routed() && replied:
		return stopPoint{Problem, InHost, "is answered, but the reply stops in the host", hostFix}
	case c.routed() && slices.Contains(seen, trace.Capture{Leaving: true, Link: left, Source: one.From}):
		return stopPoint{Problem, BeyondHost, "leaves the host by " + d.host.name(left) + " with the container's own address, and nothing comes back",
			`set "ipMasq": true, or run "cleat repair" if it is set; or give the routers beyond a route to the container's subnet`}
	case c.routed():
		return stopPoint{Problem, BeyondHost, "leaves the host by " + d.host.name(left) + ", and nothing comes back", "see whether the host itself gets an answer from there"}
	}
	return stopPoint{Problem, BeyondHost, "leaves the container, and nothing comes back", "look at the switch and the router of that network"}
}
