package calico

import (
	"cmp"
	"encoding/json"
	"errors"
	"net/netip"
	"slices"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/base/selector"
)

// Encapsulation is the tunnel that carries a pool's packets between nodes.
type Encapsulation string

// The encapsulations.
const (
	Unencapsulated Encapsulation = "none"
	IPIP           Encapsulation = "ipip"
	VXLAN          Encapsulation = "vxlan"
)

// Use is a purpose that a pool may give addresses for.
type Use string

// The uses.
const (
	Workload     Use = "Workload"
	Tunnel       Use = "Tunnel"
	LoadBalancer Use = "LoadBalancer"
)

// Pool is the spec of an IPPool, with its defaults.
type Pool struct {
	CIDR          netip.Prefix
	BlockSize     int
	Encapsulation Encapsulation
	// CrossSubnet says that nodes in one subnet use no tunnel.
	CrossSubnet                             bool
	NATOutgoing, Disabled, DisableBGPExport bool
	// DisabledBy is set if the object's state disables the pool, whatever its spec says.
	DisabledBy string
	// Manual says that only those get its addresses who name the pool.
	Manual                          bool
	NodeSelector, NamespaceSelector selector.Selector
	AllowedUses                     []Use
}

// ForPods reports whether pods or nodes can have its addresses. The other pools have only Services' addresses.
func (p Pool) ForPods() bool {
	return slices.ContainsFunc(p.AllowedUses, func(use Use) bool { return use != LoadBalancer })
}

// UnmarshalJSON implements json.Unmarshaler. With a bad selector it returns the error, and a disabled pool that can be routed.
func (p *Pool) UnmarshalJSON(text []byte) error {
	var spec struct {
		CIDR                                    CIDR
		BlockSize                               int
		IPIPMode, VXLANMode, AssignmentMode     string
		NATOutgoing, Disabled, DisableBGPExport bool
		NodeSelector, NamespaceSelector         string
		AllowedUses                             []Use
	}
	if err := json.Unmarshal(text, &spec); err != nil {
		return err
	} else if !spec.CIDR.IsValid() {
		return errors.New("it has no cidr")
	}
	family := kernel.FamilyOf(spec.CIDR.Addr())
	*p = Pool{
		CIDR: spec.CIDR.Prefix, BlockSize: cmp.Or(spec.BlockSize, kernel.Pick(family, 26, 122)), Encapsulation: Unencapsulated,
		NATOutgoing: spec.NATOutgoing, DisableBGPExport: spec.DisableBGPExport, Manual: spec.AssignmentMode == "Manual",
		AllowedUses: spec.AllowedUses,
	}
	if len(p.AllowedUses) == 0 {
		p.AllowedUses = []Use{Workload, Tunnel}
	}
	if mode := spec.VXLANMode; mode != "" && mode != "Never" {
		p.Encapsulation, p.CrossSubnet = VXLAN, mode == "CrossSubnet"
	} else if mode := spec.IPIPMode; mode != "" && mode != "Never" && family == kernel.IPv4 {
		p.Encapsulation, p.CrossSubnet = IPIP, mode == "CrossSubnet"
	}
	err := errors.Join(p.NodeSelector.UnmarshalText([]byte(spec.NodeSelector)), p.NamespaceSelector.UnmarshalText([]byte(spec.NamespaceSelector)))
	p.Disabled = spec.Disabled || err != nil
	return err
}

// readState disables a pool that is being deleted, or that Calico's controller has found unfit. It is given the whole object.
func (p *Pool) readState(object []byte) {
	type condition struct{ Type, Status string }
	var stored struct {
		Metadata struct{ DeletionTimestamp string }
		Status   struct{ Conditions []condition }
	}
	_ = json.Unmarshal(object, &stored) // A status that cannot be read counts as none.
	if stored.Metadata.DeletionTimestamp != "" {
		p.Disabled, p.DisabledBy = true, "its deletion"
	} else if !p.Disabled && slices.Contains(stored.Status.Conditions, condition{"Allocatable", "False"}) {
		p.Disabled, p.DisabledBy = true, "the condition Allocatable in its status"
	}
}

// PoolOf returns the narrowest of the pools that holds a range.
func PoolOf(pools []Object[Pool], within netip.Prefix) (best Object[Pool], found bool) {
	for _, pool := range pools {
		if cidr := pool.Spec.CIDR; cidr.Bits() <= within.Bits() && cidr.Contains(within.Addr()) && cidr.Bits() > best.Spec.CIDR.Bits() {
			best, found = pool, true
		}
	}
	return best, found
}
