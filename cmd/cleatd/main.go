// Cleatd is the node agent: it joins hosts into one pod network, and keeps each host true to its ledger.
package main

import (
	"maps"
	"os"
	"slices"

	"github.com/vishvananda/netlink/nl"

	"github.com/cleatnet/cleat/internal/agent"
	"github.com/cleatnet/cleat/internal/agent/bgp"
	"github.com/cleatnet/cleat/internal/agent/calico"
	"github.com/cleatnet/cleat/internal/agent/calicoipam"
	"github.com/cleatnet/cleat/internal/agent/calicoswitch"
	"github.com/cleatnet/cleat/internal/agent/dhcplease"
	"github.com/cleatnet/cleat/internal/agent/flows"
	"github.com/cleatnet/cleat/internal/agent/heal"
	"github.com/cleatnet/cleat/internal/agent/hostendpoint"
	"github.com/cleatnet/cleat/internal/agent/monitor"
	"github.com/cleatnet/cleat/internal/agent/multinetwork"
	"github.com/cleatnet/cleat/internal/agent/netpol"
	"github.com/cleatnet/cleat/internal/agent/netpol/feed"
	"github.com/cleatnet/cleat/internal/agent/overlay"
	"github.com/cleatnet/cleat/internal/agent/preflight"
	"github.com/cleatnet/cleat/internal/agent/removal"
	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/frontend/plugin"
)

func main() {
	// Have the kernel say in words why it refuses a request.
	nl.EnableErrorMessageReporting = true
	if len(os.Args) > 1 && os.Args[1] == agentapi.DHCPCommand {
		os.Exit(dhcplease.DaemonMain(os.Args[2:]))
	}
	os.Exit(agent.Main(os.Args[1:], features()...))
}

// features lists all that the agent does. The status names their failing jobs in this order.
func features() []agent.Feature {
	return []agent.Feature{
		heal.New(plugin.Examine),
		overlay.New(plugin.Examine),
		calico.New(plugin.Examine),
		calicoipam.New(),
		bgp.New(),
		multinetwork.New(),
		netpol.New(),
		hostendpoint.New(),
		flows.New(),
		dhcplease.New(),
		monitor.New(),
		calicoswitch.New(),
		preflight.New(plugin.Examine, policyChecks()...),
		removal.New(),
	}
}

func policyChecks() (all []preflight.KindCheck) {
	checks := feed.CalicoChecks()
	checks["kubecontrollersconfigurations"] = hostendpoint.CheckConfiguration
	for _, resource := range slices.Sorted(maps.Keys(checks)) {
		all = append(all, preflight.KindCheck{Resource: resource, Check: checks[resource]})
	}
	return all
}
