package link

import (
	"errors"
	"slices"

	rawlink "github.com/mdlayher/netlink"
	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/base/kernel"
)

// filteredDump has the kernel list only the objects that match the request, which vishvananda/netlink cannot ask for.
// Linux before 4.20 lacks the strict checking that this needs, and gives an error.
func filteredDump(kind rawlink.HeaderType, request []byte) ([]rawlink.Message, error) {
	conn, err := rawlink.Dial(unix.NETLINK_ROUTE, &rawlink.Config{Strict: true})
	if err != nil {
		return nil, errNoFilteredDump
	}
	defer conn.Close()
	return kernel.Dump(func() ([]rawlink.Message, error) { return execute(conn, kind, rawlink.Dump, request) })
}

var errNoFilteredDump = errors.New("the kernel cannot filter a dump")

// execute sends a request, and reports an interrupted dump in the way that kernel.Dump expects.
func execute(conn *rawlink.Conn, kind rawlink.HeaderType, flags rawlink.HeaderFlags, request []byte) ([]rawlink.Message, error) {
	answers, err := conn.Execute(rawlink.Message{Header: rawlink.Header{Type: kind, Flags: rawlink.Request | flags}, Data: request})
	if slices.ContainsFunc(answers, func(m rawlink.Message) bool { return m.Header.Flags&rawlink.DumpInterrupted != 0 }) {
		err = netlink.ErrDumpInterrupted
	}
	return answers, err
}

// linkRequest builds a request that vishvananda/netlink has no call for. With index 0, an attribute must name the link.
func linkRequest(kind, index int, attributes ...*nl.RtAttr) *nl.NetlinkRequest {
	request, header := nl.NewNetlinkRequest(kind, unix.NLM_F_ACK), nl.NewIfInfomsg(unix.AF_UNSPEC)
	header.Index = int32(index)
	request.AddData(header)
	for _, attribute := range attributes {
		request.AddData(attribute)
	}
	return request
}

func nameAttribute(name string) *nl.RtAttr {
	return nl.NewRtAttr(unix.IFLA_IFNAME, nl.ZeroTerminated(name))
}

// linkAttributes returns all the attributes of one link, including those that vishvananda/netlink does not decode.
func linkAttributes(index int, selector *nl.RtAttr) (kernel.Attributes, error) {
	answers, err := linkRequest(unix.RTM_GETLINK, index, selector).Execute(unix.NETLINK_ROUTE, unix.RTM_NEWLINK)
	if len(answers) == 0 {
		return nil, err
	}
	return answers[0][unix.SizeofIfInfomsg:], err
}
