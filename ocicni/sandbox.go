package ocicni

import (
	"errors"
	"fmt"
	"net"
	"os"
	"slices"
	"strings"

	"github.com/containernetworking/cni/pkg/types"
	types100 "github.com/containernetworking/cni/pkg/types/100"
	"github.com/vishvananda/netlink"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cni"
)

// sandbox is a pod's open network namespace.
type sandbox struct {
	*kernel.Namespace
	path     string
	identity identity
}

// identity identifies a network namespace. It includes the boot ID, because the kernel reuses namespace numbers after a
// reboot.
type identity struct {
	kernel.Identity
	Boot string `json:"boot"`
}

func (i identity) matches(other identity) bool {
	return i.Boot == other.Boot && i.Matches(other.Identity)
}

func openSandbox(path string) (*sandbox, error) {
	boot, err := os.ReadFile("/proc/sys/kernel/random/boot_id")
	if err != nil {
		return nil, err
	}
	ns, err := kernel.OpenNamespace(path)
	if err != nil {
		return nil, fmt.Errorf("the pod's network namespace: %w", err)
	}
	id, err := ns.Identity()
	if err != nil {
		ns.Close()
		return nil, err
	}
	return &sandbox{ns, path, identity{id, strings.TrimSpace(string(boot))}}, nil
}

func (s *sandbox) isHost() bool {
	own, err := kernel.OwnIdentity()
	return err != nil || own.Matches(s.identity.Identity)
}

// link returns nil if the namespace has no such link.
func (s *sandbox) link(name string) (link netlink.Link, err error) {
	err = s.Do(func() error {
		link, err = netlink.LinkByName(name)
		return err
	})
	if _, absent := errors.AsType[netlink.LinkNotFoundError](err); absent {
		return nil, nil
	} else if err != nil {
		return nil, fmt.Errorf("look for %s in %s: %w", name, s.path, err)
	}
	return link, nil
}

func (s *sandbox) addresses(name string) (link netlink.Link, addresses []netlink.Addr, err error) {
	if link, err = s.link(name); err != nil {
		return nil, nil, err
	} else if link == nil {
		return nil, nil, fmt.Errorf("%s has no interface %s", s.path, name)
	}
	err = s.Do(func() error {
		addresses, err = kernel.Dump(func() ([]netlink.Addr, error) { return netlink.AddrList(link, netlink.FAMILY_ALL) })
		return err
	})
	if err != nil {
		return nil, nil, fmt.Errorf("list the addresses of %s in %s: %w", name, s.path, err)
	}
	return link, addresses, nil
}

func (s *sandbox) raiseLoopback() error {
	lo := &netlink.Device{LinkAttrs: netlink.LinkAttrs{Name: "lo"}}
	if err := s.Do(func() error { return netlink.LinkSetUp(lo) }); err != nil {
		return fmt.Errorf("set lo up in %s: %w", s.path, err)
	}
	_, addresses, err := s.addresses("lo")
	for _, address := range addresses {
		if !address.IP.IsLoopback() {
			return fmt.Errorf("lo in %s has %s, which is not a loopback address", s.path, address.IP)
		}
	}
	return err
}

func (s *sandbox) checkLoopback() error {
	lo, err := s.link("lo")
	if err == nil && (lo == nil || lo.Attrs().Flags&net.FlagUp == 0) {
		return fmt.Errorf("lo in %s is down", s.path)
	}
	return err
}

// confirm returns ADD's result if the interface is up and has the addresses in that result. If there is no result, it
// builds one from the interface.
func (s *sandbox) confirm(name string, added types.Result) (types.Result, error) {
	if added == nil {
		return s.observe(name)
	}
	result, err := cni.DecodeResult(cni.JSON(added), cni.Version(added.Version()))
	if err != nil {
		return nil, err
	}
	link, addresses, err := s.addresses(name)
	if err != nil {
		return nil, err
	}
	for _, want := range result.Addresses(name) {
		if link.Attrs().Flags&net.FlagUp == 0 {
			return nil, fmt.Errorf("%s in %s is down", name, s.path)
		} else if !slices.ContainsFunc(addresses, func(have netlink.Addr) bool { return kernel.Addr(have.IP) == want.Addr() }) {
			return nil, fmt.Errorf("%s in %s lacks the address %s", name, s.path, want)
		}
	}
	return added, nil
}

// observe makes a result from an interface's first global address of each family.
func (s *sandbox) observe(name string) (*types100.Result, error) {
	link, addresses, err := s.addresses(name)
	if err != nil {
		return nil, err
	}
	result := &types100.Result{
		CNIVersion: types100.ImplementedSpecVersion,
		Interfaces: []*types100.Interface{{Name: name, Mac: link.Attrs().HardwareAddr.String(), Sandbox: s.path}},
	}
	seen := map[kernel.Family]bool{}
	for _, address := range addresses {
		family := kernel.FamilyOf(kernel.Addr(address.IP))
		if address.Scope == int(netlink.SCOPE_UNIVERSE) && !seen[family] {
			seen[family] = true
			result.IPs = append(result.IPs, &types100.IPConfig{Interface: new(0), Address: *address.IPNet})
		}
	}
	if len(result.IPs) == 0 {
		return nil, fmt.Errorf("%s in %s has no global address", name, s.path)
	}
	return result, nil
}
