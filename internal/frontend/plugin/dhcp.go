package plugin

import (
	"errors"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"slices"

	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/engine/attach"
	"github.com/cleatnet/cleat/internal/engine/delegate"
	"github.com/cleatnet/cleat/internal/host/dhcp"
	"github.com/cleatnet/cleat/internal/host/install"
	"github.com/cleatnet/cleat/internal/ledger"
)

// dhcpClient gets the address from a DHCP server on the interface's network.
type dhcpClient struct {
	IPAM dhcp.Keys `json:"ipam"`

	lease ledger.DHCP
}

// DHCPDaemon runs `dhcp daemon`, and returns an exit code only if it cannot.
func DHCPDaemon(flags []string) int {
	fmt.Fprintf(os.Stderr, "dhcp daemon: %v\n", agentapi.BecomeDHCPDaemon(flags))
	return 1
}

// dhcpSource passes a DEL on to the replaced plugin while its daemon still runs, which would go on renewing.
func dhcpSource(c *call) attach.Source {
	var d dhcpClient
	_ = c.decode(&d) // A key of the wrong type is left out.
	for _, dir := range filepath.SplitList(c.cniPath) {
		kept := filepath.Join(dir, install.KeptDir)
		if _, err := delegate.Find("dhcp", kept); err == nil && c.verb == "DEL" && d.referenceRuns() {
			return attach.Source{Delegate: &ledger.Delegate{Type: "dhcp", Path: kept, Args: c.args, Config: c.stdin}}
		}
	}
	return attach.Source{}
}

func (d *dhcpClient) referenceRuns() bool {
	return errors.Is(agentapi.Renewer(d.IPAM.Socket()).Ping(), agentapi.ErrForeign)
}

func (d *dhcpClient) prepare(c *call) (err error) {
	d.lease.Priority = d.IPAM.Priority
	if d.lease.Options, err = d.IPAM.Options(c.key, c.arg); err != nil {
		return err
	}
	return validateRange("ipam.priority", d.IPAM.Priority, 0, math.MaxInt32)
}

func (d *dhcpClient) add(_ *call, a *attach.Attachment) (cni.Result, error) {
	grant, err := a.LeaseByDHCP(d.lease, d.IPAM.Socket())
	if err != nil {
		return cni.Result{}, err
	}
	return cni.Result{IPs: []cni.IP{{Address: grant.Address, Gateway: grant.Gateway}}, Routes: slices.Clone(grant.Routes)}, nil
}

// check asks no server. A lease that nobody renews leaves its address on the interface.
func (d *dhcpClient) check(c *call, ns *kernel.Namespace, _ bool) error {
	book := ledger.FromEnvironment()
	record, _ := book.Load(c.key.Tag()) // One that cannot be read has been logged.
	switch step := record.DHCP(); {
	case step == nil && d.referenceRuns():
		return nil
	case step == nil:
		return c.unlessIntact(ns, c.key.IfName, c.prev,
			cni.UnknownContainer.Errorf("%s has no DHCP lease that anybody renews; replace the container", c.key))
	case step.DHCP.Lost:
		return step.DHCP.Check()
	}
	_, err := agentapi.FindRenewer(d.IPAM.Socket(), book.RunDir)
	c.warn(err)
	return nil
}

func (d *dhcpClient) status(_ *call, engine *attach.Engine) error {
	_, err := agentapi.FindRenewer(d.IPAM.Socket(), engine.Ledger.RunDir)
	return err
}
