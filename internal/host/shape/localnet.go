package shape

import (
	"encoding/binary"
	"errors"
	"fmt"
	"slices"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/net/bpf"
	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/host/link"
	"github.com/cleatnet/cleat/internal/ledger"
)

// The localnet filter drops the packets to or from 127.0.0.0/8 that route_localnet would let in from a link. It is a tc
// filter, so it survives a flush of the firewall and is deleted with the link. It is classic BPF, which needs no more
// privilege than the rest of tc, and so works in a user namespace.

// The filter's handle records whether route_localnet was already on or Cleat turned it on, in case the ledger is lost.
const alreadyOnHandle, turnedOnHandle = 0xc1ea70, 0xc1ea71

// localnetProgram returns the filter's program. It loads by offsets from the Ethernet header, since only such loads can
// reach a header that is in the paged part of a packet.
func localnetProgram() []bpf.Instruction {
	const (
		source, destination = 14 + 12, 14 + 16
		loopback, vlanID    = 127, 0xfff
		drop, goOn          = 2, 1<<32 - 1 // TC_ACT_SHOT and TC_ACT_UNSPEC.
	)
	return []bpf.Instruction{
		bpf.LoadExtension{Num: bpf.ExtProto},
		bpf.JumpIf{Cond: bpf.JumpEqual, Val: unix.ETH_P_IP, SkipTrue: 4},
		bpf.JumpIf{Cond: bpf.JumpEqual, Val: unix.ETH_P_8021Q, SkipTrue: 1},
		bpf.JumpIf{Cond: bpf.JumpEqual, Val: unix.ETH_P_8021AD, SkipFalse: 9},
		// The kernel has already removed one VLAN tag. If that was for VLAN 0, it removes further tags after this filter,
		// so the packet is dropped.
		bpf.LoadExtension{Num: bpf.ExtVLANTag},
		bpf.JumpIf{Cond: bpf.JumpBitsSet, Val: vlanID, SkipTrue: 7, SkipFalse: 6},

		bpf.LoadAbsolute{Off: destination, Size: 1},
		bpf.JumpIf{Cond: bpf.JumpEqual, Val: loopback, SkipTrue: 2},
		bpf.LoadAbsolute{Off: source, Size: 1},
		bpf.JumpIf{Cond: bpf.JumpEqual, Val: loopback, SkipTrue: 2, SkipFalse: 3},
		bpf.LoadExtension{Num: bpf.ExtMark},
		bpf.JumpIf{Cond: bpf.JumpBitsSet, Val: 1 << ledger.LocalnetMarkBit, SkipTrue: 1},

		bpf.RetConstant{Val: drop},
		bpf.RetConstant{Val: goOn},
	}
}

func isLocalnetFilter(filter netlink.Filter) bool {
	handle := filter.Attrs().Handle
	return filter.Type() == "bpf" && (handle == alreadyOnHandle || handle == turnedOnHandle)
}

// LocalnetFilter is the localnet filter of one link.
type LocalnetFilter struct {
	Link string
	// Raised says that Cleat turned route_localnet on.
	Raised bool
}

func localnetFilterOf(on netlink.Link) (netlink.Filter, error) {
	filters, err := ingressFilters(on)
	if i := slices.IndexFunc(filters, isLocalnetFilter); i >= 0 {
		return filters[i], nil
	}
	return nil, err
}

func localnetFilters(links ...netlink.Link) (found []LocalnetFilter, _ error) {
	for _, on := range links {
		if filter, err := findTCX(on); err != nil {
			return nil, err
		} else if filter != nil {
			found = append(found, *filter)
		} else if filter, err := localnetFilterOf(on); err != nil {
			return nil, err
		} else if filter != nil {
			found = append(found, LocalnetFilter{on.Attrs().Name, filter.Attrs().Handle == turnedOnHandle})
		}
	}
	return found, nil
}

// FindLocalnetFilter returns the named link's filter, or nil if the link has none or is gone.
func FindLocalnetFilter(name string) (*LocalnetFilter, error) {
	on, err := link.Named(name)
	if on == nil {
		return nil, err
	}
	found, err := localnetFilters(on)
	if len(found) == 0 {
		return nil, err
	}
	return &found[0], nil
}

// LocalnetFilters lists the localnet filters of all links.
func LocalnetFilters() ([]LocalnetFilter, error) {
	links, err := link.All()
	if err != nil {
		return nil, err
	}
	return localnetFilters(links...)
}

