package ledger

import (
	"fmt"
	"net/netip"
	"strconv"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/base/filelock"
	"github.com/cleatnet/cleat/internal/cni"
)

// Uptime is a moment, as the time since boot. No container outlives a boot,
// and unlike the date it never jumps.
type Uptime time.Duration

// Now returns the present moment. Time in suspend counts, as it does at a server.
func Now() Uptime {
	var now unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_BOOTTIME, &now) // Every kernel has this clock.
	return Uptime(now.Nano())
}

// Add returns the moment that comes d later.
func (u Uptime) Add(d time.Duration) Uptime { return u + Uptime(d) }

// Until returns the time left before the moment, which is negative once it has passed.
func (u Uptime) Until() time.Duration { return time.Duration(u - Now()) }

// Date returns the moment by today's clock.
func (u Uptime) Date() string { return time.Now().Add(u.Until()).UTC().Format(time.RFC3339) }

// DHCP is an address from a DHCP server, with all that getting, renewing and releasing it needs.
type DHCP struct {
	// Began also tells this lease from an earlier one of the same attachment.
	Began Uptime   `json:"began"`
	Link  DHCPLink `json:"link"`
	// Options go to the server, by code.
	Options map[uint8][]byte `json:"options"`
	// Priority is the metric of the routes.
	Priority int `json:"priority,omitempty"`

	// Offer is recorded before it is requested.
	Offer *Grant `json:"offer,omitempty"`
	// Grant is the last that the container was given. Lost says that it has expired or was refused.
	Grant *Grant `json:"grant,omitempty"`
	Lost  bool   `json:"lost,omitempty"`
	// Withdrawn says that the lease's address was taken off the interface, and with it the routes in Shelved.
	Withdrawn bool    `json:"withdrawn,omitempty"`
	Shelved   []Route `json:"shelved,omitempty"`
}

// DHCPLink is the container's interface as ADD found it.
type DHCPLink struct {
	Index int    `json:"index"`
	MAC   string `json:"mac"`
	// Shared says that other interfaces have the same MAC address.
	Shared bool `json:"shared,omitempty"`
	// Via is a link of the host's on the same network, if it has one, and VLAN the tag to use there.
	Via  string `json:"via,omitempty"`
	VLAN uint16 `json:"vlan,omitempty"`
}

// Grant is what a server has offered or acknowledged.
type Grant struct {
	Address netip.Prefix `json:"address"`
	Gateway netip.Addr   `json:"gateway,omitzero"`
	Routes  []cni.Route  `json:"routes,omitempty"`
	// Server is unknown for a lease that the reference daemon got. NextHop is the MAC address that leads to it.
	Server      netip.Addr `json:"server,omitzero"`
	NextHop     string     `json:"nextHop,omitempty"`
	Transaction uint32     `json:"transaction,omitempty"`
	Renew       Uptime     `json:"renew"`
	Rebind      Uptime     `json:"rebind"`
	Expire      Uptime     `json:"expire"`
	// Release is the message that ends it, ready to send, so that DEL needs no daemon.
	Release []byte `json:"release,omitempty"`
}

// Held returns the grant that the container may use, if any.
func (d DHCP) Held() *Grant {
	if d.Lost {
		return nil
	}
	return d.Grant
}

// Addresses returns the address that the container was last given, if any.
func (d DHCP) Addresses() []netip.Prefix {
	if d.Grant == nil {
		return nil
	}
	return []netip.Prefix{d.Grant.Address}
}

// Check reports why the container has no right to its address.
func (d DHCP) Check() error {
	switch {
	case d.Grant == nil:
		return nil
	case d.Lost:
		return fmt.Errorf("its DHCP lease of %s has ended, and no server has given another", d.Grant.Address)
	case d.Grant.Expire.Until() < 0:
		return fmt.Errorf("its DHCP lease of %s has expired; see that cleatd or `dhcp daemon` runs", d.Grant.Address)
	}
	return nil
}

func (d DHCP) String() string {
	switch grant := d.Held(); {
	case grant == nil:
		return "waiting for a DHCP server"
	case !grant.Server.IsValid():
		return fmt.Sprintf("%s, taken over from the reference DHCP daemon", grant.Address)
	default:
		return fmt.Sprintf("%s from DHCP server %s, until %s", grant.Address, grant.Server, grant.Expire.Date())
	}
}

// DHCP returns the step that has the attachment's DHCP lease, if there is one. The record may be nil.
func (r *Record) DHCP() *Step {
	for i := 0; r != nil && i < len(r.Steps); i++ {
		if r.Steps[i].DHCP != nil {
			return &r.Steps[i]
		}
	}
	return nil
}

// LockRenewal keeps the agent and `dhcp daemon` from renewing one lease at once. It
// comes before the attachment's lock, and fails with filelock.ErrBusy.
func (l *Ledger) LockRenewal(tag Tag) (*filelock.Lock, error) {
	number, err := strconv.ParseInt(string(tag[:15]), 16, 64)
	if err != nil {
		return nil, err
	}
	return l.lockByte(3<<61+number, false)
}
