// Package tundev opens the TUN devices of the back ends that carry packets in this process.
package tundev

import (
	"errors"
	"fmt"

	"golang.org/x/sys/unix"
	"golang.zx2c4.com/wireguard/tun"
)

const clonePath = "/dev/net/tun"

// Open makes a device with TCP segmentation offload, which the kernel deletes when it is closed.
// It sends no events: the agent watches links already.
func Open(name string) (tun.Device, error) {
	request, err := unix.NewIfreq(name)
	if err != nil {
		return nil, fmt.Errorf("make %s: %w", name, err)
	}
	request.SetUint16(unix.IFF_TUN | unix.IFF_NO_PI | unix.IFF_VNET_HDR)
	fd, err := unix.Open(clonePath, unix.O_RDWR|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, fmt.Errorf("make %s: open %s: %w; load the tun module, "+
			"and give the agent's container that device", name, clonePath, err)
	}
	if err := unix.IoctlIfreq(fd, unix.TUNSETIFF, request); err != nil {
		_ = unix.Close(fd)
		if errors.Is(err, unix.EBUSY) || errors.Is(err, unix.EINVAL) {
			return nil, fmt.Errorf("make %s: %w; a link has that name already, "+
				"so stop the flanneld or cleatd that holds it, or delete it", name, err)
		}
		return nil, fmt.Errorf("make %s: %w", name, err)
	}
	device, _, err := tun.CreateUnmonitoredTUNFromFD(fd)
	if err != nil {
		return nil, fmt.Errorf("turn on the offloads of %s: %w", name, err)
	}
	return device, nil
}
