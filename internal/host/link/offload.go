package link

import (
	"fmt"
	"unsafe"

	"golang.org/x/sys/unix"
)

// ChecksumOffload reports whether a link leaves the checksums of what it sends to the device beneath.
func ChecksumOffload(name string) (on bool, _ error) {
	value, err := ethtoolValue(name, unix.ETHTOOL_GTXCSUM)
	return value != 0, err
}

// DisableChecksumOffload does what `ethtool -K NAME tx off` does.
func DisableChecksumOffload(name string) error {
	on, err := ChecksumOffload(name)
	if on {
		_, err = ethtoolValue(name, unix.ETHTOOL_STXCSUM)
	}
	if err != nil {
		return fmt.Errorf("turn off the checksum offload of %s: %w", name, err)
	}
	return nil
}

// TunnelOffloadIsSuspect reports whether this host is of a kind that is known to send tunnels' packets with wrong checksums:
// its kernel is 5.7 or older, or it has one of VMware's network cards. Only a peer could tell for sure, so nothing can be probed.
func TunnelOffloadIsSuspect() bool {
	var system unix.Utsname
	var major, minor int
	if unix.Uname(&system) == nil {
		if _, err := fmt.Sscanf(unix.ByteSliceToString(system.Release[:]), "%d.%d", &major, &minor); err == nil && (major < 5 || major == 5 && minor <= 7) {
			return true
		}
	}
	socket, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return false
	}
	defer unix.Close(socket)
	links, _ := All()
	for _, found := range links {
		if found.Type() != "device" {
			continue
		} else if info, err := unix.IoctlGetEthtoolDrvinfo(socket, found.Attrs().Name); err == nil && unix.ByteSliceToString(info.Driver[:]) == "vmxnet3" {
			return true
		}
	}
	return false
}

// ethtoolValue sends one of ethtool's commands that take a struct ethtool_value, with the value 0.
func ethtoolValue(name string, command uint32) (uint32, error) {
	socket, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return 0, err
	}
	defer unix.Close(socket)
	value := struct{ command, data uint32 }{command: command}
	// This is a struct ifreq, whose union has at most 24 bytes.
	request := struct {
		name [unix.IFNAMSIZ]byte
		data unsafe.Pointer
		_    [20]byte
	}{data: unsafe.Pointer(&value)}
	copy(request.name[:unix.IFNAMSIZ-1], name)
	if _, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(socket), unix.SIOCETHTOOL, uintptr(unsafe.Pointer(&request))); errno != 0 {
		return 0, errno
	}
	return value.data, nil
}
