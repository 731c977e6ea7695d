package mesh

import (
	"net/netip"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/base/kernel"
)

// nextHop is how the kernel would send a packet. With no way, it is zero.
type nextHop struct {
	link, table int
	source      netip.Addr
	// direct says that there is no gateway.
	direct bool
}

// lookUp asks as `ip route get` does, so the answer follows the host's routing rules. from and by may be zero.
func (r routing) lookUp(to, from netip.Addr, by int) nextHop {
	header := append([]byte{byte(kernel.FamilyOf(to)), byte(to.BitLen()), byte(from.BitLen()), 0, 0, 0, 0, 0}, word(kernel.Pick(kernel.FamilyOf(to), unix.RTM_F_LOOKUP_TABLE, 0))...)
	attributes := []netlink.Attribute{{Type: unix.RTA_DST, Data: to.AsSlice()}, {Type: unix.RTA_OIF, Data: word(by)}}
	if from.IsValid() {
		attributes = append(attributes, netlink.Attribute{Type: unix.RTA_SRC, Data: from.AsSlice()})
	}
	encoded, _ := netlink.MarshalAttributes(attributes) // Only one of 64 KB would fail.
	answers, err := r.Execute(netlink.Message{Header: netlink.Header{Type: unix.RTM_GETROUTE, Flags: netlink.Request}, Data: append(header, encoded...)})
	if err != nil || len(answers) != 1 || len(answers[0].Data) < unix.SizeofRtMsg || answers[0].Data[7] != unix.RTN_UNICAST {
		return nextHop{}
	}
	values := attributesOf(answers[0].Data, unix.SizeofRtMsg)
	return nextHop{
		link: number(values[unix.RTA_OIF]), table: number(values[unix.RTA_TABLE]),
		source: kernel.Addr(values[unix.RTA_PREFSRC]), direct: values[unix.RTA_GATEWAY] == nil && values[unix.RTA_VIA] == nil,
	}
}
