package wireguard

import (
	"errors"
	"fmt"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
	"golang.zx2c4.com/wireguard/wgctrl"
	"golang.zx2c4.com/wireguard/wgctrl/wgtypes"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/host/link"
)

var errNotInKernel = errors.New("the kernel has no WireGuard")

// inKernel is the kernel's implementation. Its device outlives the agent.
type inKernel struct {
	name   string
	client *wgctrl.Client
}

// openKernel adopts the device as it is, or makes it.
func openKernel(name string) (implementation, error) {
	found, err := link.Named(name)
	if err != nil {
		return nil, err
	}
	switch _, adoptable := found.(*netlink.Wireguard); {
	case adoptable && kernel.WireGuard.Disabled():
		if err := netlink.LinkDel(found); err != nil {
			return nil, fmt.Errorf("delete the kernel's %s, as CLEAT_WITHOUT asks: %w", name, err)
		}
		return nil, errNotInKernel
	case kernel.WireGuard.Disabled():
		return nil, errNotInKernel
	case found == nil:
		attrs := netlink.NewLinkAttrs()
		attrs.Name = name
		if err := netlink.LinkAdd(&netlink.Wireguard{LinkAttrs: attrs}); errors.Is(err, unix.EOPNOTSUPP) {
			return nil, errNotInKernel
		} else if err != nil {
			return nil, fmt.Errorf("make %s: %w", name, err)
		}
	case !adoptable:
		return nil, fmt.Errorf("make %s: a %s link has that name already; stop the agent that holds it, or delete it", name, found.Type())
	}
	// The client looks for the module once, and making the device may have loaded it.
	client, err := wgctrl.New()
	if err != nil {
		return nil, fmt.Errorf("reach the kernel's WireGuard: %w", err)
	}
	return inKernel{name, client}, nil
}

// kernelKey returns the private key of the kernel's device of that name, or zero.
func kernelKey(name string) (key wgtypes.Key) {
	if found, _ := link.Named(name); found == nil || found.Type() != "wireguard" {
		return key
	}
	if client, err := wgctrl.New(); err == nil {
		defer client.Close()
		if state, err := client.Device(name); err == nil {
			key = state.PrivateKey
		}
	}
	return key
}

func (k inKernel) read() (*wgtypes.Device, error) { return k.client.Device(k.name) }

func (k inKernel) configure(config wgtypes.Config) error {
	return k.client.ConfigureDevice(k.name, config)
}

func (inKernel) update(int, bool) error { return nil }
func (inKernel) stopped() bool          { return false }
func (k inKernel) close()               { _ = k.client.Close() }
