package plugin

import (
	"fmt"
	"slices"

	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/kernel"
	"github.com/cleatnet/cleat/internal/link"
)

// requestedMAC returns the address that the runtime asks for the container's interface, if any.
func (c *call) requestedMAC() (string, error) {
	return parseMAC(setting{"CNI_ARGS MAC", c.arg("MAC")}, setting{"args.cni.mac", c.Args.CNI.MAC}, setting{"runtimeConfig.mac", c.RuntimeConfig.MAC})
}

// checkInterface compares the container's interface with prevResult.
func (c *call) checkInterface(ns *kernel.Namespace, up bool) error {
	if err := c.needPrev(); err != nil {
		return err
	}
	i := slices.IndexFunc(c.prev.Interfaces, func(in cni.Interface) bool { return in.Name == c.key.IfName && in.Sandbox != "" })
	if i < 0 {
		return fmt.Errorf("prevResult has no interface %s in the container", c.key.IfName)
	}
	return link.CheckInterface(ns, c.prev.Interfaces[i], up, c.prev.Addresses(c.key.IfName), c.prev.Routes)
}
