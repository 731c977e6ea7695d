package link

import (
	"cmp"
	"fmt"
	"os"
	"strconv"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/base/program"
	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/ledger"
)

// createTap must run on a thread in the container's namespace, since netlink can change a tap but not create one.
func createTap(sub ledger.Sublink, attrs netlink.LinkAttrs) error {
	create := openTap
	if _, err := os.Stat("/sys/fs/selinux/enforce"); sub.Tap.Label != "" && err == nil {
		create = runLabelled
	}
	if err := create(attrs.Name, sub.Tap); err != nil {
		return err
	}
	tap, err := requireLink(attrs.Name)
	if err == nil {
		err = apply(tap, ledger.LinkSettings{MAC: sub.MAC, MTU: sub.MTU})
	}
	if err == nil && attrs.ParentIndex != 0 {
		err = netlink.LinkSetMasterByIndex(tap, attrs.ParentIndex)
	}
	return err
}

func openTap(name string, options ledger.TapOptions) error {
	const device = "/dev/net/tun"
	fd, err := unix.Open(device, unix.O_RDWR|unix.O_CLOEXEC, 0)
	if err != nil {
		return fmt.Errorf("open %s: %w", device, err)
	}
	defer unix.Close(fd)
	request, err := unix.NewIfreq(name)
	if err != nil {
		return err
	}
	flags := uint16(unix.IFF_TAP | unix.IFF_NO_PI | unix.IFF_TUN_EXCL)
	if options.MultiQueue {
		flags |= unix.IFF_MULTI_QUEUE
	}
	request.SetUint16(flags)
	if err := unix.IoctlIfreq(fd, unix.TUNSETIFF, request); err != nil {
		return err
	}
	for command, id := range map[uint]*uint32{unix.TUNSETOWNER: options.Owner, unix.TUNSETGROUP: options.Group} {
		if id != nil {
			err = cmp.Or(err, unix.IoctlSetInt(fd, command, int(*id)))
		}
	}
	if err != nil {
		return fmt.Errorf("set its owner and group: %w", err)
	}
	return unix.IoctlSetInt(fd, unix.TUNSETPERSIST, 1)
}

// runLabelled has `ip tuntap` create the tap, since a tap inherits the SELinux label of the process that creates it.
// Hosts' policies expect that process to be ip.
func runLabelled(name string, options ledger.TapOptions) error {
	ip, found := program.Find("ip", program.SystemDirs()...)
	if !found {
		return cni.UnsupportedField.Errorf("selinuxContext: it needs the program ip; install iproute2")
	}
	args := []string{"tuntap", "add", "mode", "tap", "name", name}
	if options.MultiQueue {
		args = append(args, "multi_queue")
	}
	for word, id := range map[string]*uint32{"user": options.Owner, "group": options.Group} {
		if id != nil {
			args = append(args, word, strconv.FormatUint(uint64(*id), 10))
		}
	}
	const nextLabel = "/proc/thread-self/attr/exec"
	if err := os.WriteFile(nextLabel, []byte(options.Label), 0); err != nil {
		return cni.InvalidConfig.Errorf("selinuxContext: the host's policy refuses %q: %w", options.Label, err)
	}
	_, err := program.Command{Path: ip, Args: args, Timeout: settleTimeout}.Run()
	if err != nil {
		err = fmt.Errorf("run ip tuntap as %q: %w", options.Label, err)
	}
	return cmp.Or(err, os.WriteFile(nextLabel, []byte("\n"), 0))
}
