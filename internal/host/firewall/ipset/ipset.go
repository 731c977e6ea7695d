// Package ipset keeps the kernel's IP sets of networks, which iptables can match. It runs no program.
package ipset

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/base/kernel"
)

// Prefix begins the name of each set of Cleat's.
const Prefix = "CLEAT-"

// Ensure makes a set if it is missing, and counts the entries that it had to add or remove.
func Ensure(name string, family kernel.Family, networks []netip.Prefix) (changes int, err error) {
	found, err := netlink.IpsetList(name)
	if errors.Is(err, unix.ENOENT) {
		found = new(netlink.IPSetResult)
		err = netlink.IpsetCreate(name, "hash:net", netlink.IpsetCreateOptions{Family: uint8(family)})
	}
	if err != nil {
		return 0, fmt.Errorf("make the IP set %s: %w", name, err)
	}
	have := make([]netip.Prefix, len(found.Entries))
	for i, entry := range found.Entries {
		have[i] = netip.PrefixFrom(kernel.Addr(entry.IP), int(entry.CIDR))
	}
	return Change(name, have, networks)
}

// Change is Ensure for a set whose entries are known.
func Change(name string, have, want []netip.Prefix) (changes int, err error) {
	handle, err := netlink.NewHandle(unix.NETLINK_NETFILTER)
	if err != nil {
		return 0, fmt.Errorf("open a netlink socket: %w", err)
	}
	defer handle.Close()
	// Entries may overlap, so adding first leaves no address out for a moment.
	add, remove := kernel.Difference(have, want)
	for i, network := range slices.Concat(add, remove) {
		write := handle.IpsetAdd
		if i >= len(add) {
			write = handle.IpsetDel
		}
		if err := write(name,
			&netlink.IPSetEntry{IP: network.Addr().AsSlice(), CIDR: uint8(network.Bits()), Replace: true}); err != nil {
			return i, fmt.Errorf("write %s in the IP set %s: %w", network, name, err)
		}
	}
	return len(add) + len(remove), nil
}

// Own lists Cleat's sets.
func Own() ([]string, error) { return Named(Prefix) }

// Named lists the sets whose names begin with one of the prefixes. It loads no module, and reads no set's entries.
func Named(prefixes ...string) (names []string, _ error) {
	if !kernel.ModuleLoaded("ip_set") {
		return nil, nil
	}
	const namesOnly = 1 << 1 // IPSET_FLAG_LIST_SETNAME
	request := nl.NewNetlinkRequest(unix.NFNL_SUBSYS_IPSET<<8|nl.IPSET_CMD_LIST, unix.NLM_F_DUMP)
	request.AddData(&nl.Nfgenmsg{NfgenFamily: unix.AF_INET, Version: nl.NFNETLINK_V0})
	request.AddData(nl.NewRtAttr(nl.IPSET_ATTR_PROTOCOL, nl.Uint8Attr(nl.IPSET_PROTOCOL)))
	request.AddData(&nl.Uint32Attribute{Type: nl.IPSET_ATTR_FLAGS | nl.NLA_F_NET_BYTEORDER, Value: namesOnly})
	answers, err := request.Execute(unix.NETLINK_NETFILTER, 0)
	if errors.Is(err, unix.EINVAL) || errors.Is(err, unix.EPROTONOSUPPORT) {
		return nil, nil // The kernel has no IP sets.
	} else if err != nil {
		return nil, fmt.Errorf("list IP sets: %w", err)
	}
	for _, answer := range answers {
		name := kernel.Attributes(answer[nl.SizeofNfgenmsg:]).At(nl.IPSET_ATTR_SETNAME).Text()
		if slices.ContainsFunc(prefixes, func(prefix string) bool { return strings.HasPrefix(name, prefix) }) {
			names = append(names, name)
		}
	}
	return names, nil
}

// Destroy removes a set, unless a rule still matches it.
func Destroy(name string) error {
	if err := netlink.IpsetDestroy(name); err != nil && !errors.Is(err, unix.ENOENT) &&
		!errors.Is(err, nl.IPSetError(nl.IPSET_ERR_BUSY)) {
		return fmt.Errorf("remove the IP set %s: %w", name, err)
	}
	return nil
}
