package link

import (
	"encoding/binary"
	"errors"
	"fmt"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/kernel"
	"github.com/cleatnet/cleat/internal/ledger"
)

// A bridge learns the source of a link-local frame, such as LLDP's, before any filter sees it.
// So a port could take another's MAC address with one, unless no_linklocal_learn is on. Linux 5.0 has that.

// noLinkLocalLearn is that option's bit in IFLA_BR_MULTI_BOOLOPT.
const noLinkLocalLearn = 1 << 0

func bridgeRequest(kind int, bridge string) *nl.NetlinkRequest {
	request := nl.NewNetlinkRequest(kind, unix.NLM_F_ACK)
	request.AddData(nl.NewIfInfomsg(unix.AF_UNSPEC))
	request.AddData(nl.NewRtAttr(unix.IFLA_IFNAME, nl.ZeroTerminated(bridge)))
	return request
}

// StopLinkLocalLearning turns the option on, and notes that. A bridge that does not exist yet is no error.
func StopLinkLocalLearning(bridge string, book *ledger.Ledger) error {
	answers, err := bridgeRequest(unix.RTM_GETLINK, bridge).Execute(unix.NETLINK_ROUTE, unix.RTM_NEWLINK)
	if errors.Is(err, unix.ENODEV) {
		return nil
	} else if err != nil {
		return fmt.Errorf("read the options of bridge %s: %w", bridge, err)
	}
	options := kernel.Attributes(answers[0][unix.SizeofIfInfomsg:]).At(unix.IFLA_LINKINFO, unix.IFLA_INFO_DATA, unix.IFLA_BR_MULTI_BOOLOPT)
	if options == nil || binary.NativeEndian.Uint32(options)&noLinkLocalLearn != 0 {
		return nil
	}
	book.NoteShared(ledger.Shared{NoLinkLocalLearn: bridge})
	return setNoLinkLocalLearn(bridge, noLinkLocalLearn)
}

// ResumeLinkLocalLearning turns it off again wherever Cleat has turned it on.
func ResumeLinkLocalLearning(book *ledger.Ledger) error {
	notes, err := book.AllShared()
	for _, note := range notes {
		if note.NoLinkLocalLearn != "" && err == nil {
			if err = setNoLinkLocalLearn(note.NoLinkLocalLearn, 0); err == nil {
				err = book.ForgetShared(note)
			}
		}
	}
	return err
}

func setNoLinkLocalLearn(bridge string, value uint32) error {
	request, info := bridgeRequest(unix.RTM_NEWLINK, bridge), nl.NewRtAttr(unix.IFLA_LINKINFO, nil)
	info.AddRtAttr(unix.IFLA_INFO_KIND, nl.NonZeroTerminated("bridge"))
	info.AddRtAttr(unix.IFLA_INFO_DATA, nil).AddRtAttr(unix.IFLA_BR_MULTI_BOOLOPT,
		binary.NativeEndian.AppendUint32(binary.NativeEndian.AppendUint32(nil, value), noLinkLocalLearn))
	request.AddData(info)
	if _, err := request.Execute(unix.NETLINK_ROUTE, 0); err != nil && !errors.Is(err, unix.ENODEV) {
		return fmt.Errorf("set no_linklocal_learn on bridge %s: %w", bridge, err)
	}
	return nil
}
