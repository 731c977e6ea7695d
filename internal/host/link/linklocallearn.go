package link

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io/fs"
	"slices"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/ledger"
)

// A bridge learns the source address of a link-local frame, such as an LLDP frame, before any filter sees it. A container
// could use one to steal another's MAC address, unless no_linklocal_learn is on. That option exists from Linux 5.0.

// noLinkLocalLearn is that option's bit in IFLA_BR_MULTI_BOOLOPT.
const noLinkLocalLearn = 1 << 0

var linkLocalLearning = setting{name: "no_linklocal_learn", get: getNoLinkLocalLearn, set: setNoLinkLocalLearn, temporary: true}

// StopLinkLocalLearning turns no_linklocal_learn on, and records the change. It does nothing if the
// bridge does not exist yet.
func StopLinkLocalLearning(name string, book *ledger.Ledger) error {
	bridge, err := byName(name)
	if bridge == nil {
		return err
	}
	return linkLocalLearning.ensure(bridge, "1", book)
}

// ResumeLinkLocalLearning turns no_linklocal_learn off again on each bridge where Cleat turned it on.
func ResumeLinkLocalLearning(book *ledger.Ledger) error {
	changes, changesErr := book.Settings()
	notes, notesErr := book.AllShared()
	errs := []error{changesErr, notesErr}
	for _, change := range changes {
		if change.Name == linkLocalLearning.name {
			errs = append(errs, linkLocalLearning.putBack(change, book))
		}
	}
	for _, note := range notes {
		if note.NoLinkLocalLearn != "" {
			err := setNoLinkLocalLearn(&netlink.Bridge{LinkAttrs: netlink.LinkAttrs{Name: note.NoLinkLocalLearn}}, "0")
			if err == nil {
				err = book.ForgetShared(note)
			}
			errs = append(errs, err)
		}
	}
	return errors.Join(errs...)
}

func getNoLinkLocalLearn(bridge netlink.Link) (string, error) {
	attributes, err := linkAttributes(0, nameAttribute(bridge.Attrs().Name))
	if errors.Is(err, unix.ENODEV) {
		return "", fs.ErrNotExist
	} else if err != nil {
		return "", fmt.Errorf("read the options of bridge %s: %w", bridge.Attrs().Name, err)
	}
	options := attributes.At(unix.IFLA_LINKINFO, unix.IFLA_INFO_DATA, unix.IFLA_BR_MULTI_BOOLOPT)
	if options == nil {
		return "", fs.ErrNotExist
	}
	return fmt.Sprint(binary.NativeEndian.Uint32(options) & noLinkLocalLearn), nil
}

func setNoLinkLocalLearn(link netlink.Link, text string) error {
	bridge, value := link.Attrs().Name, uint32(noLinkLocalLearn)
	if text == "0" {
		value = 0
	}
	info := nl.NewRtAttr(unix.IFLA_LINKINFO, nil)
	info.AddRtAttr(unix.IFLA_INFO_KIND, nl.NonZeroTerminated("bridge"))
	valueAndMask := slices.Concat(nl.Uint32Attr(value), nl.Uint32Attr(noLinkLocalLearn))
	info.AddRtAttr(unix.IFLA_INFO_DATA, nil).AddRtAttr(unix.IFLA_BR_MULTI_BOOLOPT, valueAndMask)
	request := linkRequest(unix.RTM_NEWLINK, 0, nameAttribute(bridge), info)
	if _, err := request.Execute(unix.NETLINK_ROUTE, 0); err != nil && !errors.Is(err, unix.ENODEV) {
		return fmt.Errorf("set no_linklocal_learn on bridge %s: %w", bridge, err)
	}
	return nil
}
