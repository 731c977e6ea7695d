package link

import (
	"fmt"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/cni"
)

const settleTimeout = 10 * time.Second

// await polls until done returns true. It is for work that the kernel finishes in the background, usually at once. what
// describes the failure, for the error.
func await(what string, timeout time.Duration, done func() (bool, error)) error {
	deadline := time.Now().Add(timeout)
	for pause := 50 * time.Microsecond; ; pause = min(2*pause, 20*time.Millisecond) {
		if ok, err := done(); ok || err != nil {
			return err
		} else if time.Now().After(deadline) {
			return cni.TryAgainLater.Errorf("%s within %v", what, timeout)
		}
		time.Sleep(pause)
	}
}

// awaitCarrier waits until the link passes packets, and returns it.
func awaitCarrier(name string, timeout time.Duration) (link netlink.Link, err error) {
	err = await(name+" did not come up", timeout, func() (bool, error) {
		if link, err = requireLink(name); err != nil {
			return false, err
		}
		return link.Attrs().RawFlags&unix.IFF_RUNNING != 0, nil
	})
	return link, err
}

// awaitIPv6 returns once the link's IPv6 addresses can be used.
func awaitIPv6(link netlink.Link) error {
	return await("the IPv6 addresses of "+link.Attrs().Name+" did not become usable", settleTimeout, func() (bool, error) {
		addresses, err := addressesOf(link)
		usable := true
		for _, address := range addresses {
			if address.Flags&unix.IFA_F_DADFAILED != 0 && address.IP.IsGlobalUnicast() {
				return false, fmt.Errorf("another machine on the link of %s already has the address %s",
					link.Attrs().Name, address.IP)
			}
			usable = usable && address.Flags&(unix.IFA_F_TENTATIVE|unix.IFA_F_DADFAILED) != unix.IFA_F_TENTATIVE
		}
		return usable, err
	})
}
