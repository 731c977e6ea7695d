package plugin

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/cleatnet/cleat/internal/base/filelock"
	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/engine/attach"
	"github.com/cleatnet/cleat/internal/host/link"
	"github.com/cleatnet/cleat/internal/ledger"
)

// sbr routes by source address.
type sbr struct {
	Table          *int     `json:"table"`
	Gateways       []string `json:"gateways"`
	AddSourceHints bool     `json:"addSourceHints"`

	request link.SourceRequest
}

func (s *sbr) prepare(c *call) error {
	s.request = link.SourceRequest{Table: s.Table, Hints: s.AddSourceHints}
	for i, text := range s.Gateways {
		key := fmt.Sprintf("gateways[%d]", i)
		gateway, err := parseAddr(key, text)
		if err != nil || !gateway.IsValid() {
			return cmp.Or(err, invalid(key, "it is empty; give an address"))
		}
		ofFamily := s.request.Gateways.Of(kernel.FamilyOf(gateway))
		if ofFamily.IsValid() {
			return invalid(key, "%s is a second gateway for %s; keep one", gateway, kernel.FamilyOf(gateway))
		}
		*ofFamily = gateway
	}
	if err := cmp.Or(validateRange("table", *cmp.Or(s.Table, new(1)), 1, maxUint32), c.needPrev()); err != nil || c.prev == nil {
		return err
	}
	own := c.prev.Addresses(c.key.IfName)
	s.request.IPs = slices.DeleteFunc(slices.Clone(c.prev.IPs), func(ip cni.IP) bool { return !slices.Contains(own, ip.Address) })
	if len(own) == 0 {
		return invalid("prevResult", "it has no address for %s to route by; give the interface an ipam", c.key.IfName)
	}
	return nil
}

func (s *sbr) add(c *call, a *attach.Attachment) (cni.Result, error) {
	return *c.prev, withTablesLocked(a, func() error {
		plan, err := link.PlanSourceRouting(a.Namespace, c.key.IfName, s.request)
		if err != nil {
			return err
		}
		return a.Make(ledger.Parts{SourceRouting: &plan})
	})
}

// withTablesLocked keeps two of a container's interfaces from choosing one routing table. The reference sbr takes the same lock.
func withTablesLocked(a *attach.Attachment, choose func() error) error {
	lock, err := filelock.Whole(fmt.Sprint("/proc/self/fd/", a.Namespace.FD()), 0)
	if err != nil {
		return err
	}
	defer lock.Release()
	if err := a.Supersede(); err != nil {
		return err
	}
	return choose()
}

func (s *sbr) check(_ *call, ns *kernel.Namespace, _ bool) error {
	return link.CheckSourceRouting(ns, s.request)
}

func (*sbr) status(*call, *attach.Engine) error { return nil }
