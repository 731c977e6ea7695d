package calicoipam

import (
	"net/netip"

	"github.com/cleatnet/cleat/internal/host/link"
	"github.com/cleatnet/cleat/internal/ledger"
)

// host implements ipam.Host with the ledger and the kernel.
type host struct{ *ledger.Ledger }

func (host) Routes(addr netip.Addr) bool { return link.ContainerAt(addr) != nil }

func (host) Scan() (inUse func(netip.Addr) bool) { return link.ScanInUseHere() }
