// Cleatd is the node agent: it joins hosts into one pod network, and keeps each host true to its ledger.
package main

import (
	"os"

	"github.com/vishvananda/netlink/nl"

	"github.com/cleatnet/cleat/internal/agent"
	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/frontend/plugin"
)

func main() {
	// Have the kernel say in words why it refuses a request.
	nl.EnableErrorMessageReporting = true
	if len(os.Args) > 1 && os.Args[1] == agentapi.DHCPCommand {
		os.Exit(agent.DHCPMain(os.Args[2:]))
	}
	os.Exit(agent.Main(os.Args[1:], plugin.Examine))
}