// Ensure adds the filter, unless its link already has one or is gone.
func (f LocalnetFilter) Ensure(book *ledger.Ledger) error {
	on, err := link.Named(f.Link)
	if on == nil {
		return err
	} else if on.Attrs().EncapType != "ether" {
		return fmt.Errorf("%s is not an Ethernet link, so no container is on it", f.Link)
	}
	filters, err := ingressFilters(on)
	if err != nil || slices.ContainsFunc(filters, isLocalnetFilter) {
		return err
	}
	if attached, err := findTCX(on); attached != nil || err != nil {
		return err
	}
	// An old kernel and a user namespace refuse tcx, and get the qdisc.
	if mayUseTCX(on) && !link.HasIngressQdisc(on) && f.attachTCX(on) == nil {
		return nil
	}
	if err = errors.Join(ensureLocalnetQdisc(on, book), demoteRedirect(on, filters)); err == nil {
		err = f.add(on)
	}
	switch {
	case err == nil, errors.Is(err, unix.ENODEV):
		return nil
	case slices.ContainsFunc(filters, func(other netlink.Filter) bool { return other.Attrs().Priority == localnetPriority }):
		return fmt.Errorf("add a filter to %s: %w; another has the priority 1 there, so give that a higher number", f.Link, err)
	}
	err = fmt.Errorf("add a filter to %s (this needs the modules sch_ingress and cls_bpf): %w", f.Link, err)
	return errors.Join(err, removeUnlessShared(on))
}

// isShared reports whether several containers may use a link. It is false for a veth or netkit
// whose peer is in a container.
func isShared(on netlink.Link) bool {
	return on.Attrs().NetNsID < 0 || on.Type() != "veth" && on.Type() != "netkit"
}

func ensureLocalnetQdisc(on netlink.Link, book *ledger.Ledger) error {
	if isShared(on) {
		return link.EnsureSharedQdisc(on, book)
	}
	return link.EnsureQdisc(on, link.Clsact)
}

// removeUnlessShared removes a link's unused qdisc, unless others use the link, since deleting a qdisc
// would drop their packets.
func removeUnlessShared(on netlink.Link) error {
	if isShared(on) {
		return nil
	}
	return removeIdleIngress(on)
}

// add builds the request itself, since vishvananda/netlink supports only programs that bpf(2) has loaded.
func (f LocalnetFilter) add(on netlink.Link) error {
	program, err := bpf.Assemble(localnetProgram())
	if err != nil {
		return err
	}
	code, err := binary.Append(nil, binary.NativeEndian, program)
	if err != nil {
		return err
	}
	options := nl.NewRtAttr(nl.TCA_OPTIONS, nil)
	options.AddRtAttr(nl.TCA_BPF_OPS_LEN, nl.Uint16Attr(uint16(len(program))))
	options.AddRtAttr(nl.TCA_BPF_OPS, code)
	options.AddRtAttr(nl.TCA_BPF_FLAGS, nl.Uint32Attr(nl.TCA_BPF_FLAG_ACT_DIRECT))
	message := &nl.TcMsg{
		Ifindex: int32(on.Attrs().Index), Handle: alreadyOnHandle, Parent: netlink.HANDLE_MIN_INGRESS,
		Info: netlink.MakeHandle(localnetPriority, nl.Swap16(unix.ETH_P_ALL)),
	}
	if f.Raised {
		message.Handle = turnedOnHandle
	}
	request := nl.NewNetlinkRequest(unix.RTM_NEWTFILTER, unix.NLM_F_CREATE|unix.NLM_F_EXCL|unix.NLM_F_ACK)
	request.AddData(message)
	request.AddData(nl.NewRtAttr(nl.TCA_KIND, nl.ZeroTerminated("bpf")))
	request.AddData(options)
	_, err = request.Execute(unix.NETLINK_ROUTE, 0)
	return err
}

// Remove takes the filter off its link. If the link belongs to one container and nothing else needs the
// qdisc, that is removed too.
func (f LocalnetFilter) Remove() error { return f.remove(removeUnlessShared) }

// Erase is like Remove, for when the record of a shared link's qdisc is lost, so it removes that qdisc too. On a link of
// Cleat's it leaves the qdisc, which is deleted with the link.
func (f LocalnetFilter) Erase() error {
	return f.remove(func(on netlink.Link) error {
		if link.IsOwn(on) {
			return nil
		}
		return removeIdleIngress(on)
	})
}

// RemoveWithoutLoss removes the filter but leaves the empty qdisc, since the kernel drops a link's outgoing packets while
// any of its qdiscs is being deleted.
func (f LocalnetFilter) RemoveWithoutLoss() error {
	return f.remove(func(netlink.Link) error { return nil })
}

func (f LocalnetFilter) remove(tidy func(netlink.Link) error) error {
	on, err := link.Named(f.Link)
	if on == nil {
		return err
	}
	detached, tcxErr := detachTCX(on)
	filter, err := localnetFilterOf(on)
	if filter != nil {
		attrs := ingressFilter(on, localnetPriority)
		attrs.Handle = filter.Attrs().Handle
		err = netlink.FilterDel(&netlink.GenericFilter{FilterAttrs: attrs, FilterType: "bpf"})
	}
	// With tcx, any qdisc on the link is somebody else's.
	if err = errors.Join(err, tcxErr); err == nil && !detached {
		err = tidy(on)
	}
	// A link that is being deleted loses its qdisc before its name.
	if err != nil && link.Exists(f.Link) {
		return fmt.Errorf("remove the localnet filter of %s: %w", f.Link, err)
	}
	return nil
}
