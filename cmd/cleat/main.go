// Cleat is every CNI plugin, netavark's driver and the operator's commands in one
// program. The name that it is started under picks the job.
//
// No call lives long enough to see its share of the processors change.
//
//go:debug updatemaxprocs=0
package main

import (
	"os"
	"path/filepath"
	"slices"

	"github.com/vishvananda/netlink/nl"

	"github.com/cleatnet/cleat/internal/frontend/cli"
	"github.com/cleatnet/cleat/internal/frontend/iptableswrapper"
	"github.com/cleatnet/cleat/internal/frontend/netavark"
	"github.com/cleatnet/cleat/internal/frontend/ocicnitool"
	"github.com/cleatnet/cleat/internal/frontend/plugin"
	"github.com/cleatnet/cleat/internal/host/firewall"
)

func main() {
	// Have the kernel say in words why it refuses a request.
	nl.EnableErrorMessageReporting = true
	name := filepath.Base(os.Args[0])
	if name == ocicnitool.Name {
		os.Exit(ocicnitool.Main(os.Args[1:]))
	}
	if name == firewall.CleanerName {
		os.Exit(firewall.CleanerMain(os.Stdin))
	}
	if iptableswrapper.Handles(name) {
		os.Exit(iptableswrapper.Main(os.Args))
	}
	if name == "dhcp" && len(os.Args) > 1 && os.Args[1] == "daemon" {
		os.Exit(plugin.DHCPDaemon(os.Args[2:]))
	}
	if !slices.Contains(plugin.Names(), name) {
		name = "cleat"
	}
	// "cleat" is a plugin type too, and runtimes pass no arguments.
	if name != "cleat" || len(os.Args) == 1 && os.Getenv("CNI_COMMAND") != "" {
		os.Exit(plugin.Main(name))
	}
	if netavark.Handles(os.Args[1:]) {
		os.Exit(netavark.Main(os.Args[1:]))
	}
	os.Exit(cli.Main())
}
