package wireguard

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
	"golang.zx2c4.com/wireguard/wgctrl/wgtypes"

	"github.com/cleatnet/cleat/internal/agent/mesh"
	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/host/link"
	"github.com/cleatnet/cleat/internal/ledger"
)

// implementation runs one WireGuard device, in the kernel or in this process.
type implementation interface {
	read() (*wgtypes.Device, error)
	configure(wgtypes.Config) error
	// update tells it the link's MTU, and whether the node's addresses have changed.
	update(mtu int, moved bool) error
	// stopped reports whether it has ended without being closed.
	stopped() bool
	close()
}

// device is one WireGuard link, whichever implementation runs it.
type device struct {
	mesh.Device
	slot         ledger.Slot
	port         uint16
	peerSettings peerSettings
	// quiet says that the node is coming from another back end. No peer has a session to replace, and a trial makes the first.
	quiet bool

	implementation implementation
	peers          *peers
	// last is the state after the last successful ensure.
	last struct {
		index, mtu int
		private    wgtypes.Key
		locals     kernel.PerFamily[netip.Addr]
	}
}

// ensure makes or adopts the device, changes only what is wrong with it, and returns what it had to repair.
func (d *device) ensure(private wgtypes.Key, mtu int, locals kernel.PerFamily[netip.Addr]) (repaired []string, err error) {
	found, err := link.Named(d.Name)
	if err != nil {
		return nil, err
	}
	if d.implementation == nil || found == nil || found.Attrs().Index != d.Index || d.implementation.stopped() {
		if found, err = d.open(); err != nil {
			return nil, err
		}
	}
	state, err := d.readState()
	if err != nil {
		return nil, err
	}
	var config wgtypes.Config
	// WireGuard clamps a private key, so only the public ones can be compared.
	if state.PublicKey != private.PublicKey() {
		if config.PrivateKey = &private; private == d.last.private {
			repaired = append(repaired, d.Name+" had another private key")
		}
	}
	if state.ListenPort != int(d.port) {
		config.ListenPort, repaired = new(int(d.port)), append(repaired, fmt.Sprintf("%s listened on port %d", d.Name, state.ListenPort))
	}
	if config.PrivateKey != nil || config.ListenPort != nil {
		if err := d.configure(config); err != nil {
			return nil, err
		}
	}
	wrong, err := link.BringUpTunnel(d.slot, found, mtu)
	if err != nil {
		return nil, err
	}
	if err := d.implementation.update(mtu, d.last.index == d.Index && d.last.locals != locals); err != nil {
		return nil, fmt.Errorf("move %s to the node's new address: %w", d.Name, err)
	}
	switch {
	case d.last.index == 0:
		repaired = nil
	case d.last.index != d.Index:
		repaired = []string{d.Name + " was gone"}
	case d.last.mtu == mtu:
		repaired = append(repaired, wrong...)
	}
	d.last.index, d.last.mtu, d.last.private, d.last.locals = d.Index, mtu, private, locals
	return repaired, nil
}

// open uses the kernel's WireGuard if it can, and otherwise the embedded one.
func (d *device) open() (netlink.Link, error) {
	d.close()
	opened, err := openKernel(d.Name)
	if errors.Is(err, errNotInKernel) {
		if opened, err = openEmbedded(d.Name, d.quiet && d.Index == 0); err == nil && d.Index == 0 {
			slog.Info("running WireGuard in the agent, which is slower than the kernel's module and stops with the agent", "device", d.Name)
		}
	}
	if err != nil {
		return nil, err
	}
	found, err := link.Named(d.Name)
	if found == nil {
		opened.close()
		return nil, cmp.Or(err, errors.New(d.Name+" was deleted as soon as it was made"))
	}
	d.implementation, d.Index = opened, found.Attrs().Index
	// The old table tells the next readState which peers lost their sessions with the old device.
	// The embedded implementation needs no such help, since it starts a handshake with every peer.
	if _, isEmbedded := opened.(*embedded); isEmbedded || d.peers == nil {
		d.peers = newPeers(d.Index, d.peerSettings)
	}
	d.peers.link = d.Index
	return found, nil
}

// readState reads the device, brings the table of peers in line with it, and removes the peers that have no subnet.
func (d *device) readState() (*wgtypes.Device, error) {
	if d.implementation == nil {
		return nil, fmt.Errorf("read %s: the device has not been made", d.Name)
	}
	state, err := d.implementation.read()
	if err != nil {
		return nil, fmt.Errorf("read %s: %w", d.Name, err)
	}
	if idle := d.peers.observe(state.Peers, time.Now()); len(idle) > 0 {
		err = d.configure(wgtypes.Config{Peers: idle})
	}
	return state, err
}

func (d *device) change(add, remove []mesh.TunnelPeer) error {
	if len(add)+len(remove) == 0 {
		return nil
	}
	if d.implementation == nil {
		return fmt.Errorf("change the peers of %s: the device has not been made", d.Name)
	}
	changes := d.peers.change(add, remove, time.Now())
	err := d.configure(wgtypes.Config{Peers: changes})
	if err != nil {
		d.peers.markUncertain(changes)
	}
	return err
}

func (d *device) configure(config wgtypes.Config) error {
	if err := d.implementation.configure(config); errors.Is(err, unix.EADDRINUSE) {
		return fmt.Errorf("configure %s: %w; stop the program or device that has UDP port %d, "+
			"or set another Backend.ListenPort or ListenPortV6", d.Name, err, d.port)
	} else if err != nil {
		return fmt.Errorf("configure %s: %w", d.Name, err)
	}
	return nil
}

func (d *device) close() {
	if d.implementation != nil {
		d.implementation.close()
		d.implementation = nil
	}
}
