// Package kernel has the Linux facilities that many packages need: network namespaces and their identity, sysctls,
// netlink helpers, address arithmetic, and the features that old kernels lack.
package kernel

import (
	"bytes"
	"errors"
	"io/fs"
	"os"
	"slices"
	"strings"
)

// Feature is a kernel feature that Linux 4.15 or a small kernel lacks. Code detects one by trying it, never by version.
type Feature string

// The features that have a fallback.
const (
	// NamespaceCookie is SO_NETNS_COOKIE, from 5.14.
	NamespaceCookie Feature = "netns-cookie"
	// NamespaceLookup is RTM_GETNSID by ID, from 5.0.
	NamespaceLookup Feature = "nsid-lookup"
	// PeerAddresses is listing another namespace's addresses by its ID, from 4.20.
	PeerAddresses Feature = "peer-addresses"
	// InetNAT is NAT in an nftables table of both families, from 5.2.
	InetNAT Feature = "inet-nat"
	// DeleteEcho is the early answer to a link's deletion, from 6.2.
	DeleteEcho Feature = "delete-echo"
	// TCX runs an eBPF program on a link with no qdisc, from 6.6.
	TCX Feature = "tcx"
	// SetCount is the number of elements in the description of an nftables set, which only recent kernels give.
	SetCount Feature = "set-count"
	// IPSet is iptables' match of an IP set, which small kernels leave out.
	IPSet Feature = "ipset"
	// NFTables has no fallback: NetworkPolicy needs it.
	NFTables Feature = "nftables"
	// Queue has no fallback: a policy's domain names need it. It stands for both nftables' statement and iptables' target.
	Queue Feature = "nfqueue"
	// SetDelete is a rule that deletes an element of an nftables set, from 5.4.
	SetDelete Feature = "set-delete"
	// WireGuard is the kernel's own, from 5.6.
	WireGuard Feature = "wireguard"
)

// Disabled reports whether CLEAT_WITHOUT names the feature, which forces its fallback.
func (f Feature) Disabled() bool {
	return slices.Contains(strings.Split(os.Getenv("CLEAT_WITHOUT"), ","), string(f))
}

// ModuleLoaded reports whether a kernel module may be loaded or built in. It is false only if asking about the module's
// objects is sure to make the kernel load it.
func ModuleLoaded(name string) bool {
	if _, err := os.Stat("/sys/module/" + name); !errors.Is(err, fs.ErrNotExist) {
		return true
	}
	if _, err := os.Stat("/sys/module"); err != nil {
		return true
	}
	release, _ := os.ReadFile("/proc/sys/kernel/osrelease")
	builtin, err := os.ReadFile("/lib/modules/" + string(bytes.TrimSpace(release)) + "/modules.builtin")
	return err != nil || bytes.Contains(builtin, []byte("/"+name+".ko"))
}
